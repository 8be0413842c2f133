"""Per-unit gradients of a convolution's kernel."""

from dataclasses import dataclass
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from hushtune.clipping.gradients import Formed, Gradients, gram, gram_is_cheaper, without

_PATCH_NUMBERS = 1 << 20  # Patches are copied out a few units at a time, so that they stay in the cache.
_COST_OF_ADDING = 16  # One strided addition, in the multiply-adds of a matrix product.


@dataclass(frozen=True)
class Geometry:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Kernels(Gradients):
    """Holds the input and the output's gradient, both as (units, images, *space, channels)."""

    def __init__(self, inputs: Tensor, grads: Tensor, geometry: Geometry, units: int) -> None:
        self.inputs, self.grads = (part.movedim(1, -1).unflatten(0, (units, -1)) for part in (inputs, grads))
        self.geometry = geometry

    def cheapest(self) -> Gradients:
        pixels, channels = prod(self.inputs.shape[1:-1]), self.inputs.shape[-1]
        positions, filters = prod(self.grads.shape[1:-1]), self.grads.shape[-1]
        taps = prod(self.geometry.kernel)
        cost = pixels**2 * channels + positions**2 * (filters + _COST_OF_ADDING * taps)
        # Forming also copies each patch.
        if self.geometry.groups == 1 and gram_is_cheaper(cost, (filters + positions // 2) * channels * taps):
            return self
        return self._form()

    def formed(self) -> Tensor:
        return self._form().formed()

    def squares(self) -> Tensor:
        """Two patches' dot product is a sum of their pixels' dot products, so no patch is ever copied."""
        units, *pixels, _ = self.inputs.shape
        geometry, positions = self.geometry, self.grads.shape[1:-1]
        pixel_gram = gram(self.inputs.flatten(1, -2)).view(units, *pixels, *pixels)
        patch_gram = pixel_gram.new_zeros(units, *positions, *positions)
        sides = zip(
            pixels[1:],
            positions[1:],
            geometry.kernel,
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            strict=True,
        )
        for overlaps in product(*(_overlaps(*side) for side in sides)):
            to, source = ((slice(None), *part) for part in zip(*overlaps, strict=True))
            patch_gram[(slice(None), *to, *to)].add_(pixel_gram[(slice(None), *source, *source)])
        grad_gram = gram(self.grads.flatten(1, -2))
        return self._squares_from_grams(grad_gram, patch_gram.view_as(grad_gram))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        grads = self.grads * factors.view(-1, *[1] * (self.grads.ndim - 1))
        inputs, grads = (part.flatten(0, 1).movedim(-1, 1) for part in (self.inputs, grads))
        total.add_(self._kernel_gradient(inputs, grads, total, self.geometry.groups))

    def drop(self, units: Tensor) -> None:
        self.inputs, self.grads = without(units, self.inputs), without(units, self.grads)

    def _kernel_gradient(self, inputs: Tensor, grads: Tensor, like: Tensor, groups: int) -> Tensor:
        geometry = self.geometry
        settings = (
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            False,
            [0] * len(geometry.kernel),
            groups,
        )
        return torch.ops.aten.convolution_backward(
            grads, inputs, like, None, *settings, (False, True, False)
        )[1]

    def _form(self) -> Formed:
        geometry, (units, *_, channels), filters = self.geometry, self.inputs.shape, self.grads.shape[-1]
        if geometry.groups > 1:
            # One convolution in which each unit has groups of its own.
            inputs, grads = (
                part.movedim(0, -2).flatten(-2).movedim(-1, 1) for part in (self.inputs, self.grads)
            )
            like = inputs.new_empty(units * filters, channels // geometry.groups, *geometry.kernel)
            return Formed(
                self._kernel_gradient(inputs, grads, like, units * geometry.groups).unflatten(0, (units, -1))
            )
        grads = self.grads.flatten(1, -2)
        width = prod(geometry.kernel) * channels
        values = grads.new_empty(units, filters, width)
        step = max(1, _PATCH_NUMBERS // (grads.shape[1] * width))
        for start in range(0, units, step):
            some = slice(start, start + step)
            patches = self._patches(self.inputs[some]).reshape(-1, grads.shape[1], width)
            torch.bmm(grads[some].mT, patches, out=values[some])
        place = -1 - len(geometry.kernel)
        return Formed(
            values.view(units, filters, *geometry.kernel, channels), lambda kernel: kernel.movedim(-1, place)
        )

    def _patches(self, inputs: Tensor) -> Tensor:
        """A view of shape (units, images, *positions, *kernel, channels)."""
        geometry = self.geometry
        if any(geometry.padding):
            inputs = functional.pad(
                inputs, [0, 0, *(pad for pad in reversed(geometry.padding) for _ in range(2))]
            )
        inputs = inputs.contiguous()
        space = inputs.stride()[2:-1]
        between = [step * by for step, by in zip(space, geometry.stride, strict=True)]
        within = [step * by for step, by in zip(space, geometry.dilation, strict=True)]
        shape = (*inputs.shape[:2], *self.grads.shape[2:-1], *geometry.kernel, inputs.shape[-1])
        return inputs.as_strided(shape, (*inputs.stride()[:2], *between, *within, 1))


def _overlaps(
    pixels: int, positions: int, kernel: int, stride: int, pad: int, dilation: int
) -> list[tuple[slice, slice]]:
    """Along one side, for each tap of the kernel: the positions where it is inside the image, and its pixels there."""
    overlaps = []
    for tap in range(kernel):
        offset = tap * dilation - pad
        first, last = max(0, -(offset // stride)), min(positions - 1, (pixels - 1 - offset) // stride)
        if first <= last:
            overlaps.append(
                (slice(first, last + 1), slice(first * stride + offset, last * stride + offset + 1, stride))
            )
    return overlaps
