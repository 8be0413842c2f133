"""A model that writes to itself as it runs would carry private data past the mechanism."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256

import torch
from torch import Tensor, nn

from hushtune.errors import ModelError

Place = tuple[str, str]  # The names of a module and of its buffer.
Buffers = dict[Place, Tensor]
Digest = Callable[[Sequence[Tensor]], Sequence[Hashable]]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def buffers_unchanged(modules: Mapping[str, nn.Module], device: torch.device) -> Iterator[None]:
    """Undo and refuse an update, which a preflight can't see if only real data sets it off.

    Every pass over real data belongs inside, even one that trains nothing. ``modules`` is ``named_modules()``.
    """
    before = _buffers(modules)
    copies = {place: buffer.clone() for place, buffer in before.items()}
    try:
        yield
    finally:  # After an error too: a caller may go on, and the update would become the next pass's start.
        changed = _undo(modules, before, copies, device)
    if changed:
        raise changed_state(".".join(changed[0]).lstrip("."))


@contextmanager
def parameters_unchanged(modules: Mapping[str, nn.Module], digest: Digest | None = None) -> Iterator[None]:
    """Refuse an update. Undoing it would take a second copy of the model.

    The default digest is slow, so put many passes inside, or use ``checksums``.
    """

    def digests() -> dict[str, Hashable]:
        named = {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, module in modules.items()
            for name, value in module._parameters.items()
            if value is not None and not nn.parameter.is_lazy(value) and not value.is_meta
        }
        return dict(zip(named, (digest or _hashes)(list(named.values())), strict=True))

    before = digests()
    yield
    if changed := before.items() ^ digests().items():
        raise ModelError(
            f"The forward pass changes {min(name for name, _ in changed)}, which now holds private data without "
            "clipping or noise. Discard these weights, and stop that module from updating itself."
        )


def _hashes(tensors: Sequence[Tensor]) -> list[bytes]:
    return [sha256(_bytes(tensor).cpu().numpy().data).digest() for tensor in tensors]


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Sums of the bits: exact, and quick enough for every step. They miss changes that cancel, such as a swap."""
    sums = []
    for tensor in tensors:
        words = tensor.detach().to_dense()
        words = torch.view_as_real(words) if words.is_complex() else words
        sums.append(words.view(_WORDS[words.itemsize]).sum(dtype=_WORDS[max(4, words.itemsize)]))
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _undo(modules: Mapping[str, nn.Module], before: Buffers, copies: Buffers, device: torch.device) -> list[Place]:
    """Returns the places of the buffers that had changed."""
    now = _buffers(modules)
    if list(now) == list(copies) and (not now or torch.equal(_joined(now, device), _joined(copies, device))):
        return []  # One comparison, where a GPU would wait for each.
    changed = [place for place in copies | now if place not in copies or not same_values(now.get(place), copies[place])]
    for prefix, name in now.keys() - before.keys():
        modules[prefix]._buffers[name] = None
    for (prefix, name), buffer in before.items():
        buffer.data, modules[prefix]._buffers[name] = copies[prefix, name], buffer
    return changed


def _buffers(modules: Mapping[str, nn.Module]) -> Buffers:
    return {
        (prefix, name): buffer
        for prefix, module in modules.items()
        for name, buffer in module._buffers.items()
        if buffer is not None
    }


def _joined(buffers: Buffers, device: torch.device) -> Tensor:
    return torch.cat([_bytes(buffer).to(device) for buffer in buffers.values()])


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().contiguous().view(-1)
    # A tensor of under two numbers counts as contiguous at any stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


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
