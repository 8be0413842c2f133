"""FLARE's own files. Its defaults let an operator run code at a site and read its logs, so we write these anew
at every start."""

import shutil
from pathlib import Path
from typing import Any

from hushtune.deployment.flare import job
from hushtune.support.files import make_private_folder, write_json

ORGANISATION = "hushtune"
OPERATOR = "operator@hushtune.invalid"  # FLARE wants the form of an address.
OPERATOR_ROLE = "lead"
LOG = "log.txt"
_KEPT = ("startup", LOG, "audit.log")
_GUARDS = "hushtune.deployment.flare.guards"
_COMMON = "nvflare.app_common"

_AUTHORIZATION = {
    "format_version": "1.0",
    "permissions": {
        OPERATOR_ROLE: {
            **dict.fromkeys(("submit_job", "abort_job", "check_status", "list_jobs", "get_job_meta"), "any"),
            "app_command": "any",
            "byoc": "none",
        }
    },
}
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(name)s %(levelname)s %(message)s"}},
    "handlers": {
        "file": {
            "class": "logging.handlers.RotatingFileHandler",
            "formatter": "plain",
            "filename": LOG,
            "maxBytes": 5_000_000,
            "backupCount": 1,
        }
    },
    "loggers": {"root": {"level": "WARNING", "handlers": ["file"]}},
}


def _component(name: str, path: str, **arguments: Any) -> dict[str, Any]:
    return {"id": name, "path": path, "args": arguments}


def _resources(allowed: str, *components: dict[str, Any]) -> dict[str, Any]:
    return {
        "format_version": 2,
        "class_list_enforcement_mode": "enforce",
        "class_allow_list": [allowed],
        "allow_log_streaming": False,
        "app_validator": {"path": f"{_GUARDS}.OnlyOurJob", "args": {}},
        "components": list(components),
    }


def _site_resources() -> dict[str, Any]:
    managers, consumers = f"{_COMMON}.resource_managers", f"{_COMMON}.resource_consumers"
    return {"client": {"retry_timeout": 30}} | _resources(
        job.EXECUTOR,
        _component("resource_manager", f"{managers}.list_resource_manager.ListResourceManager", resources={}),
        _component("resource_consumer", f"{consumers}.list_resource_consumer.ListResourceConsumer"),
        _component("process_launcher", f"{_COMMON}.job_launcher.client_process_launcher.ClientProcessJobLauncher"),
        _component("guard", f"{_GUARDS}.SiteGuard"),
    )


def _server_resources(workspace: Path) -> dict[str, Any]:
    storage = f"{_COMMON}.storages.filesystem_storage.FilesystemStorage"
    snapshots = {"path": storage, "args": {"root_dir": str(workspace / "snapshots"), "uri_root": "/"}}
    return {
        "servers": [{"admin_storage": "transfer", "max_num_clients": 1000, "heart_beat_timeout": 60}],
        "snapshot_persistor": {
            "path": f"{_COMMON}.state_persistors.storage_state_persistor.StorageStatePersistor",
            "args": {"uri_root": "/", "storage": snapshots},
        },
    } | _resources(
        job.CONTROLLER,
        _component(
            "job_scheduler",
            f"{_COMMON}.job_schedulers.job_scheduler.DefaultJobScheduler",
            max_jobs=8,  # A job that has been replaced may take a while to end.
            min_schedule_interval=2.0,
            max_schedule_interval=10.0,
        ),
        _component(
            "job_manager",
            "nvflare.apis.impl.job_def_manager.SimpleJobDefManager",
            uri_root=str(workspace / "jobs"),
            job_store_id="job_store",
        ),
        _component("job_store", storage),
        _component("process_launcher", f"{_COMMON}.job_launcher.server_process_launcher.ServerProcessJobLauncher"),
        _component("watch", f"{_GUARDS}.ServerWatch"),
    )


def reset(workspace: Path, role: str) -> None:
    """Keep the keys and the logs, and write the rest anew. No job of an earlier start is worth keeping."""
    for path in workspace.iterdir():
        if path.name in _KEPT:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    local = make_private_folder(workspace / "local")
    write_json(local / "authorization.json", _AUTHORIZATION)
    write_json(local / "log_config.json", _LOGGING)
    write_json(local / "resources.json", _server_resources(workspace) if role == "server" else _site_resources())
    for name in ("transfer", "temporary"):
        make_private_folder(workspace / name)
