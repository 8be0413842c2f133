"""The step that every prompt takes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.6, 0.9


class Descent:
    """Adam with one second moment for all coordinates.

    A step's length then doesn't depend on the model or the bound, and a low-rank gradient stays low-rank.
    """

    def __init__(self) -> None:
        self._velocity, self._square, self._count = torch.zeros(()), 0.0, 0

    def step(self, gradient: Tensor, length: float) -> Tensor:
        """What to add. It has the norm ``length`` while gradients agree, and less when they don't."""
        self._count += 1
        self._velocity = _MOMENTUM * self._velocity + (1 - _MOMENTUM) * gradient
        self._square = _MEMORY * self._square + (1 - _MEMORY) * float(gradient.double().square().sum())
        norm = math.sqrt(self._square / (1 - _MEMORY**self._count))
        return self._velocity * (-length / (1 - _MOMENTUM**self._count) / norm if norm > 0 else 0.0)

    def state(self) -> dict[str, Any]:
        return {"velocity": self._velocity, "square": self._square, "count": self._count}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._velocity, self._square, self._count = state["velocity"], state["square"], state["count"]
