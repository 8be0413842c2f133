"""What privacy adds to a round in feature space, and the memory of a large federation, on real SigLIP.

    python benchmarks/prompt_round.py time
    python benchmarks/prompt_round.py memory

Image features are made up, since they are computed once and cached; everything else is what ``simulate`` runs.
"""

import argparse
import functools
import math
import resource
import statistics
import time
from unittest import mock

import numpy as np
import torch

from hushtune.data import ImageSet
from hushtune.federated.prompts import method
from hushtune.federated.prompts.features import ImageFeatures
from hushtune.federated.protocol import Federation
from hushtune.federated.simulation import Simulation
from hushtune.options.simulate import MethodOptions
from hushtune.support import console

WIDTH = 768


def made_up_features(_, images):
    return torch.nn.functional.normalize(torch.randn(len(images), WIDTH) + 2, dim=1)


def simulation_of(classes, sites, units, **options):
    things = tuple(f"thing {number}" for number in range(classes))
    images = ImageSet(None, np.arange(units), things, np.arange(units) % classes, ())
    names = [f"site-{number}" for number in range(sites)]
    federation = Federation(
        MethodOptions.build(method="dp-fpl", **options),
        things,
        dict.fromkeys(names, units),
    )
    return Simulation(method.PromptMethod(federation), dict.fromkeys(names, images))


def time_rounds(repeats=5):
    """One site and ten classes. Private and plain rounds alternate."""
    print("| batch | private round, s | plain round, s | ratio |\n|---|---|---|---|")
    for batch in (32, 2_000, 50_000):
        options = {"batch_size": batch, "rounds": repeats + 2, "shared_rounds": 0}
        pair = [simulation_of(10, 1, 50_000, epsilon=epsilon, **options).run(until=2) for epsilon in (3, math.inf)]
        seconds = [[], []]
        for number in range(3, repeats + 3):
            for simulation, taken in zip(pair, seconds, strict=True):
                started = time.perf_counter()
                simulation.run(until=number)
                taken.append(time.perf_counter() - started)
        private, plain = map(statistics.median, seconds)
        print(f"| {batch} | {private:.3f} | {plain:.3f} | {private / plain:.2f} |")


def measure_memory():
    """A shared round at all sites, then one site's personal round. Sites take turns, so more add only time."""
    simulation = simulation_of(100, 50, 1000, epsilon=3, rounds=2, shared_rounds=1).run(until=2)
    simulation.exchange(2, {"site-0": simulation.server.half.requests(2)["site-0"]})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"| classes | sites | images | peak memory, GB |\n|---|---|---|---|\n| 100 | 50 | 50,000 | {peak:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["time", "memory"])
    measure = {"time": time_rounds, "memory": measure_memory}[parser.parse_args().what]
    with (
        mock.patch.object(method, "PromptModel", functools.cache(method.PromptModel)),  # Load it once.
        mock.patch.object(ImageFeatures, "__call__", made_up_features),
        console.quiet(),
    ):
        measure()
