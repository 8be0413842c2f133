"""A lower bound that is too high would be a false alarm, so these test validity first, and power second."""

import math

import numpy as np
import pytest
from dp_accounting import gaussian_mechanism
from scipy import special, stats

from hushtune.auditing import bounds, roc
from hushtune.auditing.bounds import Tally
from hushtune.privacy.calibration import Request, make_plan

DELTA = 1e-5


def most_false_alarms(trials):
    """Five in a hundred, and what sampling error adds 999 times in 1,000."""
    return stats.binom.ppf(0.999, trials, bounds.SIGNIFICANCE)


def least_rejected(canaries, guesses, rejects):
    return next((right for right in range(guesses + 1) if rejects(Tally(canaries, guesses, right))), guesses + 1)


def test_the_binomial_test_gives_the_figures_of_its_paper():
    assert bounds.binomial_p_value(Tally(100, 100, 75), math.log(3), 0) == pytest.approx(0.553, abs=1e-3)
    assert bounds.binomial_p_value(Tally(100, 100, 75), 0.702, 0) == pytest.approx(0.05, abs=1e-3)
    assert bounds.binomial_p_value(Tally(1000, 100, 75), 0.673, 1e-4) == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize("epsilon", [0.1, 1, 4])
@pytest.mark.parametrize(("canaries", "guesses"), [(30, 30), (400, 400), (2000, 100)])
@pytest.mark.parametrize("delta", [1e-9, 1e-3])
def test_the_curve_test_is_valid_against_the_best_private_mechanism(epsilon, canaries, guesses, delta):
    """It tells the truth with probability delta and else answers by randomised response. This is exact."""
    curve = bounds.pair_curve(epsilon, delta)
    needed = least_rejected(canaries, guesses, lambda result: bounds.rejects_curve(result, curve, 0.05))
    told = np.arange(guesses + 1)  # The attacker guesses first where it was told.
    chances = np.append(stats.binom.pmf(told[:-1], canaries, delta), stats.binom.sf(guesses - 1, canaries, delta))
    assert chances @ stats.binom.sf(needed - told - 1, guesses - told, special.expit(epsilon)) <= 0.05


def test_the_curve_test_allows_for_a_mechanism_that_tells_everything_at_once():
    delta, curve = 0.04, bounds.pair_curve(1.0, 0.04)
    needed = least_rejected(200, 200, lambda result: bounds.rejects_curve(result, curve, 0.05))
    assert needed <= 200 and delta + (1 - delta) * stats.binom.sf(needed - 1, 200, special.expit(1)) <= 0.05


def randomised_response(generator, coins):
    return np.where(coins ^ (generator.random(len(coins)) > special.expit(1)), 1.0, -1.0) * generator.random(len(coins))


def test_the_bound_is_rarely_above_the_epsilon_of_randomised_response():
    """Every number of guesses is then on the edge, so trying them all without correction would fail this."""
    generator, trials, alarms, close = np.random.default_rng(0), 600, 0, 0
    for _ in range(trials):
        coins = generator.random(900) < 0.5
        results = bounds.tally(randomised_response(generator, coins), coins)
        alarms += bounds.refutes(results, 1.0, 1e-9, bounds.pair_curve(1.0, 1e-9), bounds.SIGNIFICANCE)
        close += bounds.refutes(results, 0.7, 1e-9, bounds.pair_curve(0.7, 1e-9), bounds.SIGNIFICANCE)
    assert alarms <= most_false_alarms(trials) and close > 0.8 * trials


@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_correct_plan_is_rarely_refuted_by_the_best_attack(batch_size):
    plan = make_plan([Request("steps", 5, batch_size)], 1000, 4.0)
    rate, noise = plan["steps"].sample_rate, plan["steps"].noise_multiplier
    curve, generator, trials = bounds.profile_curve(*roc.promises([plan])), np.random.default_rng(1), 150

    def refuted(actual_noise):
        coins = generator.random(1000) < 0.5
        seen = coins * (generator.random((5, 1000)) < rate) + actual_noise * generator.normal(size=(5, 1000))
        scores = np.log(1 - rate + rate * np.exp((seen - 0.5) / noise**2)).sum(0)
        return bounds.refutes(bounds.tally(scores, coins), plan.epsilon, plan.delta, curve, bounds.SIGNIFICANCE)

    assert sum(refuted(noise) for _ in range(trials)) <= most_false_alarms(trials)
    assert refuted(noise / 4)


def test_on_a_gaussian_mechanism_the_bounds_come_in_order():
    generator = np.random.default_rng(2)
    coins = generator.random(30_000) < 0.5
    results = bounds.tally(
        coins + gaussian_mechanism.get_sigma_gaussian(4, DELTA) * generator.normal(size=30_000), coins
    )
    assert 1.6 < bounds.lower_bound(results, DELTA)[0] < bounds.lower_bound(results, DELTA, gaussian=True)[0] < 4


@pytest.mark.parametrize("score", [0.0, math.nan, math.inf])
def test_scores_that_say_nothing_give_no_bound(score):
    coins = np.random.default_rng(3).random(500) < 0.5
    assert bounds.lower_bound(bounds.tally(np.full(500, score), coins), DELTA)[0] == 0


@pytest.mark.parametrize("epsilon", [1, 4, 8])
def test_the_canaries_that_are_said_to_be_needed_are_enough_and_not_many_more(epsilon):
    needed = bounds.canaries_needed(epsilon, DELTA, 0.025)
    assert bounds.ceiling(int(0.8 * needed), DELTA, 0.025) < epsilon <= bounds.ceiling(needed, DELTA, 0.025)
    assert bounds.canaries_needed(1e4, DELTA, 0.025) is None
