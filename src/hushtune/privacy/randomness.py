"""Secret randomness: AES in counter mode, keyed from the operating system. The key is never stored."""

import hashlib
import math
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import numpy as np
import torch
from randomgen import AESCounter

from hushtune.privacy import device_noise

_BLOCK = 1 << 20
_CACHED = 1 << 17
_FAR_OUT = 1 << 16
_DRAW_THEIR_OWN = ("cuda",)


def _keyed(key: int) -> np.random.Generator:
    return np.random.Generator(AESCounter(key=key))


def _normal(size: int, generator: np.random.Generator) -> np.ndarray:
    """Box–Muller, which vectorises: for uniform u and θ, √(-2 ln u)·(cos θ, sin θ) are two independent normals."""
    first, second = noise = np.empty((2, (size + 1) // 2), np.float32)
    words, turns = generator.bit_generator.random_raw(len(first)).view(np.uint32).reshape(2, -1)
    radius = words.astype(np.float32)
    # 32 bits would end the tails at 6.7 deviations. Small u get 53 more, which reach past 10.
    far = np.flatnonzero(words < _FAR_OUT)
    radius[far] = words[far] + (1 - generator.random(len(far)))
    radius *= 2.0**-32
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle = turns.view(np.int32).astype(np.float32)
    angle *= np.pi * 2.0**-31
    np.multiply(np.cos(angle, out=first), radius, out=first)
    np.multiply(np.sin(angle, out=second), radius, out=second)
    return noise.reshape(-1)[:size]


def made_on(device: torch.device, size: int) -> bool:
    """The cipher takes some 700 kernel launches whatever the size, so small draws are copied from the CPU."""
    return device.type in _DRAW_THEIR_OWN and size > _BLOCK and device_noise.works_on(device)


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
        self._generator = _keyed(key)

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
        """Independent standard normal numbers, in float32 unless ``vector`` is float64."""
        if vector.dtype != torch.float64 and made_on(vector.device, vector.numel()):
            return device_noise.normal(self.generator.bytes, vector.numel(), vector.device).view(vector.shape)
        noise = np.empty(vector.numel(), np.float64 if vector.dtype == torch.float64 else np.float32)
        self.mix_normal(noise, np.copyto)
        return torch.from_numpy(noise).view(vector.shape).to(vector.device)

    def mix_normal(self, values: np.ndarray, mix: Callable[[np.ndarray, np.ndarray], object]) -> None:
        """Call ``mix(part, standard normal numbers)`` on parts of ``values`` that fit the processor's cache."""

        def work(block: np.ndarray, generator: np.random.Generator) -> None:
            for part in (block[start : start + _CACHED] for start in range(0, len(block), _CACHED)):
                wide = part.dtype == np.float64
                mix(part, generator.standard_normal(len(part)) if wide else _normal(len(part), generator))

        if len(values) <= _BLOCK:
            return work(values, self.generator)
        # Each block has a key of its own, so the number of threads changes nothing.
        blocks = np.split(values, range(_BLOCK, len(values), _BLOCK))
        generators = [_keyed(int.from_bytes(self.generator.bytes(16))) for _ in blocks]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(work, blocks, generators))

    def uniform(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        """Independent float32 numbers from 0 to below 1."""
        if made_on(device, math.prod(shape)):
            return device_noise.uniform(self.generator.bytes, math.prod(shape), device).view(shape)
        return torch.from_numpy(self.generator.random(tuple(shape), np.float32)).to(device)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Secret randomness can't be copied or pickled: a copy would repeat the noise.")
