"""What a probe spends on features: decoding beside the backbone, the cache, and memory."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from public_sets import print_row

from hushtune.data import load_data
from hushtune.models.features import Encoder
from hushtune.models.sources import load_backbone
from hushtune.options.data import DataOptions
from hushtune.support import console


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def decoding(photographs):
    images = load_data(photographs, DataOptions()).train
    print_row("input", "precision", "images a second from tensors", "from files", "ratio", header=True)
    for size, precision, count in ((224, "auto", 64), (112, "auto", 256), (112, "float32", 128)):
        encoder = Encoder.of(load_backbone(None, image_size=size), torch.device("cpu"), precision, cached=False)
        some = images.subset(np.linspace(0, len(images) - 1, count).astype(int))
        ready = encoder.inputs(some, range(count)).split(encoder.batch_size)
        encoder.extract(some.subset(range(encoder.batch_size)))
        trials = [(seconds(list, map(encoder.encode, ready)), seconds(encoder.extract, some)) for _ in range(3)]
        tensors, files = count / np.median(trials, axis=0)
        kind = "bfloat16" if encoder.bfloat16 else "float32"
        print_row(f"{size} px", kind, f"{tensors:.0f}", f"{files:.0f}", f"{files / tensors:.2f}")


def whole_run(data, flags):
    """Seconds and peak memory of one command, with the user's own feature cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "hushtune",
            "finetune",
            data,
            "--epsilon",
            "1",
            "--out",
            f"{folder}/run",
            *flags,
        ]
        taken = seconds(lambda: subprocess.run(command, env=os.environ | {"HUSHTUNE_HOME": folder}, check=True))
    print(f"{taken:.0f} s, peak memory {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["decoding", "run"])
    parser.add_argument("data", type=Path)
    chosen, others = parser.parse_known_args()
    with console.quiet():
        decoding(chosen.data) if chosen.what == "decoding" else whole_run(chosen.data, others)
