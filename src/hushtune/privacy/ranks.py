"""The processes that share one party's work under torchrun."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hushtune.errors import HushtuneError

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

    def agree(self, value: object) -> bool:
        """Whether every rank passed an equal value."""
        if self.size == 1:
            return True
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return all(other == value for other in values)

    def on_first(self, work: Callable[[], T]) -> T:
        """Do ``work`` on the first rank alone. Every rank gets its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.first:
            try:
                outcome[0] = work()
            except HushtuneError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


ALONE = Ranks()
