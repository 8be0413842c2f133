"""Two trainings on different data, in which every sample is one unit and every sum is then thrown away.

The sum of one unit is that unit's term, as the real clipping leaves it. Its length over the bound, its *reach*,
must not be above 1. With the sum gone, a release is the noise alone, which must be as large as planned. And
since the noise is the same in both, the trainings must send and publish the same things: a difference has come
from the data by some way other than the mechanism.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import stats

from hushtune.auditing.datasets import AuditData, Numbers
from hushtune.auditing.hooks import Hooks
from hushtune.auditing.subjects import Subject
from hushtune.data import ImageSet
from hushtune.privacy.mechanism import Contributor
from hushtune.privacy.plan import ChannelKey, Mechanism, Plan
from hushtune.privacy.sums import ClippedSum

ROUNDING = 1e-3  # Far more than float32 loses in a norm, and far less than a fault changes.
TEST_IMAGES = 16
_FALSE_ALARM = 1e-9  # The chance that correct noise is called too small anywhere.

Place = tuple[str, ChannelKey]  # A party, and one of its channels.


@dataclass(frozen=True)
class Trial:
    """Each party's dataset, and the units that take turns at being its sample."""

    datasets: Mapping[str, AuditData]
    turns: Mapping[str, Numbers]


@dataclass(frozen=True)
class Findings:
    """``reaches`` has one for each use. ``shortfalls`` has the noise over the planned, where it is too small.

    ``leak`` names the first thing that differed between the trainings.
    """

    reaches: Mapping[Place, Sequence[float]] = field(default_factory=dict)
    shortfalls: Mapping[Place, float] = field(default_factory=dict)
    leak: str | None = None

    def longest(self) -> tuple[float, str]:
        """The largest reach, and its mechanism."""
        return max((max(reaches), channel_key[0]) for (_, channel_key), reaches in self.reaches.items())


class _SingleUnitHooks(Hooks):
    def __init__(self, turns: Mapping[str, Numbers]) -> None:
        self._turns = turns
        self._uses: Counter[tuple[str, str]] = Counter()
        self.reaches: dict[Place, list[float]] = defaultdict(list)
        self._bounds: dict[Place, float] = {}
        self._entrusted: list[Place] = []
        self._noise: dict[Place, tuple[float, int]] = {}  # The sum of its squares over the bound's, and their count.
        self.outputs: list[tuple[str, object, torch.Tensor]] = []

    def drawn(self, party: str, mechanism: Mechanism, units: torch.Tensor) -> torch.Tensor:
        turns, use = self._turns[party], self._uses[party, mechanism.name]
        self._uses[party, mechanism.name] += 1
        return torch.tensor([turns[use % len(turns)]])

    def summed(self, party: str, channel_key: ChannelKey, clipped: ClippedSum) -> None:
        reach = float(clipped.vector.cpu().double().norm()) / clipped.bound
        self.reaches[party, channel_key].append(reach if math.isfinite(reach) else math.inf)
        self._bounds[party, channel_key] = clipped.bound
        clipped.vector.zero_()

    def released(self, party: str, channel_key: ChannelKey, noisy_sum: torch.Tensor) -> None:
        squares, count = self._noise.get((party, channel_key), (0.0, 0))
        length = float(noisy_sum.cpu().double().norm()) / self._bounds[party, channel_key]
        self._noise[party, channel_key] = squares + length**2, count + noisy_sum.numel()

    def entrusted(self, party: str, channel_key: ChannelKey) -> None:
        self._entrusted.append((party, channel_key))

    def aggregated(self, roster: Mapping[str, Contributor], noisy_sum: torch.Tensor) -> None:
        for party, channel_key in self._entrusted:
            self.released(party, channel_key, noisy_sum / roster[party].weight)
        self._entrusted.clear()

    def unmasked(self, party: str, channel_key: ChannelKey, honest: Sequence[str], noisy_sum: torch.Tensor) -> None:
        self.released(party, channel_key, noisy_sum)
        self.record(f"the sum that '{party}' masked", {"sum": noisy_sum}, {})

    def shortfalls(self, plans: Mapping[str, Plan]) -> dict[Place, float]:
        """The squares of correct noise, over its variance, have a chi-squared sum."""
        found = {}
        for (party, (name, channel)), (squares, count) in self._noise.items():
            ratio = math.sqrt(squares / count) / plans[party][name].channel(channel).noise_multiplier
            if stats.chi2.cdf(count * (ratio * (1 + ROUNDING)) ** 2, count) < _FALSE_ALARM / len(self._noise):
                found[party, (name, channel)] = ratio
        return found

    def sent(self, party: str, tensors: Mapping[str, torch.Tensor], fields: Mapping[str, object]) -> None:
        self.record(f"a reply of '{party}'", tensors, fields)

    def record(self, what: str, tensors: Mapping[str, torch.Tensor], fields: Mapping[str, object]) -> None:
        """Keep a tensor as its norm and a projection, since all replies together may not fit in memory."""
        sketches = [torch.zeros(2, dtype=torch.float64)]
        for tensor in tensors.values():
            flat = tensor.detach().cpu().double().flatten().nan_to_num(0.0, 0.0, 0.0)
            sketches.append(torch.stack([flat.norm(), flat @ torch.arange(len(flat), dtype=flat.dtype).cos()]))
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.outputs.append((what, (shapes, dict(fields)), torch.stack(sketches)))


def rehearse(subject: Subject, trials: tuple[Trial, Trial], images: Mapping[str, ImageSet], seed: int) -> Findings:
    """Each party's model is compared on a few of its ``images``."""
    first, second = (_SingleUnitHooks(trial.turns) for trial in trials)
    for trial, hooks in zip(trials, (first, second), strict=True):
        model = subject.train(trial.datasets, hooks, seed)
        for party, own in images.items():
            logits = model(party, own.subset(np.arange(min(len(own), TEST_IMAGES))))
            hooks.record(f"the model of '{party}'", {"logits": logits}, {})
        del model  # It may hold scratch files, whose room the next training needs.
    reaches = {
        key: [max(pair) for pair in zip(ones, second.reaches[key], strict=False)] or ones
        for key, ones in first.reaches.items()
    }
    return Findings(reaches, first.shortfalls(subject.plans), _first_difference(first, second))


def _first_difference(first: _SingleUnitHooks, second: _SingleUnitHooks) -> str | None:
    for (what, form, sketch), (_, other_form, other) in zip(first.outputs, second.outputs, strict=True):
        if form != other_form or ((sketch - other).abs() > ROUNDING * sketch[:, :1]).any():
            return what
    return None
