"""Run a frozen encoder over images once, and remember the result."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from hushtune.errors import ModelError
from hushtune.models.backbone import Backbone
from hushtune.models.cache import FeatureCache
from hushtune.models.devices import use_bfloat16
from hushtune.models.preprocess import Preprocess, stack_pictures
from hushtune.models.scratch import scratch
from hushtune.privacy.isolation import one_at_a_time
from hushtune.privacy.model_state import refusing_changes
from hushtune.privacy.ranks import ALONE, Ranks
from hushtune.support import console, products
from hushtune.support.allocator import keep_freed_memory, ran_out_of_memory

_SECONDS_BETWEEN_WRITES = 3.0
Map = Callable[..., Iterable[Any]]


class Pictures(Protocol):
    @property
    def digests(self) -> Sequence[bytes]: ...

    @property
    def stored_digests(self) -> Sequence[bytes]: ...

    @property
    def source(self) -> Any: ...

    @property
    def rows(self) -> NDArray[np.int64]: ...

    @property
    def quarter_turns(self) -> int: ...

    def __len__(self) -> int: ...

    def fitted(self, index: int, fitting: Preprocess, reduced: bool) -> Image.Image: ...


def _cache_keys(images: Pictures) -> list[bytes]:
    """Each image's digest, and the version of the ``rules`` that made its picture where its format has one."""
    pairs = zip(images.digests, images.stored_digests, strict=True)
    return [digest + getattr(stored, "rules", b"") for digest, stored in pairs]


@dataclass(frozen=True)
class Inputs:
    """Turns chosen images into a network's input."""

    preprocess: Preprocess
    reduced: bool = False  # Decode large JPEGs at a fraction of their size.
    own_tensors: bool = False  # A user's module gets the tensors that the user's Dataset yields.

    def passes_tensors(self, images: Pictures) -> bool:
        return self.own_tensors and hasattr(images.source, "tensor")

    def fitted(self, images: Pictures, indices: Sequence[int], each: Map = map) -> torch.Tensor:
        """The pictures at the network's size, as bytes."""
        return stack_pictures(each(lambda index: images.fitted(index, self.preprocess, self.reduced), indices))

    def __call__(self, images: Pictures, indices: Sequence[int], each: Map = map) -> torch.Tensor:
        if self.passes_tensors(images):
            batch = torch.stack([torch.as_tensor(images.source.tensor(int(images.rows[i]))) for i in indices]).float()
            return batch.rot90(images.quarter_turns, (-2, -1)) if images.quarter_turns else batch
        return self.preprocess.normalise(self.fitted(images, indices, each))


