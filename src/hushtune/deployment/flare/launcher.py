"""FLARE's long-lived process: ``python -m hushtune.deployment.flare.launcher server|site WORKSPACE NAME``.

It does what the kit's shell script does, but in our own Python, with less to offer the server, and never
outliving the process that started it. FLARE holds no state of ours, so it is safe to kill at any moment.
"""

import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress

import psutil
from nvflare.fuel.f3.drivers import net_utils

from hushtune.deployment.flare import keep_address_private
from hushtune.deployment.flare.guards import LIFELINE
from hushtune.deployment.flare.workspace import ORGANISATION

# A site has no handler for anything else, such as shell commands, whatever the server's headers claim.
_SITE_HANDLERS = {
    "AbortAppProcessor",
    "CancelResourceProcessor",
    "CheckResourceProcessor",
    "ClientStatusProcessor",
    "DeployProcessor",
    "NotifyJobStatusProcessor",
    "StartJobProcessor",
}


def _end_with_parent() -> None:
    with suppress(OSError):
        os.read(LIFELINE, 1)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def _is_free(port: int) -> bool:
    """FLARE listens for its own processes on loopback, but would try the port on every interface first."""
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def _drop_site_handlers() -> None:
    from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors

    handlers = ClientRequestProcessors.request_processors
    handlers[:] = [handler for handler in handlers if type(handler).__name__ in _SITE_HANDLERS]


def main(role: str, workspace: str, name: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    net_utils.check_tcp_port = _is_free
    side = "server" if role == "server" else "client"
    settings = ["secure_train=true", f"org={ORGANISATION}", "config_folder=config"]
    if side == "client":
        keep_address_private()
        _drop_site_handlers()
        settings.append(f"uid={name}")
    sys.argv[1:] = ["-m", workspace, "-s", f"fed_{side}.json", "--set", *settings]
    runpy.run_module(f"nvflare.private.fed.app.{side}.{side}_train", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
