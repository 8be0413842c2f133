"""Find the files that a manifest's cells stand for."""

import ntpath
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from hushtune.data.columns import tidy
from hushtune.data.faults import quoted
from hushtune.data.folders import IMAGE_SUFFIX
from hushtune.data.listing import split_named
from hushtune.data.trees import Tree, walk
from hushtune.errors import DataError
from hushtune.support import console

_SEARCH_DEPTH = 4


def _fold(name: str) -> str:
    """Windows and macOS take names that differ in case or Unicode form as equal."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.casefold())


def _spellings(name: str) -> set[str]:
    """What a manifest may call a file: its name, with or without the suffix."""
    return {_fold(name), _fold(IMAGE_SUFFIX.sub("", name))}


class Finder:
    def __init__(self, tree: Tree, base: str, most_files: int):
        self._tree, self._base, self._most_files = tree, base, most_files
        self._listed: dict[str, tuple[dict[str, list[str]], dict[str, list[str]]]] = {}

    def find_all(self, cells: Sequence[str], splits: Sequence[str]) -> tuple[list[str], dict[int, str]]:
        """A path for each cell, and a fault for each that fits several files. A missing file keeps its path."""
        written = [cell.strip().replace("\\", "/").removeprefix("file://") for cell in cells]
        matches = [self._follow(cell, path) if path else [] for cell, path in zip(cells, written, strict=True)]
        # Search only if no path leads anywhere: otherwise a missing file could be taken for a namesake.
        if any(written) and not any(matches):
            matches = self._search(written, splits)
        paths = [found[0] if found else self._join(path) for found, path in zip(matches, written, strict=True)]
        faults = {
            row: f"{cells[row]!r} could be any of {quoted(found, 3)}: write its whole path"
            for row, found in enumerate(matches)
            if len(found) > 1
        }
        return paths, faults

    def _join(self, path: str) -> str:
        return posixpath.join(self._base, path.removeprefix("./"))

    def _follow(self, cell: str, path: str) -> list[str]:
        for exact in dict.fromkeys((self._join(path), self._join(cell), posixpath.normpath(self._join(path)))):
            if self._tree.is_file(exact):
                return [exact]
        *folders, name = posixpath.normpath(tidy(path) or ".").split("/")
        places = ["/" if path.startswith("/") else self._base]
        for folder in filter(None, folders):
            if folder == "..":
                places = [posixpath.normpath(posixpath.join(place, "..")) for place in places]
            else:
                places = [inner for place in places for inner in self._inside(place)[0].get(_fold(folder), ())]
        return [file for place in places for file in self._inside(place)[1].get(_fold(name), ())]

    def _inside(self, folder: str) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        if folder not in self._listed:
            folders, files = self._listed[folder] = defaultdict(list), defaultdict(list)
            try:
                folder_names, file_names = self._tree.children("" if folder == "." else folder)
            except DataError:  # The rows that lead here are then reported as missing.
                return folders, files
            for name in folder_names:
                folders[_fold(name)].append(posixpath.join(folder, name))
            for name in file_names:
                for spelling in _spellings(name):
                    files[spelling].append(posixpath.join(folder, name))
        return self._listed[folder]

    def _search(self, written: Sequence[str], splits: Sequence[str]) -> list[list[str]]:
        """Match files under the base by the end of their paths, or by all of a path from another machine."""
        start = len(posixpath.join(self._base, ""))
        by_ending: dict[str, list[str]] = defaultdict(list)
        by_whole: dict[str, list[str]] = defaultdict(list)
        for file in islice(walk(self._tree, self._base, _SEARCH_DEPTH), self._most_files):
            for spelling in _spellings(file[start:]):
                by_whole[spelling].append(file)
                for ending in _endings(spelling):
                    by_ending[ending].append(file)
        matches = []
        for path, split in zip(written, splits, strict=True):
            key = _fold(posixpath.normpath(tidy(ntpath.splitdrive(path)[1]) or "."))
            found = by_ending.get(key) or next((by_whole[end] for end in _endings(key) if end in by_whole), [])
            if len(found) > 1:
                found = [f for f in found if split in map(split_named, f[start:].split("/")[:-1])] or found
            matches.append(found)
        for path, found in islice(((p, f) for p, f in zip(written, matches, strict=True) if f), 1):
            console.note(f"Found the manifest's images by name: {path!r} is {self._tree.name(found[0])}.")
        return matches


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]
