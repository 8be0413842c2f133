"""The one FLARE job. It is the same for every run, and every party refuses any other."""

import json
from pathlib import Path
from typing import Any

from hushtune.support.files import write_json

NAME = "hushtune"
TASK = "letter"  # Sites and servers of every version know the task by this name.
TOPIC = "hushtune"
CONTROLLER = "hushtune.deployment.flare.pipe.PipeController"
EXECUTOR = "hushtune.deployment.flare.pipe.PipeExecutor"
POLL_SECONDS = 0.05

_CONFIGS: dict[str, Any] = {
    "config/config_fed_server.json": {
        "format_version": 2,
        "server": {"task_request_interval": POLL_SECONDS},
        "workflows": [{"id": "pipe", "path": CONTROLLER, "args": {}}],
        "components": [],
    },
    "config/config_fed_client.json": {
        "format_version": 2,
        "executors": [{"tasks": [TASK], "executor": {"path": EXECUTOR, "args": {}}}],
        "components": [],
    },
}
_SIGNATURES = {".__nvfl_sig.json", ".__nvfl_submitter.crt"}
_LARGEST_FILE = 100_000


def write_job(parent: Path) -> Path:
    folder = parent / NAME
    (folder / "app" / "config").mkdir(parents=True)
    write_json(folder / "meta.json", {"name": NAME, "min_clients": 1, "deploy_map": {"app": ["@ALL"]}})
    for name, config in _CONFIGS.items():
        write_json(folder / "app" / name, config)
    return folder


def is_our_app(app: Path) -> bool:
    """Whether the folder holds our two configurations and their signatures, and nothing else."""
    found = {}
    for path in app.rglob("*"):
        name = path.relative_to(app).as_posix()
        if name == "config" and not path.is_symlink():
            continue
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            return False
        if path.name not in _SIGNATURES:
            try:
                found[name] = json.loads(path.read_bytes())
            except (ValueError, RecursionError):
                return False
    return found == _CONFIGS
