"""One parameter's gradient for each unit of a micro-batch, in whichever form is cheapest to measure and to sum."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from hushtune.privacy.sums import ROUNDING, squared_norms, underflow
from hushtune.support.products import add_product

# Storing one number of a formed gradient, and reading it twice, takes about as long as this many multiply-adds.
_COST_OF_STORING = 48


class Gradients(ABC):
    doubt: Tensor | None = None
    """After `squares`: how far rounding may have lowered each of them, where terms can cancel."""

    @abstractmethod
    def formed(self) -> Tensor:
        """The gradients themselves, one unit after another along dimension 0."""

    @abstractmethod
    def squares(self) -> Tensor:
        """Each unit's squared norm."""

    @abstractmethod
    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """Add the sum over units of factor times gradient."""

    @abstractmethod
    def drop(self, units: Tensor) -> None:
        """Zero the units of a mask, since a factor of zero doesn't remove a NaN."""

    def _squares_from_grams(self, left: Tensor, right: Tensor) -> Tensor:
        """‖Σₜ lₜrₜᵀ‖² = Σₛₜ (lₛ·lₜ)(rₛ·rₜ). Overwrites ``left``."""
        traces = sum(each.diagonal(dim1=-2, dim2=-1).flatten(1).sum(1) for each in (left, right))
        terms = left.mul_(right).flatten(1)
        squares = terms.sum(1)
        self.doubt = terms.abs_().sum(1).mul_(ROUNDING * torch.finfo(terms.dtype).eps)
        self.doubt += traces * (left.shape[-1] * underflow(terms.dtype))
        return squares


def without(units: Tensor, values: Tensor) -> Tensor:
    return values.masked_fill(units.view(-1, *[1] * (values.ndim - 1)), 0)


def gram(rows: Tensor) -> Tensor:
    return torch.bmm(rows, rows.mT)


def gram_is_cheaper(gram_cost: int, weights: int) -> bool:
    """Either way costs one product for the weight gradient. Beside it stand the Gram matrices, or the storing."""
    return gram_cost < _COST_OF_STORING * weights


class Formed(Gradients):
    """The gradients themselves. A convolution may return them with input channels last, and they stay that way."""

    def __init__(self, values: Tensor) -> None:
        self.channels_last = values.ndim > 3 and not values.is_contiguous()
        stored = values.movedim(2, -1) if self.channels_last else values
        self.shape, self.rows = stored.shape, stored.flatten(1) if stored.ndim > 1 else stored[:, None]

    def formed(self) -> Tensor:
        stored = self.rows.view(self.shape)
        return stored.movedim(-1, 2) if self.channels_last else stored

    def squares(self) -> Tensor:
        return squared_norms(self.rows)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        summed = factors @ self.rows
        if self.channels_last:
            summed = summed.view(self.shape[1:]).movedim(-1, 1).reshape(-1)
        total.view(-1).add_(summed)

    def drop(self, units: Tensor) -> None:
        self.rows = without(units, self.rows)


class Outer(Gradients):
    """A matrix's gradients as ``leftᵀ right``, both of shape (units, positions, features), never multiplied out."""

    def __init__(self, left: Tensor, right: Tensor, right_gram: Callable[[Tensor], Tensor] = gram) -> None:
        self.left, self.right, self.right_gram = left, right, right_gram

    def cheapest(self) -> Gradients:
        positions, rows, columns = *self.left.shape[1:], self.right.shape[2]
        if positions == 1 or gram_is_cheaper(positions**2 * (rows + columns), rows * columns):
            return self
        return Formed(self.formed())

    def formed(self) -> Tensor:
        return torch.bmm(self.left.mT, self.right)

    def squares(self) -> Tensor:
        if self.left.shape[1] == 1:
            slack = underflow(self.left.dtype)
            return squared_norms(self.left[:, 0]).add_(slack) * squared_norms(self.right[:, 0]).add_(slack)
        return self._squares_from_grams(gram(self.left), self.right_gram(self.right))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        left, right = self.left, self.right
        if left.shape[2] <= right.shape[2]:
            left = left * factors[:, None, None]
        else:
            right = right * factors[:, None, None]
        add_product(total.view(left.shape[2], -1), left.flatten(0, 1), right.flatten(0, 1))

    def drop(self, units: Tensor) -> None:
        self.left, self.right = without(units, self.left), without(units, self.right)


class Lookups(Gradients):
    """An embedding table's gradients, as the rows (units, positions, features) that go to ``ids``."""

    def __init__(self, ids: Tensor, rows: Tensor, table_rows: int) -> None:
        self.ids, self.rows, self.table_rows = ids, rows, table_rows

    def formed(self) -> Tensor:
        return self._gather(self.ids, self.table_rows)

    def squares(self) -> Tensor:
        # Renumbered within its unit, an id needs a table no longer than the unit.
        ids, order = self.ids.sort(dim=1)
        ranks = (ids.diff(dim=1, prepend=ids[:, :1]) != 0).cumsum(1)
        return squared_norms(self._gather(torch.empty_like(ranks).scatter_(1, order, ranks), ids.shape[1]).flatten(1))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.index_add_(0, self.ids.flatten(), (self.rows * factors[:, None, None]).flatten(0, 1))

    def drop(self, units: Tensor) -> None:
        self.rows = without(units, self.rows)

    def _gather(self, ids: Tensor, length: int) -> Tensor:
        table = self.rows.new_zeros(len(ids), length, self.rows.shape[2])
        return table.scatter_add_(1, ids[:, :, None].expand_as(self.rows), self.rows)
