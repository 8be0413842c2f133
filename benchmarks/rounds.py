"""What the round loop costs beyond its private steps, and how it scales with the number of sites.

python benchmarks/rounds.py

Sites hold made-up images. The probe gets made-up features as wide as DINOv2-small's, so nothing is downloaded.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from clustering_common import header, row, start
from PIL import Image
from torch import nn

from hushtune.data import ImageSet
from hushtune.federated.clustered.local_sgd import GRADIENT
from hushtune.federated.partition import Partition, Sites
from hushtune.federated.simulation import Simulation
from hushtune.models.sources import load_backbone
from hushtune.support import console
from hushtune.tasks import make_task
from hushtune.training.model import TrainingModel

WIDTH, CLASSES = 768, tuple("0123456789")


class Noise:
    def image(self, row: int, at_least: int | None = None) -> Image.Image:
        return Image.fromarray(np.random.default_rng(row).integers(256, size=(28, 28, 3), dtype=np.uint8))

    def name(self, row: int) -> str:
        return str(row)


class MadeUpFeatures(TrainingModel):
    def __init__(self) -> None:
        backbone = load_backbone(nn.Flatten(), input_shape=(3, 16, 16))
        super().__init__(backbone, make_task("single", CLASSES), torch.device("cpu"), "float32", 0)
        self._centres = torch.rand(len(CLASSES), WIDTH)

    def training_features(self, images: ImageSet, *_: object) -> torch.Tensor:
        return self._centres[images.rows % len(CLASSES)] + 0.3 * torch.randn(len(images), WIDTH)


def made_up_sites(sites: int, units: int) -> Sites:
    rows = np.arange(sites * units)
    images = ImageSet(Noise(), rows, CLASSES, rows % len(CLASSES), [b""] * len(rows))
    return Partition.parse(f"flip:{sites // 2},{sites - sites // 2}").deal(images)


def steps_alone(simulation: Simulation) -> float:
    """The seconds of one round's private steps (sample, clip, noise, update), with nothing around them."""
    method, began = simulation.method, time.perf_counter()
    settings, state = method.chosen, simulation.server.half.state()  # type: ignore[attr-defined]
    for name, site in simulation.sites.items():
        weights = state["models"][state["assignment"][name]].clone()
        sums, [learner] = site.half._sums, method.learners.phases  # type: ignore[attr-defined]
        for _ in range(settings.steps(GRADIENT, site.curator.plan.units)):
            learner.load(weights)
            weights.sub_(sums.gradient(learner, GRADIENT, settings.max_grad_norm), alpha=1e-6)
    return time.perf_counter() - began


def round_over_steps(simulation: Simulation, repeats: int) -> tuple[float, float]:
    """Rounds and bare steps take turns, and the quickest of each counts."""
    simulation.run(until=simulation.method.rounds - simulation.method.settings["rounds"] + 1)
    rounds, steps = [], []
    for _ in range(repeats):
        began = time.perf_counter()
        simulation.run(until=simulation.server.number + 1)
        rounds.append(time.perf_counter() - began)
        steps.append(steps_alone(simulation))
    return min(rounds), min(steps)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sites", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--units", type=int, default=120, help="at each site")
    given = parser.parse_args()
    loaded = MadeUpFeatures()
    start(made_up_sites(2, given.units), loaded, epsilon=3).run()  # Loads the libraries.
    header("sites", "images", "whole rc-dpfl run, s", "ms a site", "peak memory, GB")
    for count in given.sites:
        sites, began = made_up_sites(count, given.units), time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            start(sites, loaded, epsilon=3).run(Path(folder) / "checkpoint")
        seconds = time.perf_counter() - began
        row(count, count * given.units, f"{seconds:.1f}", f"{1000 * seconds / count:.1f}", f"{peak_gigabytes():.2f}")
    header("model", "sites", "round, ms", "its private steps, ms", "ratio")
    cases = [("probe", count, given.units, loaded, None) for count in given.sites] + [("cnn", 10, 128, None, "cnn")]
    for name, count, units, shared, model in cases:
        simulation = start(made_up_sites(count, units), shared, epsilon=3, rounds=20, model=model)
        whole, steps = round_over_steps(simulation, 4)
        row(name, count, f"{1000 * whole:.0f}", f"{1000 * steps:.0f}", f"{whole / steps:.2f}")


if __name__ == "__main__":
    with console.quiet():
        main()
