"""The processes that stay up: a server, and a site or either half of one. They end on SIGTERM or Ctrl-C."""

import os
import queue
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from hushtune.deployment import wire
from hushtune.deployment.flare.process import supervise
from hushtune.deployment.kits import Kit
from hushtune.deployment.request_queue import RequestQueue
from hushtune.errors import RunError
from hushtune.support import console

_TICK_SECONDS = 0.2
_FLARE_LIMIT = 2**31  # FLARE carries no larger message.
ONE_USER = (
    "FLARE runs as the same OS user as the process that holds the data, so this site trusts the server's software "
    "not to use FLARE to read its files. To end that trust, run --only flare and --only data as two users."
)


class ServerEndpoint(Protocol):
    """What a server runs behind FLARE."""

    request_queue: RequestQueue

    def answer(self, packet: bytes) -> bytes: ...

    def work(self, wait: float) -> None: ...


class SiteEndpoint(Protocol):
    """What a site runs behind FLARE."""

    limit: int

    def answer(self, packet: bytes) -> bytes: ...

    def oversized(self) -> bytes: ...

    def close(self) -> None: ...


@contextmanager
def until_stopped() -> Iterator[None]:
    """Work may be cut off anywhere, since nothing is sent before it is on disk."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _private_socket(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hushtune-"))) / "socket"


def _start_flare(
    stack: ExitStack, kit: Kit, path: Path, connected: Callable[[str], None] | None = None
) -> Future[None]:
    stop = threading.Event()
    pool = stack.enter_context(ThreadPoolExecutor(1))
    stack.callback(stop.set)
    return pool.submit(supervise, kit, path, stop, connected)


def _check_port(kit: Kit) -> None:
    """FLARE would wait for the port in silence."""
    loopback = kit.server.lower() == "localhost" or kit.server.startswith("127.")
    host = ("127.0.0.1" if kit.server.lower() == "localhost" else kit.server) if loopback else ""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, kit.port))
        except OSError as error:
            raise RunError(
                f"Can't listen on port {kit.port}: {error.strerror}. Free it, or provision with another port."
            ) from error


def run_server(kit: Kit, make_endpoint: Callable[[], ServerEndpoint]) -> None:
    with ExitStack() as stack:
        stack.enter_context(kit.held())
        _check_port(kit)
        endpoint, path = make_endpoint(), _private_socket(stack)
        stack.enter_context(wire.listening(path, endpoint.answer, _FLARE_LIMIT, lambda: wire.pack({})))
        flare = _start_flare(stack, kit, path, endpoint.request_queue.connected)
        while not flare.done():
            endpoint.work(_TICK_SECONDS)
        flare.result()


def run_site(kit: Kit | None, make_endpoint: Callable[[], SiteEndpoint] | None, path: Path | None) -> None:
    """FLARE runs if there is a ``kit``, and the data's side if there is an endpoint."""
    instructions: queue.SimpleQueue[tuple[bytes, Future[bytes]]] = queue.SimpleQueue()
    warned = False

    def answer(packet: bytes) -> bytes:
        reply: Future[bytes] = Future()
        instructions.put((packet, reply))
        return reply.result()

    def on_caller(user: int | None) -> None:
        nonlocal warned
        if user in (0, os.geteuid()) and not warned:
            warned = True
            console.warn(ONE_USER)

    with ExitStack() as stack:
        if kit is not None:
            stack.enter_context(kit.held())
        if path is None:
            path = _private_socket(stack)
            on_caller(os.geteuid())
        wire.check_socket_path(path)
        endpoint = None if make_endpoint is None else make_endpoint()
        if endpoint is not None:
            stack.callback(endpoint.close)
            stack.enter_context(wire.listening(path, answer, endpoint.limit, endpoint.oversized, on_caller))
            if kit is None:
                console.note(f"Listening on {path}")
        flare = Future[None]() if kit is None else _start_flare(stack, kit, path)
        while not flare.done():
            with suppress(queue.Empty):
                packet, reply = instructions.get(timeout=_TICK_SECONDS)
                assert endpoint is not None
                reply.set_result(endpoint.answer(packet))
        flare.result()
