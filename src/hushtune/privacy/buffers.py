"""A model that writes to its buffers as it runs would carry private data past the mechanism."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hushtune.errors import ModelError


@contextmanager
def buffers_unchanged(modules: Mapping[str, nn.Module], device: torch.device) -> Iterator[None]:
    """Undo and refuse an update, which a preflight can't see if only real data sets it off.

    Every pass over real data belongs inside, even one that trains nothing. ``modules`` is ``named_modules()``.
    """
    before = _buffers(modules)
    copies = {place: buffer.clone() for place, buffer in before.items()}
    yield
    now = _buffers(modules)
    if list(now) == list(copies) and (not now or torch.equal(_bytes(now, device), _bytes(copies, device))):
        return  # One comparison, where a GPU would wait for each.
    changed = [place for place in copies | now if place not in copies or not same_values(now.get(place), copies[place])]
    for prefix, name in now.keys() - before.keys():
        modules[prefix]._buffers[name] = None
    for (prefix, name), buffer in before.items():
        buffer.data, modules[prefix]._buffers[name] = copies[prefix, name], buffer
    if changed:
        raise changed_state(".".join(changed[0]).lstrip("."))


def _buffers(modules: Mapping[str, nn.Module]) -> dict[tuple[str, str], Tensor]:
    return {
        (prefix, name): buffer
        for prefix, module in modules.items()
        for name, buffer in module._buffers.items()
        if buffer is not None
    }


def _bytes(buffers: Mapping[tuple[str, str], Tensor], device: torch.device) -> Tensor:
    return torch.cat([part.to_dense().contiguous().view(-1).view(torch.uint8).to(device) for part in buffers.values()])


def same_values(value: Tensor | None, before: Tensor) -> bool:
    if value is None:
        return False
    value, before = value.detach().to_dense(), before.to_dense().to(value.dtype)
    return value.shape == before.shape and (
        torch.equal(value, before) or bool(torch.isclose(value, before, 0, 0, equal_nan=True).all())
    )


def changed_state(name: str) -> ModelError:
    return ModelError(
        f"The forward pass changes {name}, so private data would enter the model without clipping or noise. "
        "Put that module in eval mode, or stop it from updating itself."
    )
