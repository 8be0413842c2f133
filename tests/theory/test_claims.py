"""What docs/langevin.md derives, against simulation."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from hushtune.options.langevin import LangevinOptions
from hushtune.theory import distortion, losses
from hushtune.theory.approximation import Logistic, comparison_equations, probing_time_bound
from hushtune.theory.assumptions import Features, check_assumptions
from hushtune.theory.diffusion import simulate
from hushtune.theory.network import Problem, alignment_rate
from hushtune.theory.synthetic import Setting, make_problem

seeds = st.integers(0, 2**32 - 1)


def setting(**options):
    return Setting(LangevinOptions(**options))


@given(seeds, st.integers(2, 30), st.integers(5, 20), st.integers(1, 8), st.floats(0.3, 0.99))
def test_synthetic_problems_meet_the_assumptions(seed, examples, dimension, neurons, mu):
    problem = make_problem(examples, dimension, neurons, mu, np.random.default_rng(seed))
    check = check_assumptions(Features(problem.inputs, problem.labels, problem.weights))
    assert check["holds"] and check["data"]["mu"] >= mu - 1e-12
    assert check["neurons"]["whole_class"] == neurons


@given(seeds, st.sampled_from(["relu", "linear"]), st.sampled_from([None, 0.1]))
def test_a_neuron_distorts_exactly_when_its_head_has_the_wrong_sign(seed, network, max_grad_norm):
    case = setting(seed=seed, network=network, paths=50, head_scale=2)
    problem, heads = case.problem(), case.heads()
    falling = alignment_rate(problem, problem.start(heads), max_grad_norm) < 0
    assert (falling == (problem.neuron_classes[:, None] * heads < 0)).all()


def test_distortion_is_as_frequent_as_predicted_and_vanishes_after_probing():
    rows = distortion.frequency_study(setting(paths=300, step_size=0.1))["rows"]
    assert [(row["clipped"], row["neurons"]) for row in rows] == [
        (clipped, neurons) for clipped in (False, True) for neurons in range(1, 9)
    ]
    for row in rows:
        assert row["low"] <= 1 - 2.0 ** -row["neurons"] <= row["high"] < row["low"] + 0.06
        assert row["after_probing"] == 0


def test_without_headroom_a_head_of_the_right_sign_can_distort():
    inputs, weights = np.array([[1, 0.5], [1, -0.5], [-1, 0]]), np.array([[1, 0.01], [1, -1]])
    problem = Problem(inputs, np.array([1.0, 1, -1]), weights, np.ones(2))
    assert check_assumptions(Features(inputs, problem.labels, weights))["holds"]
    assert distortion.distorts(problem, problem.start(np.ones((2, 1))))[0]


def test_simultaneous_intervals_are_wider_than_single_ones():
    assert distortion.simultaneous_interval(50, 100, 1) == pytest.approx((0.3983, 0.6017), abs=1e-4)
    assert distortion.simultaneous_interval(0, 100, 10)[1] == pytest.approx(1 - 0.0025**0.01)


@pytest.mark.parametrize("network", ["relu", "linear"])
def test_the_probe_corrects_every_sign_within_its_bound(network):
    case = setting(paths=200, network=network, head_scale=0.3)
    problem, heads = case.problem(), case.heads()
    bounds = probing_time_bound(problem, heads)
    assert (bounds < 3).mean() > 0.5
    for moment in simulate(problem, heads, case.dynamics(sigma=0, lp_share=1, time=3), case.rng("noise")):
        wrong = (problem.neuron_classes[:, None] * moment.parameters.head < 0).any(axis=0)
        assert not wrong[bounds < moment.time].any()


def test_noise_delays_the_probe_and_brings_distortion_back():
    noiseless, noisy = distortion.probing_study(setting(paths=500, sigmas=0.3, time=8))["rows"]
    assert noiseless["time_needed"] < noisy["time_needed"]
    assert noiseless["final"] == 0 and noisy["final"] > noisy["lowest"] + 0.02


def test_a_larger_head_distorts_for_longer_and_a_larger_step_for_fewer_steps():
    rows = distortion.duration_study(setting(paths=200, head_scale=0.2, sigmas=0.1))["rows"]
    durations = [row["duration"] for row in rows if row["varied"] == "head_scale"]
    steps = [row["steps"] for row in rows if row["varied"] == "step_size"]
    assert (np.diff(durations) > 0).all() and (np.diff(steps) < 0).all()


def test_probing_first_removes_the_dip_in_alignment():
    full, two_phase = distortion.alignment_study(setting(paths=100, time=8))["curves"][:2]
    assert min(full["wrong"]) < full["wrong"][0] - 0.1
    assert min(two_phase["wrong"]) > two_phase["wrong"][0] - 1e-3


@pytest.mark.parametrize(("a", "b"), [(2.0, 0.5), (2.0, 0.0), (0.0, 0.5)])
def test_the_logistic_solution(a, b):
    solved = solve_ivp(lambda _, loss: -a * loss**2 + b * loss, (0, 3), [4.0], rtol=1e-9, atol=1e-12)
    assert Logistic(a, b).advance(4.0, 3) == pytest.approx(solved.y[0, -1])


@given(seeds, st.floats(0, 3))
def test_the_comparison_equations_enclose_the_closed_one(seed, offset):
    rng = np.random.default_rng(seed)
    gradients = rng.normal(size=(4, 3)) + offset
    products = gradients @ gradients.T
    below, above = comparison_equations(products, np.array([1, -1, 1, -1]), 0.7)
    for each in rng.exponential(size=(50, 4)) ** 3:
        slope, loss = -each @ products @ each + 0.7**2 * products.diagonal() @ each, each.sum()
        assert -below.a * loss**2 + below.b * loss <= slope <= -above.a * loss**2 + above.b * loss


@pytest.fixture(scope="module")
def loss_study():
    return losses.loss_study(setting(paths=200, time=12, sigma=0.4, seed=1))


def test_the_closed_equation_keeps_its_bounds_and_the_diffusion_does_not(loss_study):
    curves = [curve for curve in loss_study["curves"] if not curve["clipped"]]
    assert len(curves) == 6
    for curve in curves:
        assert (curve["lower"] <= curve["closed"]).all() and (curve["closed"] <= curve["upper"]).all()
        assert curve["limits"][0] <= curve["closed"][-1] <= curve["limits"][1]
        if curve["lp_share"] == 1:
            assert (curve["mean"] <= curve["upper"] * (1 + 1e-12)).all()
        else:
            assert curve["simulation_ends"] == "below"


def test_imbalance_follows_its_exact_law(loss_study):
    rates = [curve["imbalance_rate"] for curve in loss_study["curves"] if curve["lp_share"] == 0]
    assert len(rates) == 4
    for rate in rates:
        assert abs(rate["mean"] - 2 * 0.4**2 * (1 - 6)) < 4 * rate["standard_error"] < 0.25


def test_one_examples_loss_keeps_falling_where_the_closed_equation_settles():
    one = losses.one_example(4000, np.random.default_rng(0))
    assert one["closed"] == pytest.approx(0.5)
    assert abs(one["mean"] - math.sqrt(0.5 / (200 * math.pi))) < 4 * one["standard_error"] < 0.01


def test_the_approximations_error_grows_with_the_noise():
    rows = losses.error_study(setting(paths=300, time=5, sigmas=(0.02, 0.3)))["rows"]
    for quiet, loud in (rows[:2], rows[2:]):
        assert abs(quiet["closed_error"]) < 0.02 * quiet["mean"] < loud["closed_error"]
        assert loud["distance"] / quiet["distance"] == pytest.approx(15, rel=0.1)
    assert all(row["distance"] < row["brownian"] for row in rows[:2])
