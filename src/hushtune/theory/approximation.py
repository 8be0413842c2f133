"""The zeroth-order approximation, and the bounds that follow from it.

The parameters follow the noiseless flow, and the loss keeps Itô's term. With K the flow's ``kernel`` and ℓ
the examples' losses, dL/dt = −‖∇L‖² + σ² tr ∇²L = −ℓᵀKℓ + σ² Σᵢ Kᵢᵢℓᵢ. That can be read in two ways. The
*open* reading takes ℓ from the flow too. The *closed* one feeds the approximate losses back in.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from hushtune.theory.diffusion import Dynamics, simulate
from hushtune.theory.network import Array, Parameters, Problem, clipped_losses, kernel


@dataclass(frozen=True)
class Logistic:
    """L′ = −aL² + bL."""

    a: float
    b: float

    @property
    def limit(self) -> float:
        return self.b / self.a if self.a else math.inf

    def advance(self, loss: float, time: float) -> float:
        """The exact solution, from the linear equation that 1/L obeys."""
        spent = -math.expm1(-self.b * time) / self.b if self.b else time
        reciprocal = math.exp(-self.b * time) / loss + self.a * spent
        return 1 / reciprocal if reciprocal else math.inf


def comparison_equations(products: Array, labels: Array, sigma: float) -> tuple[Logistic, Logistic]:
    """Equations whose right sides lie below and above −ℓᵀKℓ + σ² Σ Kᵢᵢℓᵢ for all ℓ ≥ 0; K is ``products``."""
    positive = labels > 0
    first, second = products[positive][:, positive].min(), products[~positive][:, ~positive].min()
    across = products[positive][:, ~positive].min()
    # With a share s of the loss in the first class, ℓᵀKℓ/L² ≥ first·s² + second·(1 − s)² + 2·across·s(1 − s).
    least = min(first, second)
    if across < least:
        least = (first * second - across**2) / (first + second - 2 * across)
    diagonal = products.diagonal()
    return (
        Logistic(float(diagonal.max()), sigma**2 * float(diagonal.min())),
        Logistic(max(float(least), 0.0), sigma**2 * float(diagonal.max())),
    )


def full_limits(sigma: float, mu: float, linear: bool) -> tuple[float, float]:
    """Where the closed equation ends under full fine-tuning on unit inputs, whatever the pretraining.

    A ReLU network's two classes share no neuron, so each adds a loss of its own.
    """
    groups = 1 if linear else 2
    return groups * sigma**2 * (1 + mu**2) / 2, groups * 2 * sigma**2 / (mu + mu**2)


def paper_limits(sigma: float, mu: float) -> tuple[float, float]:
    """``full_limits`` as the paper states them."""
    return sigma**2 * (1 + mu**2) / 4, sigma**2 / (2 * mu**2)


@dataclass(frozen=True)
class Approximation:
    """Losses at every step, and where the flow ends. The bounds hold without clipping only."""

    flow: Array
    open: Array
    closed: Array
    lower: Array
    upper: Array
    end: Parameters


def approximate(problem: Problem, head: Array, dynamics: Dynamics) -> Approximation:
    step_size, variance = dynamics.step_size, dynamics.sigma**2
    rows, ito_term = [], 0.0
    for moment in simulate(problem, head[:, None], replace(dynamics, sigma=0.0), np.random.default_rng(0)):
        flow_losses, flow_loss = moment.drift.losses[:, 0], float(moment.loss[0])
        if moment.step == 0:
            losses, lower, upper = flow_losses, flow_loss, flow_loss
        rows.append((flow_loss, flow_loss + ito_term, losses.sum(), lower, upper))
        if moment.step == 0 or moment.drift.weights is not None:  # A probe's kernel never changes.
            products = kernel(problem, moment.parameters, moment.drift.weights is None)
            below, above = comparison_equations(products, problem.labels, dynamics.sigma)
        diagonal = products.diagonal()
        ito_term += step_size * variance * float(diagonal @ flow_losses)
        pulls = clipped_losses(losses, diagonal, dynamics.max_grad_norm)
        with np.errstate(over="ignore", invalid="ignore"):  # Clipping can let the closed loss grow for ever.
            losses = losses * np.exp(step_size * (variance * diagonal - products @ pulls))
        lower, upper = below.advance(lower, step_size), above.advance(upper, step_size)
    flow, opened, closed, lowers, uppers = np.array(rows).T
    return Approximation(flow, opened, closed, lowers, uppers, moment.parameters)


def probing_time_bound(problem: Problem, heads: Array) -> Array:
    """For each head, a time by which the noiseless, unclipped probe has given every vⱼ its class's sign.

    In a group of examples that share neurons, let S = ∫L dt. Then cⱼvⱼ gains at least S·minᵢ|wⱼ·xᵢ|, and no
    margin more than S·A, A the largest Kᵢₖ. So S ≥ ln(1 + A·L(0)·t)/A.
    """
    features = problem.inputs @ problem.weights.T
    times = np.zeros(heads.shape[1])
    for group in [(1, -1)] if problem.linear else [(1,), (-1,)]:
        examples, neurons = np.isin(problem.labels, group), np.isin(problem.neuron_classes, group)
        own, head = features[examples][:, neurons], heads[neurons]
        if not own.size:
            continue
        largest = (own**2).sum(axis=1).max()
        loss = np.exp(-problem.labels[examples, None] * (own @ head)).sum(axis=0)
        deficits = -problem.neuron_classes[neurons, None] * head / np.abs(own).min(axis=0)[:, None]
        with np.errstate(over="ignore"):
            times = np.maximum(times, np.expm1(largest * deficits.max(axis=0)) / (largest * loss))
    return times
