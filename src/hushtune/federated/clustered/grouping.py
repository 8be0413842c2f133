"""Who shares a model with whom: all that sets one clustered method apart from another."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from hushtune.errors import OptionError
from hushtune.federated.clustered import mixture
from hushtune.federated.clustered.settings import FIRST, Settings
from hushtune.federated.protocol import Federation
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness

Assignment = dict[str, int]


@dataclass(frozen=True)
class Outcome:
    """A round of training, counted from 0: who trained which model, and the replying sites' updates."""

    number: int
    assignment: Assignment
    updates: Mapping[str, torch.Tensor]
    step_sizes: list[float]
    models: list[torch.Tensor]
    learned: Callable[["Outcome"], Mapping[str, torch.Tensor]]  # Since the start. Call it once a round at most.


class FedAvg:
    """One model for all. ``memory`` is what a grouping keeps between rounds, as plain JSON."""

    pulls = False

    def __init__(self, federation: Federation, settings: Settings) -> None:
        self.federation, self.settings, self.names = federation, settings, list(federation.units)
        self.memory: dict[str, Any] = {}

    def start(self) -> Assignment:
        return dict.fromkeys(self.names, 0)

    def choice(self, training_round: int) -> bool | None:
        """None if sites don't choose by loss in this round. Otherwise, whether they need a clear gap to move."""
        return None

    def regroup(self, outcome: Outcome, plans: Mapping[str, Plan]) -> Assignment:
        """The clusters within which this round's models are averaged."""
        return outcome.assignment

    def next(self, outcome: Outcome, grouped: Assignment, randomness: Randomness) -> Assignment:
        """The models that the sites get in the round after."""
        return grouped


class Local(FedAvg):
    def start(self) -> Assignment:
        return {name: number for number, name in enumerate(self.names)}


class MrMtl(Local):
    pulls = True


class Oracle(FedAvg):
    def start(self) -> Assignment:
        if self.federation.true_groups is None:
            raise OptionError(
                "oracle needs the true groups, which only a simulation can know. Use --partition rotate, flip or "
                "iid, or column:NAME with --group-column."
            )
        return dict(self.federation.true_groups)


class Ifca(FedAvg):
    """Models part by training at random sites for a round. Sites then choose in rounds 2, 3, 5, 9 and so on."""

    def start(self) -> Assignment:
        order = np.random.default_rng(self.federation.options.seed).permutation(len(self.names))
        return dict(zip(self.names, (order % (self.settings.clusters or 1)).tolist(), strict=True))

    def choice(self, training_round: int) -> bool | None:
        planned = training_round.bit_count() == 1 and training_round.bit_length() <= self.settings.choices
        return training_round > 2 if planned else None


class KMeans(FedAvg):
    def regroup(self, outcome: Outcome, plans: Mapping[str, Plan]) -> Assignment:
        clusters = self.settings.clusters or 1
        if clusters == 1 or len(outcome.updates) < clusters or outcome.number >= self.settings.regrouping_rounds:
            return outcome.assignment
        before = [outcome.assignment[site] for site in outcome.updates]
        points = mixture.principal_coordinates(mixture.gram_matrix(list(outcome.learned(outcome).values())))
        labels = mixture.k_means(points, clusters, self.federation.options.seed)
        overlaps = np.eye(clusters)[labels].T @ np.eye(clusters)[before]
        numbers = linear_sum_assignment(overlaps, maximize=True)[1]  # Clusters keep their numbers.
        return outcome.assignment | dict(zip(outcome.updates, numbers[labels].tolist(), strict=True))


class RcDpfl(FedAvg):
    """A mixture fitted to the quiet first round, draws from its posteriors until E_c, then choice by loss."""

    def regroup(self, outcome: Outcome, plans: Mapping[str, Plan]) -> Assignment:
        if outcome.number > 0 or not outcome.updates:
            return outcome.assignment
        found = self.cluster(outcome.updates, outcome.step_sizes[0], plans)
        fitted, rounds = found.mixture, self.settings.grouping_rounds
        order = list(dict.fromkeys([*fitted.posteriors.argmax(1).tolist(), *range(len(fitted.means))]))
        posteriors = dict(zip(outcome.updates, fitted.posteriors[:, order].tolist(), strict=True))
        soft_rounds = self.federation.options.soft_rounds or math.floor((1 - fitted.overlap) * rounds / 2 + 1e-6)
        self.memory = found.evidence | {
            "clusters": len(order),
            "mss": fitted.separation if len(order) > 1 else None,
            "mpo": fitted.overlap,
            "soft_rounds": min(rounds, max(1, soft_rounds)),
            "posteriors": posteriors,
            "points": dict(zip(outcome.updates, _plane(found.points), strict=True)),
            "means": _plane(fitted.means[order]),
            "deviations": fitted.deviations[order].tolist(),
        }
        largest = int(fitted.posteriors[:, order].sum(0).argmax())  # For a site that missed the round.
        return {site: int(np.argmax(posteriors[site])) if site in posteriors else largest for site in self.names}

    def cluster(
        self, updates: Mapping[str, torch.Tensor], step_size: float, plans: Mapping[str, Plan]
    ) -> mixture.Clustering:
        """Cluster the sites' mean gradients over the first round, whose noise is public."""
        settings, options, sites = self.settings, self.federation.options, [plans[site] for site in updates]
        bound, dimensions = settings.max_grad_norm, len(next(iter(updates.values())))
        steps = np.array([settings.steps(FIRST, plan.units) for plan in sites])
        gram = mixture.gram_matrix(list(updates.values())) / np.outer(steps, steps) / step_size**2
        clusters = settings.clusters and min(settings.clusters, len(sites))
        if options.cluster_rule == "mss":
            return mixture.by_separation(mixture.principal_coordinates(gram), dimensions, clusters, options.seed)
        noise = np.array([plan.deviation(FIRST, bound) for plan in sites]) / np.sqrt(steps)
        rates, units = np.array([(plan[FIRST].sample_rate, plan.units) for plan in sites]).T
        sampling = bound**2 / units * (1 + (1 - rates) / (rates * steps))
        classes = len(self.federation.classes)
        return mixture.above_noise(gram, dimensions, noise, sampling, classes, clusters, options.seed)

    def next(self, outcome: Outcome, grouped: Assignment, randomness: Randomness) -> Assignment:
        memory = self.memory
        if memory.get("clusters", 1) == 1 or outcome.number >= memory["soft_rounds"]:
            return grouped
        posteriors = np.array(list(memory["posteriors"].values()))
        if outcome.number + 1 == memory["soft_rounds"]:  # Choice by loss starts from the likeliest cluster.
            drawn = posteriors.argmax(1)
        else:
            drawn = (posteriors.cumsum(1)[:, :-1] < randomness.generator.random((len(posteriors), 1))).sum(1)
        return grouped | dict(zip(memory["posteriors"], drawn.tolist(), strict=True))

    def choice(self, training_round: int) -> bool | None:
        if self.memory.get("clusters", 1) == 1:
            return None
        first, choices = self.memory["soft_rounds"], self.settings.choices
        planned = {first + (self.settings.grouping_rounds - first) * i // choices for i in range(choices)}
        return True if training_round in planned else None


def _plane(points: mixture.Array) -> list[list[float]]:
    return np.pad(points, ((0, 0), (0, 1)))[:, :2].tolist()
