"""From a path or a Dataset to checked images with one class list."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hushtune import console
from hushtune.data.checking import Checked, check_images, require_unit
from hushtune.data.classes import (
    as_number,
    classes_held,
    distinct_names,
    name_labels,
    read_class_file,
    respelt,
)
from hushtune.data.columns import label_key, match_column, tidy
from hushtune.data.datasets import DatasetItems
from hushtune.data.faults import check_limit, counted, quoted
from hushtune.data.findings import join_units, warnings_about
from hushtune.data.imageset import ImageSet
from hushtune.data.layouts import dataset_name, open_splits
from hushtune.data.listing import UNSPLIT, Listing, Skipped, Splits
from hushtune.data.sources import CheckedSource, TensorSource
from hushtune.errors import DataError
from hushtune.options.data import DataOptions

_TRAIN, _TEST = ("train", UNSPLIT), ("test", "val")
_MOST_NAMED = 200


@dataclass(frozen=True)
class Data:
    """Checked images. Everything here but the class list and the number of units is private."""

    train: ImageSet
    test: ImageSet | None
    skipped: tuple[Skipped, ...]
    # The ledger's default name, which data in memory doesn't have.
    name: str | None
    # False for bare integer labels.
    named_classes: bool
    warnings: tuple[str, ...] = ()
    # How the training images are stored.
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)


def load_data(
    data: Any, options: DataOptions, test: Any = None, class_list: Sequence[str] | None = None
) -> Data:
    """Read and check training data, and its test split or ``test``. ``class_list`` fixes the classes."""
    loaded = survey_data(data, options, test, class_list)
    _settle(loaded.skipped, loaded.train, options)
    if len(loaded.train.classes) < 2:
        raise DataError(
            f"The data has only the class {quoted(loaded.train.classes)}, and a classifier needs two or more. "
            "Give the folder that holds one folder a class, or check the label column."
        )
    for warning in loaded.warnings:
        console.warn(warning)
    return loaded


def load_labelled(data: Any, classes: Sequence[str], options: DataOptions) -> ImageSet:
    """Images to score a model on: the test split if there is one, else everything, under ``classes``."""
    reader = _Reader(options)
    listing = _first(open_splits(data, options, classes), _TEST + _TRAIN)
    assert listing is not None
    names = reader.names_for(listing, classes, by_place=True)
    checked = check_images(listing, options, needs_unit=False)
    images = reader.assemble(listing, checked, names, tuple(classes), "the model")
    _settle(reader.skipped, images, options)
    for warning in reader.warnings:
        console.warn(warning)
    return images


def survey_data(
    data: Any, options: DataOptions, test: Any = None, class_list: Sequence[str] | None = None
) -> Data:
    """``load_data``, except that it only reports what is wrong with single images, and warns of nothing."""
    reader = _Reader(options)
    splits = open_splits(data, options, class_list or reader.file_classes or ())
    listing = _first(splits, _TRAIN if splits.keys() & _TRAIN or len(splits) > 1 else tuple(splits))
    if listing is None:
        raise DataError(f"The data has only the splits {quoted(splits)}. Give data with a train split.")
    given = tuple(class_list) if class_list is not None else reader.file_classes or _own_classes(listing)
    names = reader.names_for(listing, given, by_place=True)
    test_listing = reader.test_listing(splits, test, given or set(names.values()))
    checked = check_images(listing, options, needs_unit=True)
    if checked.digests:
        require_unit(checked, options)
    usable = reader.usable_rows(listing, checked, names, needs_unit=True)
    classes = given or _held_classes(listing, Counter(names[listing.labels[row]] for row in usable))
    train = reader.assemble(listing, checked, names, classes, "the class list", needs_unit=True)
    test_images = None
    if test_listing is not None:
        test_names = reader.names_for(test_listing, classes, by_place=given is not None)
        test_checked = check_images(test_listing, options, needs_unit=False)
        test_images = (
            reader.assemble(test_listing, test_checked, test_names, classes, "the training data") or None
        )
    reader.warn_of_spellings()
    return Data(
        train,
        test_images,
        tuple(reader.skipped),
        dataset_name(data) if isinstance(data, str | os.PathLike) else None,
        named_classes=any(as_number(name) is None for name in classes),
        warnings=(*reader.warnings, *warnings_about(train, test_images)),
        sizes=checked.sizes,
        modes=checked.modes,
    )


def _first(splits: Splits, wanted: Sequence[str]) -> Listing | None:
    return next((splits[split]() for split in wanted if split in splits), None)


def _own_classes(listing: Listing) -> tuple[str, ...] | None:
    return distinct_names(listing.label_names, "The data's class list") if listing.label_names else None


def _held_classes(listing: Listing, counts: Counter[str]) -> tuple[str, ...]:
    held = classes_held(counts)
    if held and listing.numbered and isinstance(listing.items, DatasetItems):
        # A Dataset's label is the index of a model's output, so a gap must not shift the labels after it.
        count = int(held[-1]) + 1
        if count <= max(1000, 2 * len(held)):
            return tuple(map(str, range(count)))
    return held


def _settle(skipped: Sequence[Skipped], images: ImageSet, options: DataOptions) -> None:
    """Refuse what was skipped, unless the user said to go on."""
    if not skipped:
        return
    refused = not options.skip_bad or not len(images)
    most = _MOST_NAMED if refused else 10
    lines = [f"  {entry.path}: {entry.reason}" for entry in skipped[:most]]
    if len(skipped) > most:
        lines.append(f"  and {len(skipped) - most:,} more, which hushtune inspect --json lists")
    count, listed = counted(len(skipped), "image"), "\n".join(lines)
    if not refused:
        console.warn(f"Going on without {count}:\n{listed}")
    elif len(images):
        raise DataError(
            f"{count} can't be used:\n{listed}\nFix those, or add --skip-bad to go on without them."
        )
    else:
        raise DataError(
            f"None of the images can be used:\n{listed}\n"
            "Fix those. If a manifest's paths start in another folder, name it with --image-folder."
        )


class _Reader:
    """Turns listings into image sets, and collects what they leave out and what to warn of."""

    def __init__(self, options: DataOptions):
        self.options = options
        self.file_classes = read_class_file(options.classes, options) if options.classes else None
        self.skipped: list[Skipped] = []
        self.warnings: list[str] = []
        self._spellings: set[str] = set()

    def test_listing(self, splits: Splits, test: Any, classes: Any) -> Listing | None:
        if test is not None:
            return _first(open_splits(test, self.options, classes), _TEST + _TRAIN)
        if not splits.keys() & _TRAIN:
            return None
        for split in (split for split in _TEST if split in splits):
            listing = splits[split]()
            if {tidy(listing.labels[row]) for row in listing.rows} - {"", "-1" if listing.numbered else ""}:
                if split == "test" and "val" in splits:
                    console.note("The score comes from the test split. The val split is not used.")
                return listing
            self.warnings.append(f"The {split} split has no labels, so it is not used.")
        return None

    def names_for(self, listing: Listing, classes: Sequence[str] | None, by_place: bool) -> dict[str, str]:
        """Each label's class name. With ``by_place``, integers that nothing else names index ``classes``."""
        labels = {listing.labels[row] for row in listing.rows}
        if len(labels) > self.options.max_classes:
            count = len(set(map(label_key, labels)))
            check_limit(self.options, "max_classes", count, f"The data has {count:,} different labels")
        known = self.file_classes or listing.label_names
        names = name_labels(labels, listing, known)
        bare = names and all(as_number(name) is not None for name in names.values())
        if bare and not known and classes and all(as_number(name) is None for name in classes):
            if not by_place:
                raise DataError(
                    f"The test labels are numbers, and the training classes are names: {quoted(classes, 5)}. "
                    "Say which number is which with --classes FILE."
                )
            names = name_labels(labels, listing, classes)
            self.warnings.append(
                f"The labels are bare numbers, taken as places in the class list: 0 is {classes[0]!r}, and so "
                "on. If the data numbers its classes another way, name them with --classes FILE."
            )
        self._spellings |= set(names.values())
        return names

    def warn_of_spellings(self) -> None:
        if groups := respelt(self._spellings):
            listed = "; ".join(quoted(group, 4) for group in groups[:10])
            self.warnings.append(f"Labels that differ only in case or spaces count as one class: {listed}.")

    def usable_rows(
        self, listing: Listing, checked: Checked, names: dict[str, str], needs_unit: bool
    ) -> list[int]:
        """The rows with an image, a label and, if needed, a unit. The others get a fault."""
        unit = self._unit_column(checked) if needs_unit else None
        for row in listing.rows:
            if listing.labels[row] not in names:
                checked.faults.setdefault(row, "its label is empty or negative: fill it in")
            elif unit and not tidy(checked.columns[unit][row]):
                checked.faults.setdefault(row, f"its unit, {unit!r}, is empty: fill it in")
        return [row for row in listing.rows if row not in checked.faults]

    def _unit_column(self, checked: Checked) -> str | None:
        return None if self.options.unit is None else match_column(checked.columns, self.options.unit)

    def assemble(
        self,
        listing: Listing,
        checked: Checked,
        names: dict[str, str],
        classes: tuple[str, ...],
        owner: str,
        needs_unit: bool = False,
    ) -> ImageSet:
        check_limit(self.options, "max_classes", len(classes), f"The data has {len(classes):,} classes")
        places = {label_key(name): place for place, name in enumerate(classes)}
        numbers = {label: places.get(label_key(name)) for label, name in names.items()}
        for row in self.usable_rows(listing, checked, names, needs_unit):
            if numbers[listing.labels[row]] is None:
                name = tidy(names[listing.labels[row]])
                checked.faults[row] = f"{owner} has no class {name!r}, only {quoted(classes, 5)}"
        unknown = sorted({tidy(names[label]) for label, number in numbers.items() if number is None})
        if unknown and owner != "the class list":
            self.warnings.append(f"The test data has classes that {owner} lacks: {quoted(unknown)}.")
        self.skipped += [
            Skipped(listing.items.name(row), checked.faults[row]) for row in sorted(checked.faults)
        ]
        rows = [row for row in listing.rows if row not in checked.faults]
        columns = {name: [cells[row] for row in rows] for name, cells in checked.columns.items()}
        unit = self._unit_column(checked)
        if unit and all(map(tidy, columns[unit])):
            columns[unit], warning = join_units(columns[unit])
            self.warnings += [warning] if warning and needs_unit else []
        else:
            unit = None
        has_tensors = isinstance(listing.items, DatasetItems) and listing.items.like is not None
        source = (TensorSource if has_tensors else CheckedSource)(
            listing.items, checked.digests, self.options.max_pixels
        )
        labels = np.array([numbers[listing.labels[row]] for row in rows], dtype=np.int64)
        digests = [checked.digests[row] for row in rows]
        return ImageSet(source, np.array(rows, dtype=np.int64), classes, labels, digests, columns, unit)
