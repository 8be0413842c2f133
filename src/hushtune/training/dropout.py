"""Keep every seed away from the dropout and augmentation of a user's model and data set."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hushtune.clipping.modes import OperationMode, inside_modes
from hushtune.privacy.randomness import Randomness

_TWISTER_WORDS = 624
_TWISTER_OFFSET = 24  # In torch's saved state, the words follow the seed and three counters.
_SPACE_DIMENSIONS = {functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
_grad_inside_modes = inside_modes(torch.autograd.grad)
_UNIFORM = (torch.rand, torch.rand_like)
_NORMAL = (torch.randn, torch.randn_like)
_BERNOULLI = (torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_)


class SecretDraws(OperationMode):
    """Inside, dropout masks and uniform, normal and Bernoulli tensors come from ``randomness``.

    Activation checkpointing repeats a part of the forward pass during the backward pass, and rewinds torch's generator
    to get the same masks. So with ``repeatable``, a draw has a stream of its own, whose key is derived from a secret
    of this pass and a number from torch's generator.
    """

    def __init__(self, randomness: Randomness, repeatable: bool = False) -> None:
        super().__init__()
        self._source, self._secret = randomness, randomness.generator.bytes(32) if repeatable else None

    @property
    def _randomness(self) -> Randomness:
        if self._secret is None:
            return self._source
        nonce = torch.randint(2**62, (2,), device="cpu").tolist()
        return Randomness(int.from_bytes(self._secret), str(nonce))  # A seed is insecure only if someone knows it.

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad:
            with self:
                return _grad_inside_modes(*args, **kwargs)
        if func in _SPACE_DIMENSIONS:
            return self._dropout(func, *args, **kwargs)
        if func in _BERNOULLI and args:
            like = args[0]
            chance = args[1] if len(args) > 1 else kwargs.get("p", 0.5 if func is Tensor.bernoulli_ else like)
            drawn = (self._randomness.uniform(like.shape, like.device) < chance).to(like.dtype)
            return like.copy_(drawn) if func is Tensor.bernoulli_ else drawn
        result = func(*args, **kwargs)
        if func in _NORMAL and result.is_floating_point():
            result.detach().copy_(self._randomness.normal_like(result))
        elif func in _UNIFORM and result.is_floating_point():
            below_one = 1 - torch.finfo(result.dtype).eps / 2
            result.detach().copy_(self._randomness.uniform(result.shape, result.device)).clamp_(max=below_one)
        return result

    def _dropout(
        self, func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p < 1:
            return func(input, p, training, inplace)
        space = _SPACE_DIMENSIONS[func]
        shape = (*input.shape[: input.ndim - space], *[1] * space)
        if func is functional.dropout2d:  # Alone among them, it always takes dimension 0 for the batch.
            shape = (*input.shape[:2], *[1] * (input.ndim - 2))
        mask = (self._randomness.uniform(shape, input.device) >= p).to(input.dtype).div_(1 - p)
        return input.mul_(mask) if inplace else input * mask


@contextmanager
def secret_draws(randomness: Randomness, repeatable: bool = False) -> Iterator[None]:
    with rekeyed_generators(randomness), SecretDraws(randomness, repeatable):
        yield


@contextmanager
def rekeyed_generators(randomness: Randomness) -> Iterator[None]:
    """For all other draws: inside, the global generators are keyed from ``randomness``. Then they are put back."""
    words = randomness.generator.integers(2**32, size=(3, _TWISTER_WORDS), dtype=np.uint64)
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    torch_states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(words[0, :8].tobytes())
        np.random.seed(words[1, :8].astype(np.uint32))
        for generator in generators:
            generator.manual_seed(int(randomness.generator.integers(2**63)))
        # On the CPU only 32 bits of a seed count, and they could all be tried.
        state = torch.default_generator.get_state()
        state.numpy()[_TWISTER_OFFSET : _TWISTER_OFFSET + words[2].nbytes] = words[2].view(np.uint8)
        torch.default_generator.set_state(state)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
