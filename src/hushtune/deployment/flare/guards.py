"""Components that FLARE's long-lived process loads: they refuse jobs and commands, and report connections."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvflare.apis.app_validation import AppValidator
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from hushtune.deployment.flare.job import is_our_app

FOREIGN_JOB = "not the hushtune job"
LIFELINE = 0  # The descriptor of the socket to the hushtune process that started this one.
_SITE_COMMANDS = {"submit_job", "abort_job", "check_status", "check_resources"}


def tell(event: str) -> None:
    with suppress(OSError):
        os.write(LIFELINE, f"{event}\n".encode())


class OnlyOurJob(AppValidator):
    def validate(self, app_folder: str) -> tuple[str, dict[str, Any]]:
        if is_our_app(Path(app_folder)):
            return "", {}
        tell("foreign-job")
        return FOREIGN_JOB, {}


class SiteGuard(FLComponent):
    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.SYSTEM_START:
            tell("ready")
        elif event_type == EventType.AUTHORIZE_COMMAND_CHECK:
            allowed = fl_ctx.get_prop(FLContextKey.COMMAND_NAME) in _SITE_COMMANDS
            fl_ctx.set_prop(FLContextKey.AUTHORIZATION_RESULT, allowed, sticky=False)
            fl_ctx.set_prop(FLContextKey.AUTHORIZATION_REASON, "the site refuses this command", sticky=False)


class ServerWatch(FLComponent):
    def __init__(self) -> None:
        super().__init__()
        self._tokens: set[str] = set()

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.SYSTEM_START:
            tell("ready")
        elif event_type in (EventType.CLIENT_REGISTER_PROCESSED, EventType.CLIENT_HEARTBEAT_PROCESSED):
            # A site that outlived the server comes back with a heartbeat, and doesn't register.
            clients = {client.token: client.name for client in fl_ctx.get_engine().get_clients()}
            new, self._tokens = clients.keys() - self._tokens, set(clients)
            for token in new:
                tell(f"connected {clients[token]}")
