"""A linear head on frozen features, whose clipped gradient has a closed form.

A head is one matrix, classes × (width + 1). Its last column multiplies the constant ``BIAS_INPUT``.
"""

import math
from collections.abc import Iterator

import torch

from hushtune.privacy.mechanism import Curator
from hushtune.privacy.sums import ClippedSum, NormedRows
from hushtune.support.products import linear
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex

BIAS_INPUT = 0.1  # Features have a norm near 1, so a constant of 1 would take half of every clipped gradient.
_ROWS_AT_ONCE = 2048


def with_bias(features: torch.Tensor, transform: FeatureTransform) -> torch.Tensor:
    """What a head multiplies: transformed features, and the constant."""
    rows = features.new_full((len(features), features.shape[1] + 1), BIAS_INPUT)
    for source, target in zip(features.split(_ROWS_AT_ONCE), rows.split(_ROWS_AT_ONCE), strict=True):
        target[:, :-1] = transform(source)
    return rows


def weight_and_bias(head: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return head[:, :-1], head[:, -1] * BIAS_INPUT


class ProbeData:
    """One party's rows (from ``with_bias``), labels and units. It takes ``rows`` over."""

    def __init__(self, rows: torch.Tensor, labels: torch.Tensor, units: UnitIndex) -> None:
        self.rows, self.labels, self.units = rows, labels.to(rows.device), units
        self._normed = NormedRows(rows)

    def clipped_sum(self, head: torch.Tensor, units: torch.Tensor, bound: float) -> ClippedSum:
        """The sum of the clipped cross-entropy gradients of ``units``, shaped as ``head``.

        An example's gradient is the outer product of its residual and its row, and a unit's is their mean.
        """
        total, weight = ClippedSum(bound, head.shape, head), head.flatten(0, -2)
        for size, chosen in self._blocks(units):
            block = self._normed[chosen]
            residuals = linear(block.rows, weight).softmax(1).scatter_(1, self.labels[chosen, None], -1.0, reduce="add")
            total.add_outer_products(residuals.div_(size) if size > 1 else residuals, block, size)
        return total

    def _blocks(self, units: torch.Tensor) -> Iterator[tuple[int, slice | torch.Tensor]]:
        """A number of examples, and the rows of some units that have that many."""
        if self.units.single and len(units) == self.units.count:  # Slices copy nothing.
            yield from ((1, slice(start, start + _ROWS_AT_ONCE)) for start in range(0, len(units), _ROWS_AT_ONCE))
            return
        sizes = self.units.sizes[units]
        for size in sizes.unique().tolist():
            for group in units[sizes == size].split(max(1, _ROWS_AT_ONCE // size)):
                yield size, self.units.examples(group)[0].to(self.rows.device)

    def gradient(self, head: torch.Tensor, curator: Curator, mechanism: str, bound: float) -> torch.Tensor:
        """The noisy mean gradient. Without privacy nothing is clipped."""
        sample = curator.sample(mechanism)
        return sample.release(self.clipped_sum(head, sample.units, bound if curator.plan.private else math.inf))
