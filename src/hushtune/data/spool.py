"""Scratch storage for images that arrive packed together, so that they need not stay in memory."""

import tempfile
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from hushtune.data.faults import cause
from hushtune.errors import DataError


class Spool:
    """Numbered byte strings in a nameless file that only this process can read, and that ends with it."""

    def __init__(self) -> None:
        self._ends = array("q", [0])
        self._lock = threading.Lock()
        with _writing():
            self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def add(self, content: bytes) -> int:
        with self._lock, _writing():
            self.file.seek(self._ends[-1])
            self.file.write(content)
            self.file.flush()
            self._ends.append(self._ends[-1] + len(content))
            return len(self._ends) - 2

    def get(self, number: int) -> bytes:
        return self.read(self._ends[number], self._ends[number + 1] - self._ends[number])

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self.file.seek(start)
            return self.file.read(size)


def scratch_copy(stream: IO[bytes]) -> IO[bytes]:
    with _writing():
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    while chunk := stream.read(1 << 22):
        with _writing():
            copy.write(chunk)
    with _writing():
        copy.seek(0)
    return copy


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Can't unpack images into the temporary folder: {cause(error)}. "
            "Free some space there, or set TMPDIR to a larger disk."
        ) from error
