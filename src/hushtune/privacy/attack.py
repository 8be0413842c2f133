"""What a guarantee leaves to the best possible membership attack."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hushtune.privacy.accounting import Profile


def best_true_positive_rate(false_positive_rates: ArrayLike, epsilon: float, delta: float) -> NDArray[np.float64]:
    """The most that one (epsilon, delta) allows: TPR ≤ e^ε·FPR + δ, and the same with the roles swapped."""
    rates, odds = np.asarray(false_positive_rates, dtype=np.float64), np.exp(min(epsilon, 700.0))
    return np.minimum(np.minimum(odds * rates + delta, 1 - (1 - delta - rates) / odds), 1.0)


def trade_off(profile: Profile, false_positive_rates: ArrayLike) -> NDArray[np.float64]:
    """The tighter curve of a whole plan, which holds every (epsilon, delta) of its profile at once."""
    epsilons = np.linspace(0, min(profile.epsilon(1e-9), 700.0), 400)
    pairs = zip(epsilons, profile.deltas(epsilons), strict=True)
    return np.min([best_true_positive_rate(false_positive_rates, *pair) for pair in pairs], axis=0)
