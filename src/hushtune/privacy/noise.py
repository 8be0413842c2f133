"""Gaussian noise whose low-order bits tell nothing."""

import math

import numpy as np
import torch

from hushtune.errors import BudgetError
from hushtune.privacy.randomness import Randomness, made_on

STEPS_PER_DEVIATION = 1024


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

    def add_and_round(part: np.ndarray, noise: np.ndarray) -> None:
        steps = np.multiply(part, 1 / step, dtype=np.float64)
        steps += np.multiply(noise, STEPS_PER_DEVIATION, out=noise)
        np.multiply(np.rint(steps, out=steps), step * scale, out=part)
        part += 0.0  # The sign of a zero would tell from which side it was rounded.

    if made_on(flat.device, len(flat)):  # The same arithmetic, without a trip to the CPU.
        for part, noise in zip(flat.split(1 << 22), randomness.normal_like(flat).split(1 << 22), strict=True):
            steps = part.double().mul_(1 / step).add_(noise, alpha=STEPS_PER_DEVIATION)
            part.copy_(steps.round_().mul_(step * scale)).add_(0.0)
    else:
        randomness.mix_normal((on_cpu := flat.cpu()).numpy(), add_and_round)
        flat.copy_(on_cpu)
