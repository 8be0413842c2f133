"""One private step of any torch model: sample, clip, noise, update."""

from collections.abc import Callable
from typing import Any

import torch

from hushtune.clipping import Clipper
from hushtune.privacy.mechanism import Curator
from hushtune.training.dropout import secret_draws
from hushtune.training.units import UnitIndex

Load = Callable[[torch.Tensor], tuple[Any, Any]]


class PrivateStep:
    """``load`` gives (inputs, targets) for the indices of examples, and is asked for a micro-batch at a time."""

    def __init__(self, clipper: Clipper, load: Load, units: UnitIndex, curator: Curator) -> None:
        if units.count != curator.plan.units:
            raise ValueError("the plan was made for another number of units")
        self.clipper, self.load, self.units, self.curator = clipper, load, units, curator
        clipper.preflight(*load(torch.zeros(1, dtype=torch.int64)))  # It looks at shapes only.

    def gradient(self, mechanism: str) -> torch.Tensor:
        """The noisy mean gradient, flat, in the order of the clipper's parameters."""
        sample = self.curator.sample(mechanism)
        examples, places = self.units.examples(sample.units)
        with secret_draws(self.curator.randomness):
            clipped = self.clipper.clipped_sum(
                lambda positions: self.load(examples[positions]),
                len(examples) if self.units.single else places,
            )
        return sample.release(clipped)

    def __call__(self, mechanism: str, optimizer: torch.optim.Optimizer) -> None:
        parameters = list(self.clipper.parameters.values())
        pieces = self.gradient(mechanism).split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))
        optimizer.step()
        for parameter in parameters:
            parameter.grad = None
