"""Frozen features on disk: one SQLite file for each encoder, with a row for each image's content."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtune.errors import RunError
from hushtune.support.files import cache_folder, make_private_folder

FORMAT = 1
_PATTERN = "features-*.sqlite"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS about (format INTEGER PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS features (digest BLOB PRIMARY KEY, value BLOB NOT NULL);
"""


class FeatureCache:
    """``key`` covers everything but the image that features depend on. Processes may share a cache."""

    def __init__(self, key: str, description: str) -> None:
        name = hashlib.sha256(f"{FORMAT}/{key}".encode()).hexdigest()[:32]
        self.path = make_private_folder(cache_folder()) / _PATTERN.replace("*", name)
        self._description = description

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.touch(mode=0o600)
            with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
                database.executescript(_SCHEMA)
                database.execute("INSERT OR IGNORE INTO about VALUES (?, ?)", (FORMAT, self._description))
                database.commit()
                yield database
        except (sqlite3.Error, OSError) as error:
            raise RunError(
                f"Can't use the feature cache {self.path}: {error}. Free some space, or run 'hushtune cache purge'."
            ) from error

    def count(self) -> int:
        if not self.path.exists():  # A dry run asks, and must leave no file.
            return 0
        with self._open() as database:
            return database.execute("SELECT count(*) FROM features").fetchone()[0]

    def read(self, digests: Sequence[bytes], out: NDArray[Any]) -> list[int]:
        """Fill the rows of ``out`` that are cached, and return the indices of the others."""
        missing = []
        with self._open() as database:
            database.execute("BEGIN")
            for index, digest in enumerate(digests):
                row = database.execute("SELECT value FROM features WHERE digest = ?", (digest,)).fetchone()
                if row is None or not isinstance(row[0], bytes) or len(row[0]) != out[index].nbytes:
                    missing.append(index)
                else:
                    out[index] = np.frombuffer(row[0], out.dtype).reshape(out.shape[1:])
        return missing

    def write(self, digests: Sequence[bytes], values: NDArray[Any]) -> None:
        rows = [(digest, value.tobytes()) for digest, value in zip(digests, values, strict=True)]
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)


@dataclass(frozen=True)
class Entry:
    path: Path
    description: str
    images: int
    size: int


def list_entries() -> list[Entry]:
    entries = []
    for path in sorted(cache_folder().glob(_PATTERN)):
        try:
            with closing(sqlite3.connect(path, timeout=120)) as database:
                query = "SELECT (SELECT description FROM about), (SELECT count(*) FROM features)"
                description, images = database.execute(query).fetchone()
        except sqlite3.Error:
            description, images = "damaged", 0
        entries.append(Entry(path, str(description or ""), images, path.stat().st_size))
    return entries


def purge() -> list[Entry]:
    """Delete feature files and nothing else, so that a ledger in the same folder is safe."""
    entries = list_entries()
    for entry in entries:
        entry.path.unlink(missing_ok=True)
        entry.path.with_name(entry.path.name + "-journal").unlink(missing_ok=True)
    return entries
