"""Folders on disk and inside zip archives, behind one interface. Paths are text with forward slashes."""

import os
import posixpath
import stat
import struct
import threading
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

from hushtune.data.faults import BadImage, cause, check_limit, check_unpacked_size, reading
from hushtune.data.spool import scratch_copy
from hushtune.errors import DataError
from hushtune.options.data import DataOptions

_JUNK = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_JUNK |= {"thumbs.db", "desktop.ini", "dicomdir"}
_DEEPEST = 40


def is_junk(name: str) -> bool:
    """Whether a file or folder is one that systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK


class Tree(Protocol):
    def children(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of a folder's folders and of its files, sorted, without junk. Empty for no folder."""

    def is_file(self, path: str) -> bool: ...

    def size(self, path: str) -> int: ...

    def open(self, path: str) -> IO[bytes]: ...

    def name(self, path: str) -> str:
        """What a message calls the path."""


class Disk:
    def children(self, folder: str) -> tuple[list[str], list[str]]:
        folders, files = [], []
        try:
            with os.scandir(folder or ".") as entries:
                for entry in entries:
                    if is_junk(entry.name):
                        continue
                    if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                        files.append(entry.name)
                    elif not (entry.is_symlink() and _leads_back(entry.path)):
                        folders.append(entry.name)
        except PermissionError as error:
            raise DataError(f"Can't list {folder}: {cause(error)}. Fix its permissions.") from error
        except (OSError, ValueError):
            if os.path.isdir(folder):
                raise DataError(f"Can't list {folder}. Check the disk that it is on.") from None
        return sorted(folders), sorted(files)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def size(self, path: str) -> int:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise BadImage("it is a folder or a device, not a file: check its path")
        return status.st_size

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def name(self, path: str) -> str:
        return path or "."


DISK = Disk()


def _leads_back(link: str) -> bool:
    target = Path(link).resolve()
    return any(parent.resolve().is_relative_to(target) for parent in Path(os.path.abspath(link)).parents)


class Archive:
    """A zip file, read in place. Nothing is unpacked, so a member's name can't lead anywhere."""

    def __init__(self, stream: IO[bytes], name: str, options: DataOptions, kind: str = "a zip archive"):
        self._name, self._stream, self._opening = name, stream, threading.Lock()
        with reading(name, kind):
            entries = _stated_entries(stream)
            check_limit(options, "max_rows", entries, f"{name} lists {entries:,} entries")
            self._zip = zipfile.ZipFile(stream)
            packed = stream.seek(0, os.SEEK_END)
        members = self._zip.infolist()
        self.unpacked_size = sum(member.file_size for member in members)
        check_unpacked_size(options, self.unpacked_size, name)
        if sum(member.compress_size for member in members) > packed:
            raise DataError(f"{name} claims more data than it holds. Copy or make it again.")
        if any(member.flag_bits & 1 for member in members):
            raise DataError(f"{name} has a password. Unpack it first, and give the folder.")
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._folders: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for member in members:
            self._add(member)

    def __del__(self) -> None:
        self._stream.close()

    def _add(self, member: zipfile.ZipInfo) -> None:
        path = member.filename
        if not member.flag_bits & 0x800:
            with suppress(UnicodeError):  # A Mac writes UTF-8 names without saying so.
                path = path.encode("cp437").decode("utf-8")
        path = path.replace("\\", "/")
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if path.endswith("/") or not parts or len(parts) > _DEEPEST or any(map(is_junk, parts)):
            return
        self._members["/".join(parts)] = member
        for depth, part in enumerate(parts):
            self._folders["/".join(parts[:depth])][depth == len(parts) - 1].add(part)

    def children(self, folder: str) -> tuple[list[str], list[str]]:
        folders, files = self._folders.get(folder, ((), ()))
        return sorted(folders), sorted(files)

    def is_file(self, path: str) -> bool:
        return path in self._members

    def size(self, path: str) -> int:
        if path not in self._members:
            raise FileNotFoundError(path)
        return self._members[path].file_size

    def open(self, path: str) -> IO[bytes]:
        with self._opening:
            return self._zip.open(self._members[path])

    def name(self, path: str) -> str:
        return f"{self._name}/{path}" if path else self._name


def _stated_entries(stream: IO[bytes]) -> int:
    """The count in the archive's last record, since zipfile builds the whole list before it tells."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - 66_000))
    tail = stream.read()
    end = tail.rfind(b"PK\x05\x06")
    if end >= 76 and tail[end - 76 : end - 72] == b"PK\x06\x06":
        return int(struct.unpack_from("<Q", tail, end - 44)[0])
    return int(struct.unpack_from("<H", tail, end + 10)[0]) if end >= 0 else 0


def open_for_seeking(tree: Tree, path: str) -> IO[bytes]:
    """Open a file that is read out of order. In a zip, each step back would unpack it from its start."""
    if tree is DISK:
        return tree.open(path)
    with tree.open(path) as member:
        return scratch_copy(member)


def locate(path: Path, options: DataOptions) -> tuple[Tree, str]:
    """The tree that holds ``path``, and the path within it. It may lead into a zip: ``scans.zip/train``."""
    path = Path(os.path.expanduser(path))
    for outer in (path, *path.parents):
        if outer.suffix.lower() == ".zip" and os.path.isfile(outer):
            with reading(str(outer), "a zip archive"):
                archive = Archive(outer.open("rb"), str(outer), options)
            inner = "/".join(path.relative_to(outer).parts)
            if not inner or archive.is_file(inner) or any(archive.children(inner)):
                return archive, inner
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise DataError(f"There is no file or folder {path}. Check the path.")
    return DISK, path.as_posix()


def walk(tree: Tree, folder: str, depth: int = _DEEPEST) -> Iterator[str]:
    """The path of every file under ``folder``, in a fixed order."""
    folders, files = tree.children(folder)
    start = posixpath.join(folder, "")
    for name in files:
        yield start + name
    for name in folders if depth else ():
        yield from walk(tree, start + name, depth - 1)