class FastLinear(torch.overrides.TorchFunctionMode):
    """Sends frozen linear layers to the faster matrix library, where there is one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and not kwargs:
            return products.linear(*(part.detach() for part in args if part is not None))
        return function(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Encoder:
    """A frozen module from pixels to features. With no ``identity`` its features aren't cached."""

    module: nn.Module
    inputs: Inputs
    input_shape: tuple[int, ...]
    identity: str | None
    name: str
    device: torch.device
    bfloat16: bool = False
    own_code: bool = False  # A user's own module sees one image at a time, in isolation.
    micro_batch: int | None = None

    @classmethod
    def of(
        cls,
        backbone: Backbone,
        device: torch.device,
        precision: str | None = None,
        cached: bool = True,
        micro_batch: int | None = None,
    ) -> "Encoder":
        """With a ``precision``, the fast encoder for training images; without, exactly what prediction does."""
        stock = backbone.source.stock
        inputs = Inputs(backbone.preprocess, precision is not None, backbone.source.takes_tensors)
        bfloat16 = stock and precision is not None and use_bfloat16(precision, device)
        cached = cached and stock and not backbone.own_code  # A module's code can't be hashed.
        identity = backbone.identity() if cached else None
        return cls(
            backbone,
            inputs,
            backbone.input_shape,
            identity,
            backbone.name,
            device,
            bfloat16,
            backbone.own_code,
            micro_batch,
        )

    @property
    def batch_size(self) -> int:
        pixels = 2**23 if self.device.type == "cuda" else 32 * 112**2
        return self.micro_batch or min(128, max(1, pixels // self.input_shape[-1] ** 2))

    @cached_property
    def _runner(self) -> nn.Module:
        if not self.bfloat16:
            return self.module.to(self.device)
        module = copy.deepcopy(self.module).to(self.device)
        for layer in module.modules():  # Norms and residual sums stay in float32.
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.bfloat16()
        return module

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """Row i depends on image i alone, and the module keeps nothing of any."""
        if self.own_code:
            return one_at_a_time(self._runner, self._run, pixels, self._copies)
        while True:
            try:
                return torch.cat([self._run(part) for part in pixels.split(self._fitting[0])])
            except Exception as error:
                if not ran_out_of_memory(error) or (size := min(self._fitting[0], len(pixels))) == 1:
                    raise
            self._fitting[0] = size // 2

    @cached_property
    def _fitting(self) -> list[int]:
        """How many images the memory has room for, as far as is known."""
        return [2**30]

    def _run(self, pixels: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16), FastLinear():
            return self._runner(pixels.to(self.device)).float().cpu()

    @cached_property
    def _copies(self) -> int:
        """A module that calls ``squeeze()`` fails on a batch of one, and so gets each image twice."""
        with suppress(RuntimeError, ValueError, IndexError):
            alone = one_at_a_time(self._runner, self._run, torch.zeros(1, *self.input_shape))
            if alone.shape[1:] == self.synthetic_features.shape[1:]:
                return 1
        return 2

    @cached_property
    def synthetic_features(self) -> torch.Tensor:
        """Features of made-up images, which are public. A model in which they interact is refused."""
        generator = torch.Generator().manual_seed(0)
        first = torch.rand(3, *self.input_shape, generator=generator)
        others = 3 * torch.randn(first.shape, generator=generator)
        with refusing_changes(self._runner) if self.own_code else nullcontext():
            features = self._run(first.clone())
            # Each image in turn keeps its place among new neighbours: influence may run in one direction only.
            again = [self._run(torch.cat([others[:i], first[i : i + 1], others[i + 1 :]]))[i] for i in range(3)]
        if not torch.allclose(features, torch.stack(again), rtol=1e-5, atol=1e-7, equal_nan=True):
            raise ModelError(
                "In this model an image's features depend on the other images in its batch, or on chance, so no "
                "guarantee would hold. Replace layers that use batch statistics, such as BatchNorm without "
                "running statistics."
            )
        return features

    def extract(
        self, images: Pictures, ranks: Ranks = ALONE, out: NDArray[Any] | None = None, title: str = "Features"
    ) -> torch.Tensor:
        """One row of features an image. Ranks share the work. ``out`` may be a memory map, of any float type."""
        shape = self.synthetic_features.shape[1:]
        features = np.zeros((len(images), *shape), np.float32) if out is None else out
        cache = self._cache(features)
        keys = _cache_keys(images) if cache else []
        missing = cache.read(keys, features) if cache else list(range(len(images)))
        if ranks.size > 1:
            features[np.arange(len(images)) % ranks.size != ranks.rank] = 0
            missing = [index for index in missing if index % ranks.size == ranks.rank]
        keep_freed_memory()
        unsaved: list[int] = []
        saved = time.monotonic()
        with console.progress(title, len(missing)) as advance:
            for indices, pixels in self._batches(images, missing):
                rows = slice(len(indices))
                features[indices] = self.encode(pixels[rows] if self.own_code else pixels)[rows].numpy()
                unsaved += indices
                if cache and (indices[-1] == missing[-1] or time.monotonic() - saved > _SECONDS_BETWEEN_WRITES):
                    cache.write([keys[i] for i in unsaved], features[unsaved])
                    unsaved, saved = [], time.monotonic()
                advance(len(indices))
        result = torch.from_numpy(features)
        ranks.sum_(result)
        return result

    def extract_to_disk(self, images: Pictures, title: str = "Features") -> torch.Tensor:
        """For features of each patch, which may not fit in memory: in float16, mapped from a nameless file."""
        shape = (len(images), *self.synthetic_features.shape[1:])
        return self.extract(images, out=scratch(math.prod(shape)).view(shape).numpy(), title=title)

    def require_room(self, images: int, besides: int = 0, distinct: int | None = None) -> None:
        """Before a charge: try the file of ``extract_to_disk``, with room for ``besides`` more numbers an image.

        The cache takes each ``distinct`` image once more. No image is read here, so what it holds is taken for these.
        """
        row = self.synthetic_features[:1]
        cache = self._cache(row.half().numpy())
        uncached = max(0, (distinct or images) - cache.count()) if cache else 0
        scratch((images + uncached) * row.numel() + images * besides)

    def _cache(self, features: NDArray[Any]) -> FeatureCache | None:
        if self.identity is None:
            return None
        manner = ("bfloat16" if self.bfloat16 else "float32") + (", reduced decoding" if self.inputs.reduced else "")
        key = f"{self.identity}/{manner}/{features.dtype}{features.shape[1:]}"
        return FeatureCache(key, f"{self.name}, {self.input_shape[-1]} px, {manner}")

    def _batches(self, images: Pictures, wanted: list[int]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Batches of one size, so that no rounding depends on an image's company.

        Beside an accelerator, images are decoded a batch ahead. On a CPU the threads decode between batches,
        because a core that is taken from a running matrix product stalls all the others.
        """
        size = self.batch_size
        groups = [wanted[start : start + size] for start in range(0, len(wanted), size)]

        def load(indices: list[int]) -> torch.Tensor:
            pixels = self.inputs(images, indices, decoders.map)
            padded = pixels.new_zeros((size, *pixels.shape[1:]))
            if padded.dim() == 4 and not self.inputs.own_tensors:
                padded = padded.contiguous(memory_format=torch.channels_last)
            padded[: len(pixels)] = pixels
            return padded

        with ThreadPoolExecutor(torch.get_num_threads()) as decoders, ThreadPoolExecutor(1) as pool:
            if self.device.type == "cpu":
                yield from ((indices, load(indices)) for indices in groups)
                return
            ahead = [pool.submit(load, indices) for indices in groups[:1]]
            for number, indices in enumerate(groups):
                ahead += [pool.submit(load, following) for following in groups[number + 1 : number + 2]]
                yield indices, ahead.pop(0).result()
