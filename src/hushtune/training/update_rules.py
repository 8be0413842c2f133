"""How noisy gradients move weights. A rule sees no data, so it may run at a site or on a server."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

State = dict[int, dict[str, Any]]  # What a rule remembers of each tensor, by its place. It starts empty.
_MOST_COASTING = 3.0
_BETAS, _EPSILON = (0.8, 0.999), 1e-8


class UpdateRule:
    """Both methods change ``weights`` in place. ``gradient`` is flat, in the order of ``weights``."""

    def step(self, weights: Sequence[Tensor], gradient: Tensor, state: State) -> None:
        for place, (tensor, part) in enumerate(zip(weights, split_like(gradient, weights), strict=True)):
            self._move(place, tensor.detach(), part.to(tensor.device), state.setdefault(place, {}))

    def finish(self, weights: Sequence[Tensor], state: State) -> None:
        """Follows the last step."""

    def _move(self, place: int, tensor: Tensor, gradient: Tensor, memory: dict[str, Any]) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Momentum(UpdateRule):
    step_size: float
    momentum: float

    def _move(self, place: int, tensor: Tensor, gradient: Tensor, memory: dict[str, Any]) -> None:
        velocity = _running(memory, "velocity", tensor).mul_(self.momentum).add_(gradient)
        tensor.sub_(velocity, alpha=self.step_size)

    def finish(self, weights: Sequence[Tensor], state: State) -> None:
        """The last gradients were paid for in full but have hardly acted yet, so let the velocity run out."""
        coasting = self.step_size * min(self.momentum / (1 - self.momentum), _MOST_COASTING)
        for place, memory in state.items():
            weights[place].sub_(_running(memory, "velocity", weights[place]), alpha=coasting)


@dataclass(frozen=True)
class Adam(UpdateRule):
    """With a step size for each tensor. ``row_shares``, where a tensor has them, shorten the steps of its rows."""

    step_sizes: Sequence[float]
    row_shares: Sequence[Tensor | None]

    def _move(self, place: int, tensor: Tensor, gradient: Tensor, memory: dict[str, Any]) -> None:
        (first, second), count = _BETAS, int(memory.get("step", 0)) + 1
        memory["step"] = count
        mean = _running(memory, "exp_avg", tensor).lerp_(gradient, 1 - first)
        square = _running(memory, "exp_avg_sq", tensor).mul_(second).addcmul_(gradient, gradient, value=1 - second)
        divisor = square.sqrt().div_(math.sqrt(1 - second**count)).add_(_EPSILON)
        if (shares := self.row_shares[place]) is not None:
            divisor.div_(shares.to(divisor))
        tensor.addcdiv_(mean, divisor, value=-self.step_sizes[place] / (1 - first**count))


def _running(memory: dict[str, Any], name: str, like: Tensor) -> Tensor:
    memory[name] = memory[name].to(like.device) if name in memory else torch.zeros_like(like)
    return memory[name]


def split_like(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of a flat vector, shaped as ``tensors``."""
    parts = vector.view(-1).split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
