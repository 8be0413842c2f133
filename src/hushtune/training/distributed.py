"""Join the other processes that torchrun started."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from hushtune.privacy.ranks import ALONE, Ranks


def join_ranks(device: torch.device) -> Ranks:
    """Use the process group that exists, or start one if torchrun asks for it: NCCL on GPUs, else gloo."""
    if not dist.is_available():
        return ALONE
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
            return ALONE
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # The others wait while the first rank evaluates and exports.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Ranks(dist.get_rank(), dist.get_world_size())
