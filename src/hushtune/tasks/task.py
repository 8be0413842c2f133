"""What every task provides. ``outputs`` are a model's raw outputs, with one row for each example."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hushtune.options.registry import TASKS, registered


@dataclass(frozen=True)
class Task(ABC):
    name: str
    classes: tuple[str, ...]  # The name of each output.
    problem_type: ClassVar[str]  # What transformers calls it.

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each example, which depends on that example alone."""

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The gradient of each example's loss with respect to its outputs."""
        return torch.func.grad(lambda rows: self.losses(rows, targets).sum())(outputs)

    @abstractmethod
    def probabilities(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def answers(self, probabilities: Tensor) -> list[Any]:
        """What ``predict`` says of each example."""

    @abstractmethod
    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """Plain JSON, with ``accuracy`` and ``loss``. On private images these figures are private."""

    def example_targets(self) -> Tensor:
        """Made-up targets for one example."""
        return torch.zeros(1, dtype=torch.int64)


def make_task(name: str, classes: Sequence[str]) -> Task:
    return registered(TASKS, name)(name, tuple(classes))
