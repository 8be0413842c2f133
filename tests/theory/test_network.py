"""The vectorised network and stepper, against autograd on one example at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hushtune.errors import OptionError
from hushtune.theory.diffusion import Dynamics, final, simulate
from hushtune.theory.network import Parameters, Problem, alignment, alignment_rate, drift, kernel

EXAMPLES, DIMENSION, NEURONS, PATHS = 5, 3, 4, 3


def arbitrary(linear=False, shared=False):
    """Nothing here meets the assumptions, or has unit norm."""
    rng = np.random.default_rng(1)
    problem = Problem(
        rng.normal(size=(EXAMPLES, DIMENSION)),
        np.array([1.0, -1, 1, 1, -1]),
        rng.normal(size=(NEURONS, DIMENSION)),
        np.array([1.0, -1, -1, 1]),
        linear,
    )
    heads = 0.4 * rng.normal(size=(NEURONS, PATHS))
    own = Parameters(heads, rng.normal(size=(NEURONS, DIMENSION, PATHS)))
    return problem, problem.start(heads) if shared else own


def loss_of(problem, parameters, path, probing):
    """One path's trained parameters as a vector, and the examples' losses as a function of it."""
    head = torch.tensor(parameters.head[:, path])
    frozen = torch.tensor(parameters.weights[:, :, path % parameters.weights.shape[2]])

    def losses(vector):
        weights = frozen if probing else vector[NEURONS:].reshape(frozen.shape)
        hidden = torch.tensor(problem.inputs) @ weights.T
        outputs = (hidden if problem.linear else hidden.relu()) @ vector[:NEURONS]
        return torch.exp(-torch.tensor(problem.labels) * outputs)

    return head if probing else torch.cat([head, frozen.ravel()]), losses


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("max_grad_norm", [None, 1.5])
@pytest.mark.parametrize("probing", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_drift_is_the_sum_of_clipped_gradients(linear, probing, max_grad_norm, shared):
    problem, parameters = arbitrary(linear, shared)
    pull = drift(problem, parameters, probing, max_grad_norm)
    for path in range(PATHS):
        vector, losses = loss_of(problem, parameters, path, probing)
        gradients = torch.autograd.functional.jacobian(losses, vector)
        if max_grad_norm:
            gradients *= (max_grad_norm / gradients.norm(dim=1, keepdim=True)).clamp(max=1)
        ours = pull.head[:, path] if probing else np.append(pull.head[:, path], pull.weights[:, :, path])
        np.testing.assert_allclose(ours, -gradients.sum(dim=0), atol=1e-12)
        np.testing.assert_allclose(pull.losses[:, path], losses(vector))


@pytest.mark.parametrize("probing", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_the_kernel_gives_both_terms_of_itos_formula(linear, probing):
    problem, parameters = arbitrary(linear)
    vector, losses = loss_of(problem, parameters, 0, probing)
    gradient = torch.autograd.functional.jacobian(lambda x: losses(x).sum(), vector)
    trace = float(torch.autograd.functional.hessian(lambda x: losses(x).sum(), vector).trace())
    products, each = kernel(problem, parameters, probing), losses(vector).numpy()
    assert each @ products @ each == pytest.approx(float(gradient @ gradient))
    assert products.diagonal() @ each == pytest.approx(trace)
    assert drift(problem, parameters, probing, None).curvature[0] == pytest.approx(trace)


@pytest.mark.parametrize("max_grad_norm", [None, 0.1])
def test_alignment_rate_is_the_slope_of_alignment(max_grad_norm):
    problem, parameters = arbitrary()
    moved = parameters.weights + 1e-8 * drift(problem, parameters, False, max_grad_norm).weights
    slope = (alignment(problem, moved) - alignment(problem, parameters.weights)) / 1e-8
    np.testing.assert_allclose(alignment_rate(problem, parameters, max_grad_norm), slope, rtol=1e-4, atol=1e-6)


def test_noise_has_variance_two_sigma_squared_a_unit_of_training_time():
    problem, _ = arbitrary()
    dynamics = Dynamics(sigma=0.3, time=1.0, step_size=0.05, lp_share=0.75, max_grad_norm=1e-12)
    end = final(problem, np.zeros((NEURONS, 5000)), dynamics, np.random.default_rng(0)).parameters
    assert end.head.var() == pytest.approx(2 * 0.3**2, rel=0.04)
    assert end.weights.var(axis=2).mean() == pytest.approx(2 * 0.3**2 * 0.25, rel=0.04)


def test_the_backbone_stays_frozen_for_the_probes_share():
    problem, parameters = arbitrary(shared=True)
    dynamics = Dynamics(sigma=0.01, time=0.1, step_size=0.01, lp_share=0.3)
    frozen = [
        bool((moment.parameters.weights == parameters.weights).all())
        for moment in simulate(problem, parameters.head, dynamics, np.random.default_rng(0))
    ]
    assert frozen == [True] * 4 + [False] * 7


def test_one_noiseless_example_follows_its_exact_solution():
    problem = Problem(np.array([[2.0]]), np.ones(1), np.ones((1, 1)), np.ones(1))
    end = final(problem, np.zeros((1, 1)), Dynamics(0.0, 1.0, 0.001, lp_share=1), np.random.default_rng(0))
    assert end.loss[0] == pytest.approx(1 / (1 + 4), rel=2e-3)


def test_overflow_is_refused_even_on_one_path():
    problem, parameters = arbitrary()
    with pytest.raises(OptionError, match="overflowed"):
        final(
            replace(problem, inputs=1e4 * problem.inputs),
            parameters.head[:, :1],
            Dynamics(0.1, 1, 0.1),
            np.random.default_rng(0),
        )
