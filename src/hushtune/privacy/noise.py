"""Gaussian noise whose low-order bits tell nothing."""

import math

import torch

from hushtune.errors import BudgetError
from hushtune.privacy.randomness import Randomness

STEPS_PER_DEVIATION = 1024
_CACHED = 1 << 17


def add_noise_(vector: torch.Tensor, deviation: float, randomness: Randomness, scale: float = 1.0) -> None:
    """Overwrite ``vector`` with ``scale`` × (vector + noise), where the sum is rounded to a public grid.

    A computer's normal numbers take only certain values, so the exact bits of vector + noise can show which vector
    it was. Here the two are added in float64, and the sum is rounded to a whole number of steps of deviation / 1024.
    A step spans hundreds of the noise's values at least, so any vector can give any result, with the chance that
    true Gaussian noise would give it. What is stored depends on that whole number alone.
    """
    if vector.dtype not in (torch.float32, torch.float64) or not 0 < deviation < math.inf:
        raise BudgetError("Only a sum with a finite bound, in float32 or better, can be released privately.")
    flat, step = vector.view(-1), deviation / STEPS_PER_DEVIATION
    device = "cpu" if vector.is_mps else vector.device  # Apple's GPUs have no float64.
    size = _CACHED if vector.is_cpu else 32 * _CACHED
    for part, noise in zip(flat.split(size), randomness.normal_like(flat).split(size), strict=True):
        steps = part.to(device).double().mul_(1 / step).add_(noise.to(device).double(), alpha=STEPS_PER_DEVIATION)
        part.copy_(steps.round_().mul_(step * scale))
        part.add_(0.0)  # The sign of a zero would tell from which side it was rounded.
