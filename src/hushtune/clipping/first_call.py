"""Lets a model make, on made-up input, what it makes once from chance or its weights and then relies on.

Whatever a pass over real data assigns is undone, so a fixed random projection, or a copy of the starting weights,
would otherwise be made anew for each pass.
"""

import torch
from torch import Tensor

from hushtune.clipping.batches import Batch, synthetic
from hushtune.clipping.objective import Objective
from hushtune.clipping.sandbox import reseed, restored


def set_up(objective: Objective, like: Batch, largest_integer: int) -> bool:
    """Call the model once if that fixes something that no example has a say in. Returns whether it was called."""
    first, other, later = (synthetic(like, count, largest_integer, seed) for seed, count in enumerate((2, 3, 2)))

    def losses_after(batch: Batch, seed: int = 0, shift: float = 0.0) -> Tensor:
        with restored(objective):
            weights = [(value, value.data) for value in objective.parameters.values()]
            reseed(objective.device, seed)
            for value, data in weights:
                value.data = data + shift * torch.rand_like(data)
            objective.losses(batch)
            for value, data in weights:
                value.data = data
            reseed(objective.device, 2)
            return objective.losses(later).detach()

    usual = losses_after(first)
    if _same(losses_after(first, seed=1, shift=0.1), usual) or not _same(losses_after(other), usual):
        return False
    objective.losses(first)
    return True


def _same(found: Tensor, wanted: Tensor) -> bool:
    return torch.allclose(found, wanted, rtol=1e-6, atol=0, equal_nan=True)
