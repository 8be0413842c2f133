"""Keep every seed away from the dropout and augmentation of a user's model and data set."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from hushtune.privacy.randomness import Randomness


@contextmanager
def secret_draws(randomness: Randomness) -> Iterator[None]:
    """Inside, the global generators are keyed from ``randomness``. Afterwards they are as they were."""
    keys = randomness.generator.integers(2**32, size=9).tolist()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        random.seed(repr(keys[:4]))
        np.random.seed(keys[4:8])
        torch.default_generator.manual_seed(keys[8])
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
