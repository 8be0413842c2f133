"""Which examples belong to which privacy unit."""

from collections.abc import Hashable, Iterable

import torch
from numpy.typing import ArrayLike


class UnitIndex:
    """``numbers`` gives each example's unit, from 0 to ``count`` - 1 with none left out."""

    def __init__(self, numbers: ArrayLike | torch.Tensor) -> None:
        self.numbers = torch.as_tensor(numbers, dtype=torch.int64)
        self.sizes = torch.bincount(self.numbers)
        self.count = len(self.sizes)
        self.single = self.count == len(self.numbers)
        self.in_order = self.single and torch.equal(self.numbers, torch.arange(self.count))
        self._order = self.numbers.argsort(stable=True)
        self._starts = self.sizes.cumsum(0) - self.sizes

    @classmethod
    def from_ids(cls, ids: Iterable[Hashable]) -> "UnitIndex":
        seen: dict[Hashable, int] = {}
        plain = (unit.item() if hasattr(unit, "item") else unit for unit in ids)  # Tensors hash by identity.
        return cls([seen.setdefault(unit, len(seen)) for unit in plain])

    def examples(self, units: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The examples of ``units``, unit by unit, and for each the place of its unit in ``units``."""
        if self.single:
            return self._order[units], torch.arange(len(units))
        sizes = self.sizes[units]
        places = torch.repeat_interleave(sizes)
        within = torch.arange(len(places)) - (sizes.cumsum(0) - sizes)[places]
        return self._order[self._starts[units][places] + within], places

    def means(self, values: torch.Tensor) -> torch.Tensor:
        """Each unit's mean of ``values``, which has a row an example."""
        totals = values.new_zeros((self.count, *values.shape[1:])).index_add_(0, self.numbers.to(values.device), values)
        return totals.div_(self.sizes.to(values).reshape(-1, *[1] * (values.dim() - 1)))
