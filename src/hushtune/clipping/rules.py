"""A rule for each operation: run it on detached weights, and turn its output's gradient into theirs, unit by unit.

Rules go by operation and not by module, so a weight is covered however the model reaches it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hushtune import products
from hushtune.clipping.batches import map_tensors, tensors_in
from hushtune.clipping.convolution import Geometry, Kernels
from hushtune.clipping.gradients import Lookups, Outer
from hushtune.clipping.normalisation import batch_norm, group_norm, layer_norm, rms_norm
from hushtune.clipping.site import Site, detached, over_space
from hushtune.clipping.survey import Stop

Rule = Callable[..., Tensor]


def linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = (*input.shape[:-1], weight.shape[0])

    def receive(grad: Tensor, *inputs: Tensor) -> None:
        grad = site.rows(grad.reshape(shape), shape[-1])
        if inputs:
            rows = site.rows(inputs[0], weight.shape[1])
            site.give(weight, Outer(grad, rows, partial(site.tape.gram_of, inputs[0])).cheapest())
        if site.trains(bias):
            site.give(bias, grad.sum(1))

    output = products.linear(
        input if input.ndim == 2 else input.reshape(-1, input.shape[-1]), weight.detach(), detached(bias)
    )
    output = site.watch(output, receive, *([input] if site.trains(weight) else []))
    return output if input.ndim == 2 else output.view(shape)


def matmul(site: Site, input: Tensor, other: Tensor) -> Tensor:
    def receive(grad: Tensor, input: Tensor) -> None:
        site.give(other, Outer(site.rows(input, len(other)), site.rows(grad, other.shape[1])).cheapest())

    return site.watch(input @ other.detach(), receive, input)


def convolution(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    kernel = tuple(weight.shape[2:])

    def for_each_side(value: int | Sequence[int]) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * (len(kernel) // len(values))

    if padding == "same":
        spans = [(size - 1) * gap for size, gap in zip(kernel, for_each_side(dilation), strict=True)]
        input = functional.pad(input, [pad for span in reversed(spans) for pad in (span // 2, span - span // 2)])
    padding = 0 if isinstance(padding, str) else padding
    geometry = Geometry(kernel, for_each_side(stride), for_each_side(padding), for_each_side(dilation), groups)
    if site.tape.channels_last and input.ndim == 4:
        # Channels-last is faster, unless rearranging the kernel costs more than rearranging the images.
        layout = torch.channels_last if weight.numel() < input.numel() else torch.contiguous_format
        input = input.to(memory_format=layout).contiguous(memory_format=layout)

    def receive(grad: Tensor, *inputs: Tensor) -> None:
        if inputs:
            kernels = Kernels(site.in_order(inputs[0]), site.in_order(grad), geometry, site.tape.units)
            site.give(weight, kernels.cheapest())
        if site.trains(bias):
            site.give(bias, site.by_unit(over_space(grad)))

    output = site.stop.func(input, weight.detach(), detached(bias), stride, padding, dilation, groups)
    return site.watch(output, receive, *([input] if site.trains(weight) else []))


def embedding(site: Site, input: Tensor, weight: Tensor, padding_idx: int | None = None, **rest: Any) -> Tensor:
    if rest.get("scale_grad_by_freq"):
        return replay(site, input, weight, padding_idx, **rest)

    def receive(grad: Tensor, ids: Tensor) -> None:
        ids, rows = site.rows(ids, 1).long(), site.rows(grad, weight.shape[1])
        if padding_idx is not None:
            rows = rows.masked_fill(ids == padding_idx % len(weight), 0)
        site.give(weight, Lookups(ids[:, :, 0], rows, len(weight)))

    return site.watch(functional.embedding(input, weight.detach(), padding_idx, **rest), receive, input)


def _copy_for_each_example(site: Site, operand: Tensor) -> Tensor:
    """A view that repeats a shared operand along the batch axis. Autograd then keeps the examples' gradients apart."""
    if not site.trains(operand):
        return operand
    output = site.stop.output
    assert output.axis is not None
    sizes = [1] * (len(output.sizes) - operand.ndim) + list(operand.shape)
    spread = operand.detach().reshape(sizes)
    sizes[output.axis] = output.sizes[output.axis] * site.tape.examples
    return site.watch(spread.expand(sizes), lambda grad: site.give(operand, site.rows(grad, operand.numel()).sum(1)))


