"""A model that writes to itself as it runs would carry private data past the mechanism."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from hashlib import sha256

import torch
from torch import Tensor, nn

from hushtune.errors import ModelError
from hushtune.privacy.model_attributes import Attributes

Modules = Mapping[str, nn.Module]  # As from named_modules().
Place = tuple[str, str]  # The names of a module and of its tensor.
Buffers = dict[Place, Tensor]


class SpoiledModel(ModelError):
    """A parameter holds private data, and its earlier value is gone."""


@contextmanager
def state_unchanged(modules: Modules, device: torch.device, parameters: bool = True) -> Iterator[Callable[[], None]]:
    """Guard against updates that only real data sets off, which a preflight can't see.

    Every pass over real data belongs inside, even one that trains nothing. Call what this yields before each pass,
    if there are several. Parameters are compared only at the end.
    """
    attributes, buffers, used = Attributes(modules.values()), _Buffers(modules, device), False

    def start_afresh() -> None:
        nonlocal used
        if used:
            attributes.reset()
            buffers.check()
        used = True

    with parameters_unchanged(modules, _checksums) if parameters else nullcontext():
        try:
            yield start_afresh
        except BaseException:  # A caller may go on, and the update would become the next pass's start.
            attributes.reset()
            buffers.undo()
            raise
        attributes.reset()
        buffers.check()


def _hashes(tensors: Sequence[Tensor]) -> list[bytes]:
    return [sha256(_bytes(tensor).cpu().numpy().data).digest() for tensor in tensors]


def _checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Sums of the bits: exact, and quick enough for every pass. They miss changes that cancel, such as a swap."""
    sums = []
    for tensor in tensors:
        words = _bytes(tensor)
        words = words.clone() if words.storage_offset() % 8 else words  # The sum mustn't depend on where they lie.
        # Words wider than the numbers, or the sum would wrap, and miss that 512 floats had all been halved.
        if tensor.element_size() < 8 and len(words) % 8 == 0:
            words = words.view(torch.int64)
        elif tensor.element_size() >= 4:
            words = words.view(torch.int32)
        sums.append(words.sum(dtype=torch.int64))
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


@contextmanager
def parameters_unchanged(
    modules: Modules, digest: Callable[[Sequence[Tensor]], Sequence[Hashable]] = _hashes
) -> Iterator[None]:
    """Refuse an update: undoing it would take a second copy of the model. Hashing is slow, so guard many passes."""

    def digests() -> dict[str, Hashable]:
        named = {
            f"{prefix}.{name}".lstrip("."): value.detach()
            for prefix, module in modules.items()
            for name, value in module._parameters.items()
            if value is not None and not nn.parameter.is_lazy(value)
        }
        return dict(zip(named, digest(list(named.values())), strict=True))

    before = digests()
    try:
        yield
    finally:  # This outranks any other error, after which a caller might go on.
        if changed := before.items() ^ digests().items():
            raise SpoiledModel(
                f"The forward pass changes {min(name for name, _ in changed)}, which may now hold private data without "
                "clipping or noise. Discard these weights, and stop that module from updating itself."
            )


class _Buffers:
    """Copies of the buffers, and of the tensors that are plain attributes."""

    def __init__(self, modules: Modules, device: torch.device) -> None:
        self._modules, self._device = modules, device
        self._plain = {
            (prefix, name): value
            for prefix, module in modules.items()
            for name, value in vars(module).items()
            if type(value) is Tensor and value.grad_fn is None
        }
        self._before = _buffers(modules) | self._plain
        self._copies = {place: buffer.detach().clone() for place, buffer in self._before.items()}

    def check(self) -> None:
        if changed := self.undo():
            raise changed_state(".".join(changed[0]).lstrip("."))

    def undo(self) -> list[Place]:
        """Returns the places that had changed."""
        now = _buffers(self._modules) | self._plain
        if changed := _changed(now, self._copies, self._device):
            for prefix, name in now.keys() - self._before.keys():
                self._modules[prefix]._buffers[name] = None
            for (prefix, name), buffer in self._before.items():
                buffer.data = self._copies[prefix, name]
                if (prefix, name) not in self._plain:
                    self._modules[prefix]._buffers[name] = buffer
        return changed


def _changed(now: Buffers, copies: Buffers, device: torch.device) -> list[Place]:
    if list(now) == list(copies) and (not now or torch.equal(_joined(now, device), _joined(copies, device))):
        return []  # One comparison, where a GPU would wait for each.
    return [place for place in copies | now if place not in copies or not same_values(now.get(place), copies[place])]


def _buffers(modules: Modules) -> Buffers:
    return {
        (prefix, name): buffer
        for prefix, module in modules.items()
        for name, buffer in module._buffers.items()
        if buffer is not None
    }


def _joined(buffers: Buffers, device: torch.device) -> Tensor:
    return torch.cat([_bytes(buffer).to(device) for buffer in buffers.values()])


def _bytes(tensor: Tensor) -> Tensor:
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = tensor.contiguous().view(-1)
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
