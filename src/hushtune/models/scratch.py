"""Room on the disk for the features of each patch, which may not fit in memory."""

import errno
import os
import shutil
import tempfile

import torch

from hushtune.errors import RunError
from hushtune.support.files import cache_folder, make_private_folder


def scratch(numbers: int) -> torch.Tensor:
    """So many float16 numbers, mapped from a nameless file. Its room is free again when the tensor is."""
    try:
        with tempfile.NamedTemporaryFile(dir=make_private_folder(cache_folder())) as file:
            if hasattr(os, "posix_fallocate"):  # A map that outgrows the disk kills the process, with no message.
                os.posix_fallocate(file.fileno(), 0, max(1, 2 * numbers))
            elif shutil.disk_usage(file.name).free < 2 * numbers:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # numpy's maps each hold a file descriptor, and a simulation may have a thousand sites.
            return torch.from_file(file.name, shared=True, size=numbers, dtype=torch.float16)
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"This run needs {2 * numbers / 1e9:.3g} GB in {cache_folder()}, for a scratch file of each patch's "
            f"features and any copy in the feature cache, and can't have it ({error}). Free some space, as "
            "'hushtune cache purge' does, or point HUSHTUNE_CACHE at a larger disk. "
            "Then run again, with --resume if the run had started."
        ) from error
