"""Class lists, and matching labels to them by name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from hushtune.data.columns import label_key, tidy
from hushtune.data.faults import check_limit, quoted, reading
from hushtune.data.listing import Listing
from hushtune.errors import DataError
from hushtune.options.data import DataOptions
from hushtune.support.text import decode_text

_NUMBERED_LINE = re.compile(r"([0-9]{1,9})\s*[,;:\t]\s*(.+)")
_LARGEST_FILE = 16 << 20


def as_number(label: str) -> int | None:
    key = label_key(label)
    return int(key) if re.fullmatch(r"-?[0-9]{1,18}", key) else None


def check_class_count(labels: set[str], options: DataOptions) -> None:
    if len(labels) > options.max_classes:
        count = len(set(map(label_key, labels)) - {""})
        check_limit(options, "max_classes", count, f"The data has at least {count:,} different labels")


def read_class_file(path: Path, options: DataOptions) -> tuple[str, ...]:
    """One name a line, the first for label 0. The lines may instead all start with their label: ``3, cat``."""
    with reading(str(path), "a list of classes"), path.expanduser().open("rb") as stream:
        content = stream.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise DataError(f"{path} is too large for a list of classes. Give a text file of one name a line.")
        text = decode_text(content)
    lines = text.split("\n", 2 * options.max_classes + 100)
    names = [name for line in lines if (name := _unquote(tidy(line).rstrip(",;\t ")))]
    check_limit(options, "max_classes", len(names), f"{path} names too many classes")
    if not names or "\0" in text:
        raise DataError(f"{path} names no classes. Give a text file of one name a line.")
    return distinct_names(_by_own_numbers(names) or names, str(path))


def _by_own_numbers(lines: list[str]) -> list[str] | None:
    """The names in label order, if the lines under any header start with the labels 0, 1, 2 in any order."""
    matches = [_NUMBERED_LINE.fullmatch(line) for line in lines]
    numbered = sorted((int(match[1]), _unquote(match[2])) for match in matches if match)
    if all(matches[1:]) and len(numbered) > 1 and [number for number, _ in numbered] == [*range(len(numbered))]:
        return [name for _, name in numbered]
    return None


def _unquote(name: str) -> str:
    quoted_cell = re.fullmatch(r'"((?:[^"]|"")*)"', name)
    return tidy(quoted_cell[1].replace('""', '"')) if quoted_cell else name


def distinct_names(names: Iterable[str], origin: str) -> tuple[str, ...]:
    tidied = tuple(map(tidy, names))
    counts = Counter(map(label_key, tidied))
    if twice := [name for name in tidied if counts[label_key(name)] > 1]:
        raise DataError(f"{origin} has a class twice: {quoted(twice)}. Give each class a name of its own.")
    return tidied


def lists_values(labels: Collection[str], names: Sequence[str]) -> bool:
    """Whether ``names`` lists the integer labels themselves, such as 20, 35 and 50, which can't be places in it."""
    keys = set(map(label_key, names))
    numbers = [number for label in labels if (number := as_number(label)) is not None and number >= 0]
    return all(str(number) in keys for number in numbers) and any(number >= len(names) for number in numbers)


def name_labels(labels: Collection[str], listing: Listing, names: Sequence[str] | None) -> dict[str, str]:
    """What each label is called: an integer stands for the name at its place in ``names``.

    Text that is already one of the names stays, so that classes called 1, 2 and 3 don't shift. A label that
    is empty, or a negative number where labels are stored as numbers, is no label and is left out.
    """
    numbers = {label: as_number(label) for label in labels if tidy(label)}
    if listing.numbered:
        numbers = {label: number for label, number in numbers.items() if number is None or number >= 0}
        if odd := sorted(label for label, number in numbers.items() if number is None):
            raise DataError(f"The labels {quoted(odd, 5)} are not whole numbers. Give one class an image.")
    if names is None or None in numbers.values():
        return {label: label for label in numbers}
    keys = set(map(label_key, names))
    if not listing.numbered and any(label_key(label) in keys for label in numbers):
        return {label: label for label in numbers}
    places = {label: number for label, number in numbers.items() if number is not None}
    if outside := sorted(label for label, place in places.items() if not 0 <= place < len(names)):
        raise DataError(
            f"The labels {quoted(outside)} have no name: the {len(names)} classes are numbered from 0 to "
            f"{len(names) - 1}. Give --classes a file with a line for each label, starting at 0."
        )
    return {label: names[place] for label, place in places.items()}


def classes_held(counts: Counter[str]) -> tuple[str, ...]:
    """Each class under its commonest spelling, sorted: by value if all are integers."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], tidy(label))):
        spellings.setdefault(label_key(label), tidy(label))
    names = sorted(spellings.values())
    if all(as_number(name) is not None for name in names):
        names.sort(key=lambda name: as_number(name) or 0)
    return tuple(names)


def respelt(labels: Iterable[str]) -> list[list[str]]:
    """The groups of labels that count as one class, though they differ in more than Unicode form."""
    groups: dict[str, set[str]] = defaultdict(set)
    for label in labels:
        groups[label_key(label)].add(unicodedata.normalize("NFC", label))
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)
