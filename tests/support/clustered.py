"""Tiny federations: noisy 6 × 6 pictures of one pattern a class, and models that take no time."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import nn

from hushtune.data.imageset import ImageSet, digest_array
from hushtune.federated.messages import encode
from hushtune.federated.methods import build_method
from hushtune.federated.metrics import summarise
from hushtune.federated.partition import Partition
from hushtune.federated.simulation import Simulation
from hushtune.options.simulate import MethodOptions

SIDE, CLASSES = 6, tuple("abcde")
METHODS = ("rc-dpfl", "fedavg", "local", "mr-mtl", "ifca", "kmeans", "oracle")


@dataclass
class Pixels:
    pixels: np.ndarray

    def image(self, row, at_least=None):
        return Image.fromarray(self.pixels[row])

    def name(self, row):
        return f"image {row}"


def patterns(count, seed=0):
    labels = np.arange(count) % len(CLASSES)
    shapes = np.random.default_rng(0).choice([40, 215], (len(CLASSES), SIDE, SIDE, 3))
    noise = np.random.default_rng([seed, 1]).normal(0, 40, (count, SIDE, SIDE, 3))
    return (shapes[labels] + noise).clip(0, 255).astype(np.uint8), labels


def image_set(pixels, labels, unit_column=None, **columns):
    digests = [digest_array(picture) for picture in pixels]
    return ImageSet(Pixels(pixels), np.arange(len(pixels)), CLASSES, labels, digests, columns, unit_column)


def images(count, seed=0, unit_column=None, **columns):
    return image_set(*patterns(count, seed), unit_column, **columns)


def deal(spec, count=1200, sites=None):
    return Partition.parse(spec, sites).deal(images(count), images(240, seed=1))


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 16), nn.Tanh(), nn.Linear(16, len(CLASSES)))


def simulation(sites, tune="lp", settings=None, observer=None, **options):
    options = {"epsilon": 8, "rounds": 4, "insecure_noise_seed": 0, "image_size": SIDE, "tune": tune} | options
    model = nn.Flatten() if tune == "lp" else small_network()
    method = build_method(sites.federation(MethodOptions.build(**options)), settings, model)
    return Simulation(method, sites.train, observer=observer)


def outcome(running, sites):
    diagnostics = running.run().server.half.diagnostics()
    return summarise(running.method.federation, running.evaluate(sites.test), diagnostics["assignment"]) | diagnostics


def results(running):
    return {name: encode(site.half.result()) for name, site in running.sites.items()}
