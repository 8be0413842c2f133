"""The processes that share one party's work under torchrun."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hushtune.errors import HushtuneError, OptionError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Unit u belongs to rank u mod size, and to no other. The default is a process on its own."""

    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: torch.Tensor) -> None:
        self._exchange(tensor, dist.all_reduce)

    def copy_first_(self, tensor: torch.Tensor) -> None:
        self._exchange(tensor, lambda shared: dist.broadcast(shared, 0))

    def _exchange(self, tensor: torch.Tensor, operation: Callable[[torch.Tensor], Any]) -> None:
        if self.size == 1:
            return
        shared = tensor.detach().contiguous()
        if dist.get_backend() == "nccl":
            shared = shared.cuda()
        operation(shared)
        tensor.detach().copy_(shared)

    def largest(self, value: float) -> float:
        if self.size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)
        self._exchange(shared, lambda tensor: dist.all_reduce(tensor, dist.ReduceOp.MAX))
        return float(shared)

    def agree(self, value: object) -> bool:
        """Whether every rank passed an equal value."""
        return all(other == value for other in self._gather(value))

    def require_same(self, options: Mapping[str, object]) -> None:
        """Refuse on every rank if one was started with other ``options``."""
        everyone = self._gather(dict(options))
        if unlike := [name for name, value in options.items() if any(other[name] != value for other in everyone)]:
            raise OptionError(
                f"The ranks differ in {', '.join(unlike)}, so no one statement would cover them. "
                "Start every rank in the same way."
            )

    def _gather(self, value: object) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_one(self, work: Callable[[], T], rank: int = 0) -> T:
        """Do ``work`` on one rank alone, by default the first. Every rank gets its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == rank:
            try:
                outcome[0] = work()
            except HushtuneError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, rank)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


ALONE = Ranks()
