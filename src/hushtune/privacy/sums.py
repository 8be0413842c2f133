"""Clipping: the only way to make a sum that the mechanism will add noise to.

A ``ClippedSum`` starts at zero, and every method that adds to it clips each unit's term first. So whatever values a
caller passes, one unit moves the sum by ``bound`` at most. The caller owes one thing: it adds each unit once, with a
term that it computed from that unit's data and from public values alone.

The exception is `add_gradients`. Those terms are never formed, so it has to believe the norms that it is given.
"""

import math
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from hushtune.privacy.precision import full_precision
from hushtune.support.products import add_product

SMALLEST_BOUND = 1e-6
ROUNDING = 32  # In machine epsilons: a generous multiple of the error of a long dot product.
_MOST_DOUBT = 1e-3  # A squared norm that is less certain than this, as a share, has to be measured directly.


def underflow(dtype: torch.dtype) -> float:
    """The most that a computed squared norm can lose because tiny squares round to zero.

    Beside ``SMALLEST_BOUND`` it is nothing. But where a norm is a *product* of two norms, a huge factor can
    magnify the other's loss, and a dishonest server chooses the weights. So each factor gets this added.
    """
    return torch.finfo(dtype).tiny * 2**24


def squared_norms(rows: Tensor, block: int = 4096) -> Tensor:
    """Summed in blocks, because one running float32 sum over millions of squares comes out too low."""
    if rows.shape[1] <= 4 * block:
        return torch.linalg.vector_norm(rows, dim=1).square_()
    whole = rows.shape[1] // block * block
    blocks = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, block)), dim=2)
    return blocks.square_().sum(1) + squared_norms(rows[:, whole:])


def _clip_factors(norms: Tensor, bound: float) -> Tensor:
    """What brings each term within ``bound``. It is 0 for a norm that isn't finite, or is so large that the factor
    would be subnormal, where rounding could double it."""
    factors = (bound / norms).clamp_(max=1.0)
    return torch.where(factors >= torch.finfo(factors.dtype).tiny, factors, 0.0)


class NormedRows:
    """A matrix with upper bounds on its rows' norms, measured once for many sums. It takes the matrix over."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.norms = rows, (squared_norms(rows) + underflow(rows.dtype)).sqrt_()
        rows[~self.norms.isfinite()] = 0  # The norm stays as it is, and so the row's whole unit counts as zero.

    def __getitem__(self, chosen: slice | Tensor) -> Self:
        part = object.__new__(type(self))
        part.rows, part.norms = self.rows[chosen], self.norms[chosen]
        return part


class UnitGradients(Protocol):
    """A module's gradient for each of several units. The preflight has compared both members with a loop."""

    squares: Tensor  # An upper bound on each squared norm.
    doubt: Tensor  # How much of that bound is an allowance for rounding.

    def add_to(self, total: Tensor, factors: Tensor, leave_out: Tensor | None = None) -> None: ...


class ClippedSum:
    """A sum with one term a unit, each of norm at most ``bound``, which is public. A term that isn't finite counts
    as zero. The sum is private, and releasing it overwrites it."""

    def __init__(self, bound: float, shape: Sequence[int], like: Tensor) -> None:
        """An empty sum on the device of ``like``, in float64 if ``like`` is, and otherwise in float32."""
        self._bound, dtype = float(bound), torch.float64 if like.dtype == torch.float64 else torch.float32
        if like.is_cpu:  # numpy asks for huge pages, which are several times faster to touch.
            self._vector = torch.from_numpy(np.zeros(shape, f"f{dtype.itemsize}"))
        else:
            self._vector = torch.zeros(tuple(shape), dtype=dtype, device=like.device)

    @property
    def bound(self) -> float:
        return self._bound

    @property
    def vector(self) -> Tensor:
        return self._vector

    def add_rows(self, rows: Tensor) -> Self:
        """``rows[i]`` is unit i's term, which is scaled by min(1, bound / its norm)."""
        flat = rows.reshape(len(rows), self._vector.numel()).to(self._vector.device).to(self._vector.dtype)
        factors = _clip_factors(squared_norms(flat).sqrt_(), self._bound)[:, None]
        self._vector.view(-1).add_((torch.where(factors > 0, flat, 0.0) * factors).sum(0))
        return self

    def add_outer_products(self, left: Tensor, right: NormedRows, size: int = 1) -> Self:
        """Each unit has ``size`` consecutive rows l and x, and its term is the matrix Σ l xᵀ. Overwrites ``left``.

        The term's norm is ‖l‖‖x‖ for one row, and √Σᵢⱼ (lᵢ·lⱼ)(xᵢ·xⱼ) for several.
        """
        lefts, rights = left.view(-1, size, left.shape[1]), right.rows.view(-1, size, right.rows.shape[1])
        slack = underflow(left.dtype) ** 0.5
        norms = ((lefts.norm(dim=2) + slack) * right.norms.view(-1, size)).sum(1)
        with full_precision(left.device):
            if size > 1:
                terms = (lefts @ lefts.mT) * (rights @ rights.mT) if size < left.shape[1] else (lefts.mT @ rights) ** 2
                # Terms may cancel, so allow for rounding in proportion to the terms, not to their sum.
                squares = terms.sum((1, 2)).clamp_(min=0) + ROUNDING * torch.finfo(left.dtype).eps * norms.square()
                norms = squares.sqrt_() + slack * (right.norms.view(-1, size) + lefts.norm(dim=2)).sum(1)
            lefts.mul_(_clip_factors(norms, self._bound)[:, None, None]).nan_to_num_(0.0)
            add_product(self._vector.view(left.shape[1], -1), left, right.rows)
        return self

    def add_gradients(self, gradients: UnitGradients) -> Tensor:
        """Add the units whose norm is certain enough, and return a mask of the others, for `add_vector`.

        A finite square has a root below 2e19, so with a bound of ``SMALLEST_BOUND`` no factor is subnormal.
        """
        squares = gradients.squares
        bound = min(self._bound, math.sqrt(torch.finfo(squares.dtype).max) / 2)  # So that its square is finite.
        settled = (squares < math.inf) & (gradients.doubt <= squares.clamp(min=bound**2).mul_(_MOST_DOUBT))
        unsettled = (~settled if bound >= SMALLEST_BOUND else torch.ones_like(settled)).cpu()
        leave_out = unsettled.to(squares.device) if unsettled.any() else None
        gradients.add_to(self._vector, squares.rsqrt().mul_(bound).clamp_(max=1), leave_out)
        return unsettled

    def add_vector(self, vector: Tensor) -> bool:
        """Add one unit's term, of any finite size, and return whether it was finite."""
        scale, norm = 1.0, math.sqrt(squared_norms(vector.view(1, -1)))
        if not 1e-15 < norm < 1e15:  # Its squares may be out of range, or its factor subnormal.
            scale = max(float(vector.abs().max()), torch.finfo(vector.dtype).tiny)
            vector = vector / scale
            norm = math.sqrt(squared_norms(vector.view(1, -1)))
        if 0 < norm < math.inf:
            self._vector.add_(vector, alpha=min(scale, self._bound / norm))
        return math.isfinite(norm)


def clip_rows(rows: Tensor, bound: float) -> ClippedSum:
    """The clipped sum of ``rows``, which holds one unit's term at each index of its first dimension."""
    return ClippedSum(bound, rows.shape[1:], rows).add_rows(rows)
