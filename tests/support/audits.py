"""Small data and models to audit, and privacy bugs to plant in the real code."""

import math

import numpy as np
import torch
from PIL import Image
from torch import nn

from hushtune.clipping import Clipper
from hushtune.privacy import mechanism, sums
from hushtune.training import probe
from hushtune.training.units import UnitIndex

IMAGES, PATIENTS, CLASSES = 192, 96, ("blue", "green", "red", "white")


def write_patients(root):
    """A manifest in which a patient has two pictures of one class."""
    generator, rows = np.random.default_rng(0), []
    for number in range(IMAGES):
        label = number // 2 % len(CLASSES)
        pixels = generator.integers(0, 180, (8, 8, 3), dtype=np.uint8)
        pixels[2 * label : 2 * label + 2] += 70
        Image.fromarray(pixels).save(root / f"{number}.png")
        rows.append(f"{number}.png,{CLASSES[label]},patient-{number // 2}\n")
    (root / "patients.csv").write_text("path,label,patient\n" + "".join(rows))
    return root / "patients.csv"


def small_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 12), nn.Tanh(), nn.Linear(12, 256), nn.Linear(256, 4))


def scale_noise(patch, factor):
    real = mechanism.add_noise_
    patch.setattr(mechanism, "add_noise_", lambda vector, deviation, *rest: real(vector, factor * deviation, *rest))


def no_noise(patch):
    patch.setattr(mechanism, "add_noise_", lambda vector, deviation, key, scale=1.0: vector.mul_(scale))


def noise_over_batch_size(patch):
    real = mechanism.Sample.release

    def release(self, clipped, channel=None):
        clipped._bound /= self.expected_size
        return real(self, clipped, channel)

    patch.setattr(mechanism.Sample, "release", release)


def no_clipping(patch):
    real = Clipper.clipped_sum

    def clipped_sum(self, *arguments):
        bound, self._bound = self._bound, math.inf
        total = real(self, *arguments)
        self._bound = total._bound = bound
        return total

    patch.setattr(Clipper, "clipped_sum", clipped_sum)
    patch.setattr(sums, "_clip_factors", lambda norms, bound: torch.ones_like(norms))


def images_clipped_one_by_one(patch):
    of_network, of_probe = Clipper.clipped_sum, probe.ProbeData.clipped_sum

    def probe_sum(self, head, units, bound):
        apart = probe.ProbeData(self.rows, self.targets, UnitIndex(torch.arange(len(self.rows))), self.task)
        return of_probe(apart, head, self.units.examples(units)[0], bound)

    def network_sum(self, load, units, *rest):
        return of_network(self, load, units if isinstance(units, int) else len(units), *rest)

    patch.setattr(Clipper, "clipped_sum", network_sum)
    patch.setattr(probe.ProbeData, "clipped_sum", probe_sum)


BUGS = (no_noise, noise_over_batch_size, no_clipping, images_clipped_one_by_one)
