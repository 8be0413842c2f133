"""Turn listings into image sets under one class list."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hushtune.data.checking import Checked, check_images
from hushtune.data.classes import (
    as_number,
    check_class_count,
    classes_held,
    lists_values,
    name_labels,
    read_class_file,
    respelt,
)
from hushtune.data.columns import label_key, match_column, tidy
from hushtune.data.datasets import DatasetItems
from hushtune.data.faults import check_limit, printable, quoted
from hushtune.data.findings import join_units
from hushtune.data.imageset import ImageSet
from hushtune.data.listing import Listing, Skipped
from hushtune.data.sources import CheckedSource, TensorSource
from hushtune.errors import DataError
from hushtune.options.data import DataOptions


@dataclass(frozen=True)
class Labelled:
    """A listing, and the class name of each of its labels. An empty label has none."""

    listing: Listing
    names: dict[str, str]


class Assembler:
    """Checks one listing after another, and collects what they leave out and what to warn of."""

    def __init__(self, options: DataOptions):
        self.options = options
        self.file_classes = read_class_file(options.class_file, options) if options.class_file else None
        self._by_value = False  # Once true, it holds for the test data too.
        self.skipped: list[Skipped] = []
        self._warnings: list[str] = []
        self._spellings: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)

    def warnings(self) -> list[str]:
        listed = "; ".join(quoted(group, 4) for group in respelt(self._spellings)[:10])
        merged = f"Labels that differ only in case or spaces count as one class: {listed}."
        return self._warnings + ([merged] if listed else [])

    def name_labels(self, listing: Listing, classes: Sequence[str] | None, by_place: bool = True) -> Labelled:
        """With ``by_place``, integers that nothing else names are places in ``classes``."""
        labels = {listing.labels[row] for row in listing.rows}
        check_class_count(labels, self.options)
        known = self.file_classes or listing.label_names
        self._by_value |= bool(known and lists_values(labels, known))
        names = name_labels(labels, listing, None if self._by_value else known)
        bare = names and not known and all(as_number(name) is not None for name in names.values())
        if bare and classes and all(as_number(name) is None for name in classes):
            if not by_place:
                raise DataError(
                    f"The test labels are numbers, and the training classes are names: {quoted(classes, 5)}. "
                    "Say which number is which with --classes FILE."
                )
            names = name_labels(labels, listing, classes)
            self.warn(
                f"The labels are bare numbers, taken as places in the class list: 0 is {classes[0]!r}, and "
                "so on. If the data numbers its classes another way, name them with --classes FILE."
            )
        self._spellings |= set(names.values())
        return Labelled(listing, names)

    def check(self, labelled: Labelled, needs_unit: bool = False) -> Checked:
        """Decode the images, and give a fault to each row that lacks a label, or a unit that it needs."""
        listing = labelled.listing
        checked = check_images(listing, self.options, needs_unit)
        unit = self._unit_column(checked) if needs_unit else None
        for row in listing.rows:
            if listing.labels[row] not in labelled.names:
                checked.faults.setdefault(row, "its label is empty or negative: fill it in")
            elif unit and not tidy(checked.columns[unit][row]):
                checked.faults.setdefault(row, f"its unit, {unit!r}, is empty: fill it in")
        return checked

    def assemble(self, labelled: Labelled, checked: Checked, classes: tuple[str, ...], owner: str) -> ImageSet:
        """The rows without a fault. ``owner`` is what a message says that ``classes`` belong to."""
        listing, faults = labelled.listing, checked.faults
        check_limit(self.options, "max_classes", len(classes), f"The data has {len(classes):,} classes")
        places = {label_key(name): place for place, name in enumerate(classes)}
        numbers = {label: places.get(label_key(name)) for label, name in labelled.names.items()}
        for row in listing.rows:
            if row not in faults and numbers[listing.labels[row]] is None:
                name = tidy(labelled.names[listing.labels[row]])
                faults[row] = f"{owner} has no class {name!r}, only {quoted(classes, 5)}"
        self.skipped += [Skipped(printable(listing.items.name(row)), printable(faults[row])) for row in sorted(faults)]
        rows = [row for row in listing.rows if row not in faults]
        columns = {name: [cells[row] for row in rows] for name, cells in checked.columns.items()}
        has_tensors = isinstance(listing.items, DatasetItems) and listing.items.like is not None
        source = TensorSource if has_tensors else CheckedSource
        return ImageSet(
            source(listing.items, checked.digests, self.options.max_pixels),
            np.array(rows, dtype=np.int64),
            classes,
            np.array([numbers[listing.labels[row]] for row in rows], dtype=np.int64),
            [checked.digests[row] for row in rows],
            columns,
            self._settle_units(self._unit_column(checked), columns),
        )

    def _unit_column(self, checked: Checked) -> str | None:
        return None if self.options.unit is None else match_column(checked.columns, self.options.unit)

    def _settle_units(self, unit: str | None, columns: dict[str, list[str]]) -> str | None:
        """Give each unit one spelling. Test data may lack units, and then each image is its own."""
        if unit is None or not all(map(tidy, columns[unit])):
            return None
        columns[unit], warning = join_units(columns[unit])
        if warning:
            self.warn(warning)
        return unit


def classes_of(labelled: Labelled, checked: Checked) -> tuple[str, ...]:
    """The class list of training data that comes without one."""
    listing = labelled.listing
    rows = (row for row in listing.rows if row not in checked.faults)
    held = classes_held(Counter(labelled.names[listing.labels[row]] for row in rows))
    if held and listing.numbered and isinstance(listing.items, DatasetItems):
        # A Dataset's label is the index of a model's output, so a gap must not shift the labels after it.
        count = int(held[-1]) + 1
        if count <= max(1000, 2 * len(held)):
            return tuple(map(str, range(count)))
    return held
