"""Secret random numbers made on an accelerator: ChaCha20 (RFC 8439) in tensor operations.

torch's own generators aren't cryptographic, and no kept library runs a cipher on torch's devices. Each call takes
fresh keys from a cryptographic generator.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from randomgen import ChaCha
from torch import Tensor

from hushtune.support import console

_CONSTANT = b"expand 32-byte k"
_KEY_BYTES = 32
_BLOCKS_AT_ONCE = 1 << 20

Keys = Callable[[int], bytes]


def _mix_(total: Tensor, term: Tensor, turned: Tensor, bits: int) -> None:
    turned ^= total.add_(term)
    wrapped = (turned >> (32 - bits)).bitwise_and_((1 << bits) - 1)  # A signed shift drags the sign bit along.
    turned.bitwise_left_shift_(bits).bitwise_or_(wrapped)


def key_stream(key: bytes, blocks: int, device: torch.device) -> Tensor:
    """The first ``blocks`` blocks under a nonce of zero, as int32 of shape (16, blocks)."""
    start = torch.from_numpy(np.frombuffer(_CONSTANT + key + bytes(16), "<i4").astype(np.int32))
    start = start.to(device)[:, None].repeat(1, blocks)
    start[12] = torch.arange(blocks, dtype=torch.int32, device=device)
    a, b, c, d = start.clone().view(4, 4, blocks).unbind()
    for turn in (-1, 1) * 10:  # Turning the rows makes columns of the diagonals, and then undoes that.
        for first, second in ((16, 12), (8, 7)):
            _mix_(a, b, d, first)
            _mix_(c, d, b, second)
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)
    return start.add_(torch.cat([a, b, c, d]))


def _streams(keys: Keys, blocks: int, device: torch.device) -> Iterator[Tensor]:
    for done in range(0, blocks, _BLOCKS_AT_ONCE):
        yield key_stream(keys(_KEY_BYTES), min(_BLOCKS_AT_ONCE, blocks - done), device)


def _box_muller(words: Tensor) -> Tensor:
    """Two normals from four words. Three make the radius, so that the tails reach past 11 deviations."""
    high, middle, low, angle = (words.view(4, -1) & (2**31 - 1)).float().mul_(2.0**-31)
    radius = low.add_(2.0**-32).mul_(2.0**-31).add_(middle).mul_(2.0**-31).add_(high).log_().mul_(-2).sqrt_()
    angle *= 2 * math.pi
    return torch.cat([angle.cos().mul_(radius), angle.sin().mul_(radius)])


def normal(keys: Keys, size: int, device: torch.device) -> Tensor:
    return torch.cat([_box_muller(words) for words in _streams(keys, math.ceil(size / 8), device)])[:size]


def uniform(keys: Keys, size: int, device: torch.device) -> Tensor:
    """Multiples of 2⁻²⁴ from 0 to below 1."""
    words = torch.cat([words.flatten() for words in _streams(keys, math.ceil(size / 16), device)])
    return (words[:size] & (2**24 - 1)).float().mul_(2.0**-24)


@cache
def works_on(device: torch.device) -> bool:
    """Whether the device gives the words of randomgen's ChaCha20, and makes the CPU's normals of them."""
    key, blocks = bytes(range(_KEY_BYTES)), 4096
    reference = ChaCha(key=int.from_bytes(key, "little"), rounds=20).random_raw(8 * blocks)
    wanted = torch.from_numpy(reference.view(np.int32).reshape(blocks, 16).T.copy())
    words = wanted.clone().view(4, -1)
    words[0, :64], words[1, :32] = 0, 0  # The far tails, which chance would never visit.
    with suppress(RuntimeError):
        stream, normals = key_stream(key, blocks, device).cpu(), _box_muller(words.to(device)).cpu()
        if torch.equal(stream, wanted) and normals.allclose(_box_muller(words), atol=1e-4):
            return True
    console.warn(f"{device} failed a check of the secret generator, so the CPU draws the noise, which is slower.")
    return False