def broadcast(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    """Bare parameters: class tokens, layer scales, position tables."""
    args, kwargs = map_tensors(partial(_copy_for_each_example, site), (args, kwargs))
    return site.stop.func(*args, **kwargs)


def repeat(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    copies = _copy_for_each_example(site, input)
    wanted = site.stop.output.at(site.tape.examples)
    return copies.repeat([size // has for size, has in zip(wanted, copies.shape, strict=True)])


def replay(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    """Any other operation: run it again on each unit's slice, and let autograd differentiate that."""
    stop, operands = site.stop, tensors_in((args, kwargs))
    shared = {place: operand for place, operand in enumerate(operands) if site.trains(operand)}
    template = map_tensors(lambda _: torch.empty(0), (args, kwargs))

    def call(values: Sequence[Tensor]) -> Tensor:
        supply = iter(values)
        args, kwargs = map_tensors(lambda _: next(supply), template)
        return stop.func(*args, **kwargs)

    def share(tensor: Tensor, axis: int | None, unit: int) -> Tensor:
        if axis is None:
            return tensor.detach()
        rows = (
            (-1, site.tape.units, site.tape.examples // site.tape.units)
            if stop.interleaved
            else (1, site.tape.units, -1)
        )
        return tensor.detach().unflatten(axis, rows).select(axis + 1, unit).flatten(axis, axis + 1)

    def receive(grad: Tensor, *values: Tensor) -> None:
        found = []
        for unit in range(site.tape.units):
            parts = [share(value, shape.axis, unit) for value, shape in zip(values, stop.operands, strict=True)]
            leaves = [parts[place].requires_grad_() for place in shared]
            with torch.enable_grad():
                output = call(parts)
            found.append(
                torch.autograd.grad(output, leaves, share(grad, stop.output.axis, unit), materialize_grads=True)
            )
        for operand, gradients in zip(shared.values(), zip(*found, strict=True), strict=True):
            site.give(operand, torch.stack(gradients))

    output = call([operand.detach() if place in shared else operand for place, operand in enumerate(operands)])
    return site.watch(output, receive, *operands)


_BROADCASTS = frozenset(
    {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply", "pow"}
    | {"div", "rdiv", "truediv", "itruediv", "divide", "addcmul", "addcdiv", "lerp", "where", "maximum", "minimum"}
    | {"expand", "expand_as", "broadcast_to"}
)
_ON_LAST_DIMENSIONS: dict[Any, Rule] = {
    functional.linear: linear,
    functional.layer_norm: layer_norm,
    functional.rms_norm: rms_norm,
    functional.embedding: embedding,
}
_ON_CHANNELS: dict[Any, Rule] = {
    functional.conv1d: convolution,
    functional.conv2d: convolution,
    functional.conv3d: convolution,
    functional.group_norm: group_norm,
    functional.batch_norm: batch_norm,
}


def rule_for(stop: Stop) -> Rule:
    name = stop.func.__name__.strip("_")
    if name in _BROADCASTS:
        return broadcast
    if name in ("repeat", "tile"):
        return repeat
    first, *others = stop.operands
    if first.axis != stop.output.axis or any(other.axis is not None for other in others):
        return replay
    if stop.func in _ON_CHANNELS and first.axis == 0:
        return _ON_CHANNELS[stop.func]
    if name == "matmul" and len(others[0].sizes) == 2:
        return matmul
    return _ON_LAST_DIMENSIONS.get(stop.func, replay)
