"""NVIDIA FLARE as a pipe for bytes. Nothing here reads data, or imports torch."""

import os
from importlib.metadata import PackageNotFoundError, version

from hushtune.errors import OptionError

SOCKET_VARIABLE = "HUSHTUNE_SOCKET"
_SERIES = "2.9."


def require_flare() -> None:
    """Our hardening reaches into FLARE's own modules, so it holds for one series of releases only."""
    if os.name != "posix":
        raise OptionError("A federation across machines needs Unix sockets. Run this command on Linux.")
    try:
        found = version("nvflare")
    except PackageNotFoundError:
        found = None
    if found is None or not found.startswith(_SERIES):
        state = "isn't installed" if found is None else f"is at {found} here"
        raise OptionError(
            f"This command needs NVIDIA FLARE {_SERIES}x, which {state}. Run: pip install 'hushtune[flare]'"
        )


def keep_address_private() -> None:
    """FLARE finds the machine's internal address by routing a socket outwards, and tells the server."""
    from nvflare.private.fed import authenticator

    authenticator._get_client_ip = lambda: "127.0.0.1"
