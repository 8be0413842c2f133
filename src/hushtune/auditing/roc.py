"""An attack's figures with 95% intervals, and the most that a guarantee allows of each."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from hushtune.privacy import accounting
from hushtune.privacy.attack import best_true_positive_rate
from hushtune.privacy.plan import Plan

Floats = NDArray[np.float64]

LOW_RATES = (0.001, 0.01)
# The false-positive rates at which curves are stored.
RATES = np.unique(np.round(np.concatenate([np.geomspace(1e-4, 0.1, 31), np.linspace(0.1, 1, 37)]), 8))
_DOUBT = 0.05
_LARGEST_EPSILON = 50.0


def _estimate(value: float, low: float, high: float) -> dict[str, float]:
    return {"value": float(value), "low": max(float(low), 0.0), "high": min(float(high), 1.0)}


def _interval(hits: int, trials: int, doubt: float) -> tuple[float, float]:
    """Clopper and Pearson's."""
    low, high = stats.binomtest(hits, trials).proportion_ci(1 - doubt)
    return low, high


def _auc(inside: Floats, outside: Floats) -> dict[str, float]:
    """With DeLong's variance."""
    ranks = stats.rankdata(np.concatenate([inside, outside]))
    beaten = (ranks[: len(inside)] - stats.rankdata(inside)) / len(outside)
    beating = (ranks[len(inside) :] - stats.rankdata(outside)) / len(inside)
    spread = stats.norm.isf(_DOUBT / 2) * math.sqrt(beaten.var() / len(inside) + beating.var() / len(outside))
    return _estimate(beaten.mean(), beaten.mean() - spread, beaten.mean() + spread)


def _caught(inside: Floats, falling: Floats, false_positives: int) -> int:
    """The members above the lowest threshold that flags so many of the others, whose scores are ``falling``."""
    return int((inside > falling[false_positives]).sum()) if false_positives < len(falling) else len(inside)


def _true_positive_rate(inside: Floats, falling: Floats, rate: float) -> dict[str, float]:
    """The threshold is estimated too, and at a low rate from few scores, so it takes half of the doubt."""
    fewest, most = (int(count) for count in stats.binom.interval(1 - _DOUBT / 2, len(falling), rate))
    low = _interval(_caught(inside, falling, fewest - 1), len(inside), _DOUBT / 2)[0] if fewest else 0.0
    high = _interval(int((inside >= falling[min(most, len(falling) - 1)]).sum()), len(inside), _DOUBT / 2)[1]
    return _estimate(_caught(inside, falling, int(rate * len(falling))) / len(inside), low, high)


def figures(scores: Floats, members: NDArray[np.bool_]) -> dict[str, Any]:
    """Higher scores say "member". Accuracy is that of saying so of the upper half."""
    scores = np.nan_to_num(scores)
    inside, falling = scores[members], -np.sort(-scores[~members])
    right = int(((scores > np.median(scores)) == members).sum())
    return {
        "auc": _auc(inside, falling),
        "accuracy": _estimate(right / len(scores), *_interval(right, len(scores), _DOUBT)),
        "true_positive_rate": {str(rate): _true_positive_rate(inside, falling, rate) for rate in LOW_RATES},
        "curve": [_caught(inside, falling, int(rate * len(falling))) / len(inside) for rate in RATES],
    }


def promises(plans: Iterable[Plan]) -> tuple[Floats, Floats]:
    """Epsilons, and for each a delta that the mechanisms of every one of the plans meet."""
    distinct = {(plan.mechanisms, plan.grid): plan.epsilon for plan in plans}
    epsilons = np.linspace(0, min(1.5 * max(distinct.values()), _LARGEST_EPSILON), 100)
    return epsilons, np.max([accounting.profile(*key).deltas(epsilons) for key in distinct], axis=0)


def allowed(plans: Iterable[Plan]) -> dict[str, Any]:
    """The figures of the best attack that the plans leave possible."""
    pairs = list(zip(*promises(plans), strict=True))

    def best(rates: Floats) -> Floats:
        return np.min([best_true_positive_rate(rates, *pair) for pair in pairs], axis=0)

    return {
        "auc": float(best(np.linspace(0.0005, 0.9995, 1000)).mean()),
        "accuracy": float((1 + pairs[0][1]) / 2),
        "true_positive_rate": dict(zip(map(str, LOW_RATES), best(np.array(LOW_RATES)).tolist(), strict=True)),
        "curve": best(RATES).tolist(),
    }
