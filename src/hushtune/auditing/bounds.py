"""From guesses about coin flips to a lower bound on epsilon, with one training run.

Each canary is included by a fair coin of its own. A private mechanism limits how many of a fixed number of
guesses can be right, so too many right guesses reject a claim. The lower bound is the largest epsilon rejected.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from dp_accounting import gaussian_mechanism
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

SIGNIFICANCE = 0.05
_FEWEST_GUESSES = 30
_LADDER_STEP = 3
_PRECISION = 1e-3

# A trade-off curve: the least false-positive rate at which a test can reach a true-positive rate.
Curve = Callable[[float], float]


@dataclass(frozen=True)
class Tally:
    canaries: int
    guesses: int
    right: int


def ladder(canaries: int) -> list[int]:
    """The numbers of guesses to try. They are fixed before any score is seen."""
    rungs = [canaries]
    while rungs[-1] // _LADDER_STEP >= _FEWEST_GUESSES:
        rungs.append(rungs[-1] // _LADDER_STEP)
    return rungs


def tally(scores: ArrayLike, included: ArrayLike) -> list[Tally]:
    """Guess "in" above the median score and "out" below it, the most extreme scores first.

    Ties go by position, so the order of the canaries must not depend on their coins.
    """
    values = np.nan_to_num(np.asarray(scores, np.float64), posinf=1e300, neginf=-1e300)
    values = values - np.median(values)
    order = np.argsort(-np.abs(values), kind="stable")
    right = np.cumsum((values > 0)[order] == np.asarray(included, bool)[order])
    return [Tally(len(values), guesses, int(right[guesses - 1])) for guesses in ladder(len(values))]


def binomial_p_value(result: Tally, epsilon: float, delta: float) -> float:
    """Steinke, Nasr and Jagielski (2023): no better than randomised response, but for a term in delta."""
    tails = stats.binom.sf(np.arange(result.right - 1, -2, -1), result.guesses, special.expit(epsilon))
    slope = np.max((tails[1:] - tails[0]) / np.arange(1, result.right + 1), initial=0.0)
    return float(min(tails[0] + 2 * result.canaries * delta * slope, 1.0))


def rejects_curve(result: Tally, curve: Curve, significance: float) -> bool:
    """Mahloujifar, Melis and Chaudhuri (2024). Suppose that so good a result had probability ``significance``.

    Flipping the coin of a right guess gives a result with one fewer, and the curve says how likely that must
    then be, and so on downwards. ``hits`` and ``misses`` are the least chances that a given canary is guessed
    rightly and wrongly. If they add up to more than the chance that it is guessed at all, the curve is false.
    """
    hits = significance * result.right / result.canaries
    misses = significance * (result.guesses - result.right) / result.canaries
    for right in range(result.right - 1, -1, -1):
        more = curve(hits) - misses
        if more <= 0:
            break
        hits, misses = hits + more * right / (result.guesses - right), misses + more
        if hits + misses > result.guesses / result.canaries:
            return True
    return False


def pair_curve(epsilon: float, delta: float) -> Curve:
    """All that one (epsilon, delta) promises."""
    odds = math.exp(min(epsilon, 700.0))
    return lambda rate: max((rate - delta) / odds, 1 - delta - odds * (1 - rate))


def profile_curve(epsilons: NDArray[np.float64], deltas: NDArray[np.float64]) -> Curve:
    """What several pairs promise together."""
    odds = np.exp(epsilons)
    return lambda rate: float(np.maximum((rate - deltas) / odds, 1 - deltas - odds * (1 - rate)).max())


def gaussian_curve(epsilon: float, delta: float) -> Curve:
    """That of the one Gaussian mechanism which is exactly (epsilon, delta)-private."""
    shift = 1 / gaussian_mechanism.get_sigma_gaussian(epsilon, delta)
    return lambda rate: float(special.ndtr(special.ndtri(rate) - shift))


def _rejects_pair(delta: float, result: Tally, significance: float, epsilon: float) -> bool:
    # Each test rejects from some number of right guesses up, so to take either is to take one of the two.
    return (
        rejects_curve(result, pair_curve(epsilon, delta), significance)
        or binomial_p_value(result, epsilon, delta) <= significance
    )


def _rejects_gaussian(delta: float, result: Tally, significance: float, epsilon: float) -> bool:
    return rejects_curve(result, gaussian_curve(epsilon, delta), significance)


def lower_bound(
    results: Sequence[Tally], delta: float, significance: float = SIGNIFICANCE, gaussian: bool = False
) -> tuple[float, Tally]:
    """The results' best bound, rounded down to 0.01, and the one that gave it. They share ``significance``.

    It assumes nothing about the mechanism, unless ``gaussian``: then its trade-off curve must be a Gaussian's.
    """
    best, source = 0.0, results[0]
    for result in results:
        rejects = partial(_rejects_gaussian if gaussian else _rejects_pair, delta, result, significance / len(results))
        low = best + _PRECISION
        if not rejects(low):
            continue
        high = low + 1
        while rejects(high):
            low, high = high, 2 * high
        while high - low > _PRECISION:
            middle = (low + high) / 2
            low, high = (middle, high) if rejects(middle) else (low, middle)
        best, source = low, result
    return math.floor(100 * best) / 100, source


def refutes(results: Sequence[Tally], epsilon: float, delta: float, curve: Curve, significance: float) -> bool:
    """Whether the results reject a claim of both (epsilon, delta) and ``curve``. They share ``significance``."""
    share = significance / len(results)
    return any(rejects_curve(r, curve, share) or _rejects_pair(delta, r, share, epsilon) for r in results)


def ceiling(canaries: int, delta: float, significance: float) -> float:
    """The bound if every guess were right."""
    return lower_bound([Tally(canaries, rung, rung) for rung in ladder(canaries)], delta, significance)[0]


def canaries_needed(epsilon: float, delta: float, significance: float) -> int | None:
    """About the fewest whose ceiling is above ``epsilon``, or None if a million aren't enough."""
    count = 4
    while count <= 1_000_000:
        share = significance / len(ladder(count))
        possible = special.expit(epsilon) ** count <= share  # No test rejects what randomised response would do.
        if possible and _rejects_pair(delta, Tally(count, count, count), share, epsilon):
            return count
        count += max(1, count // 10)
    return None
