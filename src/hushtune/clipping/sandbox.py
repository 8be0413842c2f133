"""Conditions under which two ways of computing a gradient must agree to many digits, and which leave no trace."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushtune.clipping.batches import map_tensors
from hushtune.clipping.modes import OperationMode
from hushtune.clipping.objective import Objective

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
# Draws become a constant under which dropout and stochastic depth keep everything.
_FIXED_DRAWS = {
    "rand": 0.999,
    "uniform_": 0.999,
    "bernoulli": 1.0,
    "bernoulli_": 1.0,
    "randn": 0.5,
    "normal_": 0.5,
}


def widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype in _NARROW else tensor


class Exactly(OperationMode):
    """Runs every operation in float64, even where the model asks for less, and without dropout."""

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        args, kwargs = map_tensors(widen, (args, kwargs))
        args = [_wide_dtype(value) for value in args]
        kwargs = {key: _wide_dtype(value) for key, value in kwargs.items()}
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if "dropout" in name and args:
            return args[0]
        if name == "scaled_dot_product_attention":
            if len(args) > 4:
                args[4] = 0.0
            else:
                kwargs["dropout_p"] = 0.0
        result = func(*args, **kwargs)
        if (fixed := _FIXED_DRAWS.get(name.removesuffix("_like"))) is not None:
            result.detach().fill_(fixed)
        return widen(result) if isinstance(result, Tensor) else result


def _wide_dtype(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


def reseed(device: torch.device, seed: int = 0) -> None:
    """For use inside `sandbox`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def generators_used(device: torch.device) -> set[str]:
    """Which global generators have been drawn from since `reseed`."""

    def draw() -> dict[str, float]:
        from_torch = float(torch.rand(())) + float(torch.rand((), device=device))
        return {"random": random.random(), "numpy": np.random.random(), "torch": from_torch}

    now = draw()
    reseed(device)
    return {name for name, fresh in draw().items() if fresh != now[name]}


@contextmanager
def sandbox(objective: Objective, wide: bool = False, filled: bool = False) -> Iterator[None]:
    """Isolate the model, and put the global generators back afterwards.

    With ``wide`` its tensors are float64. With ``filled``, parameters that are all zero, as a new head or adapter is,
    get random values: they would hide whatever lies behind them.
    """
    device, seeds = objective.device, (random.getstate(), np.random.get_state())
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            objective.isolated(),
        ):
            for module in objective.modules.values():
                for value in (module._parameters | module._buffers | vars(module)).values():
                    if not isinstance(value, Tensor) or value.grad_fn is not None or not value.is_floating_point():
                        continue
                    if filled and isinstance(value, torch.nn.Parameter) and not value.any():
                        generator = torch.Generator().manual_seed(value.numel())
                        value.data = torch.randn(value.shape, generator=generator).to(value) / 20
                    if wide:  # Apple's GPUs have no float64.
                        value.data = value.data.to("cpu" if device.type == "mps" else device).double()
            yield
    finally:
        random.setstate(seeds[0])
        np.random.set_state(seeds[1])
