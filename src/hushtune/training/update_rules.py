"""How noisy gradients move weights. A rule sees no data, so it may run at a site or on a server."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hushtune.clipping.batches import split_like

State = dict[int, dict[str, Any]]  # What a rule remembers of each tensor, by its place. It starts empty.
_MOST_COASTING = 3.0
_BETAS, _NORMALISED_BETAS, _EPSILON = (0.8, 0.999), (0.6, 0.9), 1e-8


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
class Preconditioned(UpdateRule):
    """For a gradient with respect to weights that are counted in ``units``, which has a tensor for each of theirs."""

    rule: UpdateRule
    units: Callable[[Sequence[Tensor]], Sequence[Tensor]]

    def step(self, weights: Sequence[Tensor], gradient: Tensor, state: State) -> None:
        units = torch.cat([unit.flatten() for unit in self.units(weights)])
        self.rule.step(weights, gradient * units.to(gradient), state)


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


@dataclass(frozen=True)
class NormalisedAdam(UpdateRule):
    """Adam with one second moment for all coordinates of a tensor, which is how prompts are trained.

    A step has the norm ``length`` while gradients agree, and less when they don't. So it doesn't depend on the model
    or the clip norm, and a low-rank gradient gives a low-rank step.
    """

    length: float
    AT_REST: ClassVar[dict[str, Any]] = {"velocity": torch.zeros(()), "square": 0.0, "count": 0}

    def _move(self, place: int, tensor: Tensor, gradient: Tensor, memory: dict[str, Any]) -> None:
        (first, second), before = _NORMALISED_BETAS, self.AT_REST | memory
        memory["velocity"] = first * before["velocity"] + (1 - first) * gradient
        memory["square"] = second * before["square"] + (1 - second) * float(gradient.double().square().sum())
        memory["count"] = count = before["count"] + 1
        if (norm := math.sqrt(memory["square"] / (1 - second**count))) > 0:
            tensor.add_(memory["velocity"] * (-self.length / (1 - first**count) / norm))


def _running(memory: dict[str, Any], name: str, like: Tensor) -> Tensor:
    memory[name] = memory[name].to(like.device) if name in memory else torch.zeros_like(like)
    return memory[name]
