"""Rules for normalisation layers, each of which is ``normalised input * weight + bias``."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from hushtune.clipping.layer_call import LayerCall, detached, over_space


def _on_last_dimensions(
    call: LayerCall, normalise: Callable[..., Tensor], input: Tensor, features: int, **affine: Tensor | None
) -> Tensor:
    weight, bias = affine["weight"], affine.get("bias")

    def receive(grad: Tensor, *inputs: Tensor) -> None:
        if inputs:
            call.give(weight, call.rows(normalise(inputs[0]).mul_(grad), features).sum(1))
        if call.trains(bias):
            call.give(bias, call.rows(grad, features).sum(1))

    output = normalise(input, **{name: detached(value) for name, value in affine.items()})
    return call.watch(output, receive, *([input] if call.trains(weight) else []))


def layer_norm(
    call: LayerCall,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    normalise = partial(functional.layer_norm, normalized_shape=normalized_shape, eps=eps)
    return _on_last_dimensions(call, normalise, input, prod(normalized_shape), weight=weight, bias=bias)


def rms_norm(
    call: LayerCall, input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    normalise = partial(functional.rms_norm, normalized_shape=normalized_shape, eps=eps)
    return _on_last_dimensions(call, normalise, input, prod(normalized_shape), weight=weight)


def _on_channels(
    call: LayerCall,
    output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Callable[[Tensor], Sequence[Tensor]],
) -> Tensor:
    """``statistics`` gives each channel's mean m and scale s. Σ g·(x - m)·s needs no normalised copy of x."""

    def receive(grad: Tensor, *inputs: Tensor) -> None:
        sums = over_space(grad)
        if inputs:
            mean, scale = statistics(inputs[0])
            call.give(weight, call.by_unit(over_space(grad * inputs[0]).sub_(mean * sums).mul_(scale)))
        if call.trains(bias):
            call.give(bias, call.by_unit(sums))

    return call.watch(output, receive, *([input] if call.trains(weight) else []))


def group_norm(
    call: LayerCall,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    output = functional.group_norm(input, num_groups, detached(weight), detached(bias), eps)
    # Autograd has kept the statistics, unless this is the first layer that trains.
    kept = [getattr(output.grad_fn, name, None) for name in ("_saved_result1", "_saved_result2")]

    def statistics(input: Tensor) -> list[Tensor]:
        mean, scale = kept
        if mean is None or scale is None:
            variance, mean = torch.var_mean(input.reshape(len(input), num_groups, -1), 2, correction=0)
            scale = (variance + eps).rsqrt()
        return [part.repeat_interleave(input.shape[1] // num_groups, 1) for part in (mean, scale)]

    return _on_channels(call, output, input, weight, bias, statistics)


def batch_norm(
    call: LayerCall,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    def statistics(input: Tensor) -> tuple[Tensor, Tensor]:
        return running_mean.to(input), (running_var.to(input) + eps).rsqrt()

    weights = detached(weight), detached(bias)
    output = functional.batch_norm(input, running_mean, running_var, *weights, training, momentum, eps)
    return _on_channels(call, output, input, weight, bias, statistics)
