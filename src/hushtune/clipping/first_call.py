"""Lets a model make, on made-up input, what it makes once from chance or its weights and then relies on.

Whatever a pass over real data stores in the model is discarded, so a fixed random projection, or a copy of the
starting weights, would otherwise be made anew for each pass.
"""

import torch
from torch import Tensor

from hushtune.clipping.batches import Batch, synthetic
from hushtune.clipping.objective import Objective
from hushtune.clipping.sandbox import reseed, sandbox
from hushtune.support import console


def set_up(objective: Objective, like: Batch, integers: range) -> bool:
    """Call the model once if that fixes something that no example has a say in. Returns whether it was called."""

    def call(count: int) -> Tensor:
        return objective.losses(synthetic(like, count, integers, seed=count))

    def after_a_call(count: int = 2, seed: int = 0, shift: float = 0.0, graph: bool = True) -> Tensor:
        """The losses and gradient norms of a second call, which is always the same."""
        with sandbox(objective, filled=True):
            weights = [(value, value.data) for value in objective.parameters.values()]
            reseed(objective.device, seed)
            for value, data in weights:
                value.data = data + shift * torch.rand_like(data)
            with torch.set_grad_enabled(graph):
                call(count)
            for value, data in weights:
                value.data = data
            reseed(objective.device, 2)
            losses = call(4)
            gradients = objective.gradients(losses, torch.ones(4))
            return torch.tensor(losses.tolist() + [float(gradient.norm()) for gradient in gradients.values()])

    usual = after_a_call()
    if _same(after_a_call(seed=1, shift=0.1), usual):
        return False
    # A kept tensor that the gradient has to flow through would be stale, so it is better made anew.
    if not _same(after_a_call(count=3), usual) or not _same(after_a_call(graph=False), usual):
        if not _same(after_a_call(seed=1), usual):
            console.warn(
                "The model keeps a random draw from one call to the next, but will draw it anew for each pass. "
                "If it is meant to be fixed, draw it when the model is built."
            )
        return False
    with torch.no_grad():
        call(2)
    objective.list_modules()
    return True


def _same(found: Tensor, wanted: Tensor) -> bool:
    """Up to the rounding in which two backward passes may differ."""
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-7, equal_nan=True)
