"""Input canaries: units with a wrong label, for an attacker who sees only the published model.

A model learns such a label from that unit or not at all. They are made of the data's own pictures, so they need
no new features. With a unit column a canary holds its picture several times, which a mean doesn't change and a
sum of separately clipped images does.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from hushtune.auditing.datasets import AuditData, Numbers, regrouped, whole, zeroed
from hushtune.auditing.rehearsal import Trial
from hushtune.data import ImageSet

_COPIES = 8


@dataclass(frozen=True)
class Canaries:
    """One party's ``pool``, whose first units are canaries that replace as many real ones.

    ``pictures`` are their indices in the party's own images, and ``labels`` their wrong labels.
    """

    pool: ImageSet
    pictures: Numbers
    labels: Numbers

    @classmethod
    def make(cls, images: ImageSet, count: int, generator: np.random.Generator) -> "Canaries":
        replaced, classes = generator.permutation(images.unit_count)[:count], len(images.classes)
        pictures = np.unique(images.units, return_index=True)[1][replaced]
        labels = (images.labels[pictures] + generator.integers(1, classes, count)) % classes
        copies = 1 if images.unit_column is None else _COPIES
        rest = np.flatnonzero(~np.isin(images.units, replaced))
        indices = np.concatenate([pictures.repeat(copies), rest])
        pool = regrouped(images, indices, images.units[indices])
        return cls(pool.relabelled(np.concatenate([labels.repeat(copies), images.labels[rest]])), pictures, labels)

    def __len__(self) -> int:
        return len(self.pictures)

    def dataset(self, included: NDArray[np.bool_]) -> AuditData:
        return zeroed(self.pool, np.concatenate([included, np.ones(self.pool.unit_count - len(self), bool)]))

    def belief(self, logits: torch.Tensor) -> NDArray[np.float64]:
        """The log-probability of each wrong label, from a model's logits for ``pictures``."""
        return logits.double().log_softmax(1)[np.arange(len(self)), self.labels].numpy()


def share_out(count: int, units: Mapping[str, int]) -> dict[str, int]:
    """``count`` in all, in proportion to the parties' units."""
    edges = np.cumsum([0, *units.values()]) * count // sum(units.values())
    return dict(zip(units, np.diff(edges).tolist(), strict=True))


def trials(images: Mapping[str, ImageSet], canaries: Mapping[str, Canaries]) -> tuple[Trial, Trial]:
    """For the rehearsal: the canaries, whose gradients are long, and then the real units, largest first."""
    pools = {party: whole(own.pool) for party, own in canaries.items()}
    stressed = Trial(pools, {party: np.arange(max(len(own), 1)) for party, own in canaries.items()})
    datasets = {party: zeroed(own, _larger_half(own)) for party, own in images.items()}
    sizes = {party: np.bincount(dataset.images.units)[: dataset.present] for party, dataset in datasets.items()}
    return stressed, Trial(datasets, {party: np.argsort(-own, kind="stable") for party, own in sizes.items()})


def _larger_half(images: ImageSet) -> NDArray[np.bool_]:
    """Leaving out the rest makes any statistic of this data unlike the same one of the canaries' pool."""
    ranks = np.argsort(np.argsort(-np.bincount(images.units), kind="stable"))
    return ranks < (images.unit_count + 1) // 2
