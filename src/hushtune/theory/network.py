"""f(x) = Σⱼ vⱼ act(wⱼ·x) under the loss Σᵢ exp(−yᵢ f(xᵢ)), for many paths at once.

Paths are the last axis of every array. The network is tiny, so that is the only axis long enough to
vectorise over. In subscripts, j is a neuron, i an example, d a coordinate and p a path.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def unit(vectors: Array, axis: int = -1) -> Array:
    return vectors / np.linalg.norm(vectors, axis=axis, keepdims=True)


@dataclass(frozen=True)
class Problem:
    """Labelled data, and a pretrained layer whose neurons each belong to a class."""

    inputs: Array  # examples × dimension
    labels: Array  # ±1 for each example
    weights: Array  # neurons × dimension
    neuron_classes: Array  # ±1 for each neuron
    linear: bool = False

    @property
    def class_directions(self) -> Array:
        """For each neuron, the unit vector along the mean of its class."""
        return unit((self.neuron_classes[:, None] == self.labels) @ self.inputs)

    def start(self, heads: Array) -> "Parameters":
        return Parameters(heads, self.weights[:, :, None])


@dataclass(frozen=True)
class Parameters:
    head: Array  # neurons × paths
    weights: Array  # neurons × dimension × paths, with one path for as long as all paths share them


@dataclass(frozen=True)
class Drift:
    """The negative gradient at some parameters, summed over examples after any clipping."""

    head: Array
    weights: Array | None  # None while only the head trains
    losses: Array  # examples × paths
    curvature: Array  # Σᵢ ℓᵢ‖∇f(xᵢ)‖², times any clipping factor. Unclipped, it is tr ∇²L.


def _layer(problem: Problem, weights: Array) -> tuple[Array, Array]:
    """Activations and their slopes, neurons × examples × paths."""
    before = problem.inputs @ weights
    slopes = np.ones_like(before) if problem.linear else (before > 0).astype(float)
    before *= slopes
    return before, slopes


def clipped_losses(losses: Array, squared_norms: Array, max_grad_norm: float | None) -> Array:
    """ℓᵢ times its clipping factor. An example's gradient is ℓᵢ∇f(xᵢ), so clipping only caps ℓᵢ."""
    if max_grad_norm is None:
        return losses
    return np.minimum(losses, max_grad_norm / np.sqrt(np.maximum(squared_norms, 1e-200)))


def drift(problem: Problem, parameters: Parameters, probing: bool, max_grad_norm: float | None) -> Drift:
    head, labels = parameters.head, problem.labels[:, None]
    features, slopes = _layer(problem, parameters.weights)
    shared = features.shape[2] == 1
    outputs = features[:, :, 0].T @ head if shared else np.einsum("jip,jp->ip", features, head)
    losses = np.exp(-labels * outputs)
    squared_norms = np.einsum("jip,jip->ip", features, features)
    if not probing:
        input_norms = (problem.inputs**2).sum(axis=1, keepdims=True)
        squared_norms = squared_norms + input_norms * np.einsum("jip,jp->ip", slopes, head**2)
    pulls = clipped_losses(losses, squared_norms, max_grad_norm)
    signed = labels * pulls
    return Drift(
        head=features[:, :, 0] @ signed if shared else np.einsum("jip,ip->jp", features, signed),
        weights=None if probing else (problem.inputs.T @ (slopes * signed)) * head[:, None],
        losses=losses,
        curvature=np.einsum("ip,ip->p", pulls, squared_norms),
    )


def kernel(problem: Problem, parameters: Parameters, probing: bool) -> Array:
    """Kᵢₖ = yᵢyₖ ∇f(xᵢ)·∇f(xₖ) over the parameters that train, on the first path."""
    features, slopes = (array[:, :, 0] for array in _layer(problem, parameters.weights[:, :, :1]))
    products = features.T @ features
    if not probing:
        scaled = slopes * parameters.head[:, :1]
        products += (scaled.T @ scaled) * (problem.inputs @ problem.inputs.T)
    return products * np.outer(problem.labels, problem.labels)


def alignment(problem: Problem, weights: Array) -> Array:
    """The cosine between each neuron and its class's mean, neurons × paths."""
    return np.einsum("jd,jdp->jp", problem.class_directions, unit(weights, axis=1))


def alignment_rate(problem: Problem, parameters: Parameters, max_grad_norm: float | None) -> Array:
    """How fast the drift of full fine-tuning changes ``alignment``. Negative means distortion."""
    velocity = drift(problem, parameters, False, max_grad_norm).weights
    assert velocity is not None
    weights = parameters.weights
    norms = np.linalg.norm(weights, axis=1, keepdims=True)
    across = problem.class_directions[:, :, None] - alignment(problem, weights)[:, None] * weights / norms
    return np.einsum("jdp,jdp->jp", velocity, across / norms)
