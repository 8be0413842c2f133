"""How the readers refuse: one image or row at a time, or a whole file."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hushtune.errors import DataError, HushtuneError
from hushtune.options.base import flag
from hushtune.options.data import DataOptions


class BadImage(DataError):
    """One image can't be used. The message is the reason alone: the caller knows the image's name."""


def cause(error: BaseException) -> str:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split())[:200].rstrip(".") or type(error).__name__


@contextmanager
def reading(name: str, kind: str) -> Iterator[None]:
    """Turn a parser's failure into a message. Parsers raise nearly every exception on damaged input."""
    try:
        yield
    except HushtuneError:
        raise
    except Exception as error:
        raise DataError(
            f"Can't read {name} as {kind}: {cause(error)}. Check the file, and copy or export it again."
        ) from error


def check_limit(options: DataOptions, limit: str, amount: float, finding: str) -> None:
    """Refuse an ``amount`` above the option named ``limit``."""
    most = getattr(options, limit)
    if amount > most:
        raise DataError(f"{finding}, past the limit of {most:,}. If that is intended, raise {flag(limit)}.")


def check_unpacked_size(options: DataOptions, size: int, name: str) -> None:
    check_limit(options, "max_archive_gb", size / 1e9, f"{name} claims to unpack to {size / 1e9:,.3g} GB")


def printable(text: str) -> str:
    """Text that can be encoded. A file name that is not UTF-8 is taken as Windows-1252."""
    if text.isascii():
        return text
    text = re.sub("[\udc80-\udcff]", lambda odd: bytes([ord(odd[0]) & 255]).decode("cp1252", "replace"), text)
    return text.encode(errors="backslashreplace").decode()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def quoted(names: Iterable[str], most: int = 10) -> str:
    """Names for a message, which stays short however many and long they are."""
    every = list(names)
    shown = ", ".join(repr(name if len(name) <= 200 else name[:200] + "…") for name in every[:most])
    return shown + (f" and {len(every) - most:,} more" if len(every) > most else "")
