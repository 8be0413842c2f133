"""Secret randomness: AES in counter mode, keyed from the operating system. The key is never stored."""

import hashlib
import os
import secrets
from typing import NoReturn

import numpy as np
import torch
from randomgen import AESCounter


class Randomness:
    """The source of every sample and all noise. No global seed reaches it.

    ``insecure_seed`` makes it repeatable, and voids the guarantee; ``stream`` then tells parties apart.
    """

    def __init__(self, insecure_seed: int | None = None, stream: str = "") -> None:
        self._seed, self._stream = insecure_seed, stream
        self._rekey("")

    @property
    def secret(self) -> bool:
        return self._seed is None

    def _rekey(self, label: str) -> None:
        if self.secret:
            key = secrets.randbits(128)
        else:
            key = int.from_bytes(hashlib.sha256(repr((self._seed, self._stream, label)).encode()).digest()[:16])
        self._process = os.getpid()
        self._generator = np.random.Generator(AESCounter(key=key))

    def begin(self, label: str) -> None:
        """Tie seeded draws to ``label``, so that a resumed run repeats an unbroken one. Secret ones go on."""
        if not self.secret:
            self._rekey(label)

    @property
    def generator(self) -> np.random.Generator:
        if self.secret and self._process != os.getpid():
            self._rekey("")  # A forked child would otherwise repeat its parent's noise.
        return self._generator

    def poisson_sample(self, population: int, rate: float) -> torch.Tensor:
        """Sorted indices, each included independently with probability ``rate``.

        A binomial size and then a uniform subset of that size is the same distribution, and costs time in
        proportion to the sample.
        """
        if rate >= 1:
            return torch.arange(population)
        size = self.generator.binomial(population, rate)
        return torch.from_numpy(np.sort(self.generator.choice(population, size, replace=False, shuffle=False)))

    def normal_like(self, vector: torch.Tensor) -> torch.Tensor:
        kind = np.float64 if vector.dtype == torch.float64 else np.float32
        return torch.from_numpy(self.generator.standard_normal(tuple(vector.shape), dtype=kind)).to(vector.device)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Secret randomness can't be copied or pickled: a copy would repeat the noise.")
