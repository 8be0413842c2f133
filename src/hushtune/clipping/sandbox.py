"""Conditions under which two ways of computing a gradient must agree to many digits, and which leave no trace."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushtune.clipping.batches import map_tensors
from hushtune.clipping.objective import Objective
from hushtune.clipping.survey import OperationMode
from hushtune.privacy.model_attributes import Attributes
from hushtune.privacy.model_state import changed_state, same_values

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
    """For use inside `restored`."""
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


def _state(objective: Objective) -> dict[str, Tensor]:
    """Parameters, buffers, and tensors that modules keep as plain attributes."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in objective.modules.items()
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(value, Tensor) and value.grad_fn is None
    }


def _registered(objective: Objective) -> dict[str, Tensor]:
    return dict([*objective.model.named_buffers(), *objective.model.named_parameters()])


@contextmanager
def restored(objective: Objective, wide: bool = False, filled: bool = False) -> Iterator[Attributes]:
    """Let the model run on copies of its tensors, and refuse it if it changes them.

    With ``wide`` the copies are float64. With ``filled``, parameters that are all zero, as a new head or adapter is,
    get random values: they would hide whatever lies behind them.
    """
    state, device = _state(objective), objective.device
    originals = {id(value): (value, value.data) for value in state.values()}
    attributes = Attributes(objective.modules.values())
    tables: list[dict[str, Any]] = [
        table for module in objective.modules.values() for table in (module._buffers, module._parameters)
    ]
    contents = [dict(table) for table in tables]
    seeds = random.getstate(), np.random.get_state()

    def stand_in(value: Tensor, data: Tensor) -> Tensor:
        if not data.is_floating_point():
            return data
        if filled and isinstance(value, torch.nn.Parameter) and not data.any():
            data = torch.randn(data.shape, generator=torch.Generator().manual_seed(data.numel())).to(data) / 20
        if not wide:
            return data
        return data.to("cpu" if device.type == "mps" else device)  # Apple's GPUs have no float64.

    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            for value, data in originals.values():
                copy = stand_in(value, data)
                value.data = copy.to(torch.float64 if wide and copy.is_floating_point() else copy.dtype, copy=True)
            registered = _registered(objective)
            yield attributes
            now = _registered(objective)
            for name, value in (state | now).items():
                before = registered.get(name) if name in now else value
                if before is None or not same_values(value, stand_in(*originals[id(before)])):
                    raise changed_state(name)
    finally:
        for value, data in originals.values():
            value.data = data
        attributes.reset()
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        random.setstate(seeds[0])
        np.random.set_state(seeds[1])
