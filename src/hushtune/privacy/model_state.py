"""Refuse a model that updates itself as it runs. Isolation discards such updates, so it would not train as meant."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hushtune.errors import ModelError
from hushtune.privacy.isolation import isolated


def _registered(model: nn.Module) -> dict[str, Tensor]:
    tensors = dict([*model.named_buffers(), *model.named_parameters()])
    return {name: value for name, value in tensors.items() if not nn.parameter.is_lazy(value)}


def same_values(value: Tensor | None, before: Tensor | None) -> bool:
    if value is None or before is None or value.shape != before.shape:
        return False
    value, before = value.detach().to_dense(), before.to_dense().to(value.device, value.dtype)
    return torch.equal(value, before) or bool(torch.isclose(value, before, 0, 0, equal_nan=True).all())


@contextmanager
def listing_changes(model: nn.Module) -> Iterator[list[str]]:
    """Isolate ``model``. Afterwards the list holds the names of the buffers and parameters that changed inside."""
    before, changed = {name: value.data for name, value in _registered(model).items()}, list[str]()
    with isolated(model):
        yield changed
        changed += [name for name, value in _registered(model).items() if not same_values(value, before.get(name))]


@contextmanager
def refusing_changes(model: nn.Module) -> Iterator[None]:
    """For passes over made-up input."""
    with listing_changes(model) as changed:
        yield
    if changed:
        raise ModelError(
            f"The forward pass changes {changed[0]}, which private data may not do without clipping and noise. "
            "Put that module in eval mode, or stop it from updating itself."
        )
