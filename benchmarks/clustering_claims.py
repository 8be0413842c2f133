"""The paper's claims on the first batch, the later batch and E_c, on DINOv2-small features of Fashion-MNIST.

python benchmarks/clustering_claims.py FASHION_MNIST
"""

import argparse
from pathlib import Path
from statistics import fmean, median
from typing import Any

from clustering_common import RememberingModel, fashion_sites, finish, header, percent, read, row, start
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from hushtune.federated.clustered.grouping import RcDpfl
from hushtune.federated.clustered.settings import FIRST
from hushtune.federated.partition import Sites
from hushtune.support import console

EPSILON = 1


def first_batch(sites: Sites, loaded: RememberingModel, draws: int) -> None:
    """M is given. The iterations are those of scikit-learn's EM, from 20 k-means++ starts a draw."""
    header("first batch", "z", "MSS", "MPO", "EM iterations", "agreement")
    for batch in (16, 48, 144, 572):
        found = []
        for _ in range(draws):
            simulation = start(sites, loaded, epsilon=3, clusters=4, batch_size=16, rounds=40, first_batch_size=batch)
            method: Any = simulation.method
            number = len(method.chosen.stages)
            requests = simulation.run(until=number).server.half.requests(number)
            updates = {site: reply.tensors["update"] for site, reply in simulation.exchange(number, requests).items()}
            step_size = requests["site-00"].fields["step_size"]
            clustering = RcDpfl(method.federation, method.chosen).cluster(updates, step_size, simulation.plans)
            points, fitted = clustering.points / clustering.points.std(), clustering.mixture
            fits = [
                GaussianMixture(4, covariance_type="spherical", init_params="k-means++", random_state=seed).fit(points)
                for seed in range(20)
            ]
            agreement = adjusted_rand_score(list((sites.true_groups or {}).values()), fitted.posteriors.argmax(1))
            found.append((fitted.separation, fitted.overlap, fmean(fit.n_iter_ for fit in fits), agreement))
        mss, mpo, iterations, agreement = map(median, zip(*found, strict=True))
        z = simulation.plans["site-00"][FIRST].noise_multiplier
        row(batch, f"{z:.2f}", f"{mss:.1f}", f"{mpo:.2g}", f"{iterations:.1f}", f"{agreement:.2f}")


def vary(sites: Sites, loaded: RememberingModel, draws: int, option: str, values: list[int], **keywords: Any) -> None:
    header(option, "z", "MSS", "clusters", "agreement", "mean", "minority")
    for value in values:
        runs = []
        for _ in range(draws):
            simulation = start(sites, loaded, epsilon=EPSILON, rounds=10, **keywords, **{option: value})
            runs.append(finish(simulation, sites))
        separations = [mss for run in runs if (mss := run["diagnostics"]["first_round"]["mss"])]
        row(
            value,
            f"{simulation.plans['site-00'][FIRST].noise_multiplier:.2f}",
            f"{median(separations):.1f}" if separations else "–",
            f"{fmean(run['clusters'] for run in runs):.1f}",
            f"{fmean(run['cluster_agreement'] for run in runs):.2f}",
            percent(run["accuracy"] for run in runs),
            percent(run["minority_accuracy"] for run in runs),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion_mnist", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    given = parser.parse_args()
    data = read(given.fashion_mnist)
    sites, loaded = fashion_sites(data, "flip"), RememberingModel(data.train.classes)
    first_batch(sites, loaded, given.draws)
    vary(sites, loaded, given.draws, "batch_size", [36, 72, 286, 572], clusters=4)
    # With a small first batch the mixture makes mistakes, which choice by loss can mend.
    vary(sites, loaded, given.draws, "soft_rounds", [1, 3, 5, 10], clusters=4, first_batch_size=144)


if __name__ == "__main__":
    with console.quiet():
        main()
