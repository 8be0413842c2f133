"""The images that a party trains on in one of an audit's trainings."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hushtune.data import ImageSet

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class AuditData:
    """Only the first ``present`` units count. The others keep N as it is, and stand for units that are zeroed."""

    images: ImageSet
    present: int


def whole(images: ImageSet) -> AuditData:
    return AuditData(images, images.unit_count)


def regrouped(images: ImageSet, indices: Numbers, units: Numbers) -> ImageSet:
    """The images at ``indices``, which may repeat, in new ``units``. Without a unit column each is its own."""
    chosen = images.subset(indices)
    if images.unit_column is None:
        return chosen
    return replace(chosen, columns={images.unit_column: [str(unit) for unit in units]})


def only(images: ImageSet, kept: NDArray[np.bool_]) -> ImageSet:
    return images.subset(np.flatnonzero(kept[images.units]))


def zeroed(images: ImageSet, kept: NDArray[np.bool_]) -> AuditData:
    """The units that aren't ``kept`` never reach the training code: copies of one kept image take their places."""
    indices = np.flatnonzero(kept[images.units])
    absent = np.flatnonzero(~kept)
    fillers = np.full(len(absent), indices[0] if len(indices) else 0)
    units = np.concatenate([images.units[indices], absent])
    return AuditData(regrouped(images, np.concatenate([indices, fillers]), units), int(kept.sum()))
