"""Where to compute, and in what precision."""

import os

import torch

from hushtune.errors import OptionError


def choose_device(wanted: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        wanted = "cuda" if available["cuda"] else "cpu"
    if not available[wanted]:
        raise OptionError(f"PyTorch finds no {wanted} device here. Use --device cpu, or install a build for it.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if wanted == "cuda" else torch.device(wanted)


def use_bfloat16(precision: str, device: torch.device) -> bool:
    """Under ``auto``, only where the hardware multiplies it natively: emulation is slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
