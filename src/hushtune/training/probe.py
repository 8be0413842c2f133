"""A linear head on frozen features, whose clipped gradient has a closed form.

A head is one matrix, classes × (width + 1). Its last column multiplies the constant ``BIAS_INPUT``.
"""

import math

import torch

from hushtune.privacy.mechanism import ClippedSum, Curator, clip_factors, underflow
from hushtune.products import add_product, linear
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
        self._slack = underflow(rows.dtype) ** 0.5
        self._norms = rows.norm(dim=1) + self._slack
        rows[~self._norms.isfinite()] = 0  # The norm stays as it is, and zeroes the whole unit.

    def clipped_sum(self, head: torch.Tensor, units: torch.Tensor, bound: float) -> ClippedSum:
        """The sum of the clipped cross-entropy gradients of ``units``. Its sensitivity is ``bound``.

        An example's gradient is the outer product of its residual r and its row x, so its norm is ‖r‖‖x‖.
        """
        total = torch.zeros_like(head)
        if self.units.single:
            whole = len(units) == self.units.count
            drawn = None if whole else self.units.examples(units)[0].to(head.device)
            for start in range(0, len(units), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                chosen = part if drawn is None else drawn[part]
                rows, residuals = self._residuals(head, chosen)
                factors = clip_factors((residuals.norm(dim=1) + self._slack) * self._norms[chosen], bound)
                add_product(total, residuals.mul_(factors[:, None]).nan_to_num_(0.0), rows)
            return ClippedSum(total, bound)
        sizes = self.units.sizes[units]
        for size in sizes.unique().tolist():
            for group in units[sizes == size].split(max(1, _ROWS_AT_ONCE // size)):
                self._add_units(total, head, self.units.examples(group)[0].to(head.device), size, bound)
        return ClippedSum(total, bound)

    def _residuals(self, head: torch.Tensor, chosen: slice | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.rows[chosen]
        residuals = linear(rows, head).softmax(1)
        return rows, residuals.scatter_(1, self.labels[chosen, None], -1.0, reduce="add")

    def _add_units(
        self, total: torch.Tensor, head: torch.Tensor, chosen: torch.Tensor, size: int, bound: float
    ) -> None:
        """Units of ``size`` examples each. A mean gradient's squared norm is Σᵢⱼ (rᵢ·rⱼ)(xᵢ·xⱼ) / size²."""
        rows, residuals = self._residuals(head, chosen)
        x, r = rows.view(-1, size, rows.shape[1]), residuals.div_(size).view(-1, size, len(head))
        squares = ((r @ r.mT) * (x @ x.mT)).sum((1, 2)) if size < len(head) else (r.mT @ x).square().sum((1, 2))
        # Terms may cancel, so allow for rounding in proportion to the terms, not to their sum.
        lengths = self._norms[chosen].view(-1, size)
        terms = (r.norm(dim=2) * lengths).sum(1)
        norms = (squares.clamp(min=0) + 32 * torch.finfo(rows.dtype).eps * terms.square()).sqrt()
        norms += self._slack * lengths.sum(1)
        r.mul_(clip_factors(norms, bound)[:, None, None]).nan_to_num_(0.0)
        add_product(total, residuals, rows)

    def gradient(self, head: torch.Tensor, curator: Curator, mechanism: str, bound: float) -> torch.Tensor:
        """The noisy mean gradient. Without privacy nothing is clipped."""
        sample = curator.sample(mechanism)
        return sample.release(self.clipped_sum(head, sample.units, bound if curator.plan.private else math.inf))
