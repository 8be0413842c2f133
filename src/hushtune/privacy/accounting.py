"""From mechanisms to epsilon, by dp-accounting's privacy loss distributions (PLDs).

Every rounding is pessimistic, so a result is an upper bound on any grid. Zeroing a unit out is accounted as
adding or removing it, in the worse direction. Only Gaussian events are used.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import dp_accounting
import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld import privacy_loss_distribution as pld
from numpy.typing import ArrayLike, NDArray
from scipy import special

from hushtune.privacy.plan import Mechanism, Plan

GRID_OVER_EPSILON = 1e-4
SMALLEST_DELTA = 1e-12  # Below this, rounding in the PLD's Fourier transforms would decide the answer.
_MOST_POINTS = 1e6
_Events = tuple[tuple[float, float, int], ...]  # (sample rate, noise multiplier, count)


@dataclass(frozen=True)
class Profile:
    """The smallest delta at each epsilon: one Gaussian of sensitivity ``mu`` over unit noise, or a PLD."""

    mu: float = 0.0
    distribution: Any = None

    def deltas(self, epsilons: ArrayLike) -> NDArray[np.float64]:
        """At increasing epsilons."""
        points = np.atleast_1d(np.asarray(epsilons, dtype=np.float64))
        if self.distribution is not None:
            wanted = float(points[0]) if len(points) == 1 else points
            return np.atleast_1d(self.distribution.get_delta_for_epsilon(wanted))
        if self.mu == 0:
            return np.maximum(0.0, -np.expm1(np.minimum(points, 0.0)))
        first = special.ndtr(self.mu / 2 - points / self.mu)
        return np.maximum(0.0, first - np.exp(points + special.log_ndtr(-self.mu / 2 - points / self.mu)))

    def delta(self, epsilon: float) -> float:
        return float(self.deltas(epsilon)[0])

    def epsilon(self, delta: float) -> float:
        return self.crossing(delta, 0.0)

    def crossing(self, offset: float, slope: float) -> float:
        """The smallest epsilon whose delta is at most ``offset + slope × epsilon``, from above."""
        low, high = 0.0, 1.0
        if self.delta(0.0) <= offset:
            return 0.0
        while self.delta(high) > offset + slope * high:
            low, high = high, 2 * high
            if high > 1e12:
                return math.inf
        while high - low > 1e-9 * high:
            middle = (low + high) / 2
            low, high = (middle, high) if self.delta(middle) > offset + slope * middle else (low, middle)
        return high


def _events(mechanisms: Iterable[Mechanism]) -> _Events:
    """Equal mechanisms merge by adding counts, and all full-batch ones into a single Gaussian."""
    counts: dict[tuple[float, float], int] = {}
    for mechanism in mechanisms:
        key = (mechanism.sample_rate, mechanism.noise_multiplier)
        counts[key] = counts.get(key, 0) + mechanism.count
    if any(multiplier == 0 for _, multiplier in counts):
        raise ValueError("a mechanism without noise has no epsilon")
    sampled = sorted((q, z, count) for (q, z), count in counts.items() if q < 1)
    precision = sum(count / z**2 for (q, z), count in counts.items() if q == 1)
    return tuple(sampled + ([(1.0, precision**-0.5, 1)] if precision else []))


def renyi_epsilon(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """A quick and looser bound, which tells how large a PLD would be."""
    return _renyi_epsilon(_events(mechanisms), delta)


def _renyi_epsilon(events: _Events, delta: float) -> float:
    accountant = dp_accounting.rdp.RdpAccountant([2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024])
    for rate, multiplier, count in events:
        gaussian = dp_accounting.GaussianDpEvent(multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), count)
    return float(accountant.get_epsilon(delta))


def _usable_grid(events: _Events, grid: float) -> float:
    """Coarsen a grid on which the PLD wouldn't fit in memory."""
    widest = max((10 + 1 / multiplier) / multiplier for _, multiplier, _ in events)
    return max(grid, max(widest, _renyi_epsilon(events, 1e-5)) / _MOST_POINTS)


def _distribution(events: _Events, grid: float) -> Any:
    parts = []
    for rate, multiplier, count in events:
        once = pld.from_gaussian_mechanism(multiplier, sampling_prob=rate, value_discretization_interval=grid)
        parts.append(once.self_compose(count) if count > 1 else once)
    return reduce(lambda first, second: first.compose(second), parts)


@lru_cache(maxsize=16)
def _profile(events: _Events, grid: float) -> Profile:
    if all(rate == 1 for rate, _, _ in events):
        return Profile(mu=1 / events[0][1] if events else 0.0)
    return Profile(distribution=_distribution(events, _usable_grid(events, grid)))


def profile(mechanisms: Iterable[Mechanism], grid: float) -> Profile:
    return _profile(_events(mechanisms), grid)


@lru_cache(maxsize=4096)
def _epsilon(events: _Events, delta: float, grid: float) -> float:
    return _profile(events, grid).epsilon(delta)


def epsilon(mechanisms: Iterable[Mechanism], delta: float, grid: float) -> float:
    return _epsilon(_events(mechanisms), delta, grid)


def profiles(runs: Sequence[Sequence[Plan]]) -> Iterable[Profile]:
    """Profiles whose worst covers any unit, for runs planned together, each with one party holding the unit.

    A unit may sit at a different party in each run. So a run of unlike parties enters by their envelope,
    the largest delta at each epsilon, which dominates them all.
    """
    choices = [sorted({_events(plan.mechanisms) for plan in run}) for run in runs]
    grid = sum(max(plan.grid for plan in run) ** 2 for run in runs) ** 0.5
    if len(choices) == 1:
        return (_profile(events, grid) for events in choices[0])
    fixed: list[Mechanism] = []
    unlike: Counter[tuple[_Events, ...]] = Counter()
    for parties in choices:
        if len(parties) > 1 and any(rate < 1 for events in parties for rate, _, _ in events):
            unlike[tuple(parties)] += 1
        else:  # Of Gaussians, the one with least noise dominates.
            fixed += [Mechanism("", *event) for event in min(filter(None, parties), default=())]
    if not unlike:
        return [profile(fixed, grid)]
    everything = [events for parties in unlike for events in parties] + [_events(fixed)]
    grid = max(_usable_grid(events, grid) for events in everything if events)
    parts = [_envelope(parties, grid).self_compose(count) for parties, count in unlike.items()]
    parts += [_distribution(_events(fixed), grid)] if fixed else []
    return [Profile(distribution=reduce(lambda first, second: first.compose(second), parts))]


def _envelope(parties: Sequence[_Events], grid: float) -> Any:
    reach = math.ceil(max(_renyi_epsilon(events, 1e-14) for events in parties) / grid) + 1
    points = np.arange(-reach, reach + 1) * grid
    deltas = reduce(np.maximum, (_profile(events, grid).deltas(points) for events in parties))
    deltas = np.maximum.accumulate(np.clip(deltas, 0, 1)[::-1])[::-1]
    return pld.PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, -reach, reach, deltas)
    )


def joint_epsilon(runs: Sequence[Sequence[Plan]], delta: float) -> float:
    return _joint_epsilon(tuple(frozenset(run) for run in runs), delta)


@lru_cache(maxsize=64)
def _joint_epsilon(runs: tuple[frozenset[Plan], ...], delta: float) -> float:
    return max(each.epsilon(delta) for each in profiles([list(run) for run in runs]))
