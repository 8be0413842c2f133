"""Large float32 matrix products, by the faster of the two libraries that torch ships for x86 processors.

torch sends them to MKL, which runs at half of oneDNN's speed on AMD processors with AVX-512.
"""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_MULTIPLICATIONS = 1 << 22  # Below this, setting oneDNN up costs more than it saves.


@cache
def onednn_is_faster() -> bool:
    """Decided by the hardware and not by a trial, so that a seeded run repeats bit for bit."""
    description = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in (description.read_text() if description.exists() else platform.processor())
    )


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        weight.ndim == 2
        and rows.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
        and rows.dtype == weight.dtype == torch.float32
        and rows.is_cpu
        and rows.layout == weight.layout == torch.strided
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_faster()
    )


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _onednn(grads[0], ctx.saved_tensors[0].T), None, None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``functional.linear``. Weights that need a gradient are left to torch."""
    plain_bias = bias is None or (not bias.requires_grad and bias.shape == weight.shape[:1])
    if weight.requires_grad or not plain_bias or not _suits_onednn(input, weight):
        return functional.linear(input, weight, bias)
    if input.ndim == 2:
        return _Linear.apply(input, weight, bias)
    return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], -1)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += leftᵀ right``."""
    if not _suits_onednn(left, right.T):
        total.addmm_(left.T, right)
    elif left.shape[1] <= right.shape[1]:  # The first operand gets copied, so it is the narrower one.
        total.add_(_onednn(left.T, right.T))
    else:
        total.add_(_onednn(right.T, left.T).T)
