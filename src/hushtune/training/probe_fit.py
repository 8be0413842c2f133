"""The whole probe at one site: the feature transform, then gradient descent with momentum from zero."""

import torch

from hushtune.privacy.mechanism import Curator
from hushtune.support import console
from hushtune.training.probe import ProbeData, weight_and_bias, with_bias
from hushtune.training.probe_rules import PROBE, ProbeSettings
from hushtune.training.transform import FeatureTransform, fit_transform
from hushtune.training.units import UnitIndex

_MOST_COASTING = 3.0


def fit_probe(
    features: torch.Tensor,
    labels: torch.Tensor,
    units: UnitIndex,
    classes: int,
    guess: FeatureTransform,
    settings: ProbeSettings,
    curator: Curator,
) -> tuple[FeatureTransform, torch.Tensor, torch.Tensor]:
    """The transform, and the weight and bias of the head on transformed features."""
    unit_features = features if units.in_order else units.means(features)
    transform = fit_transform(list(settings.stages), guess, unit_features, curator)
    data = ProbeData(with_bias(features, transform), labels, units)
    head = features.new_zeros((classes, features.shape[1] + 1))
    velocity, step_size = torch.zeros_like(head), settings.step_size(transform.curvature)
    with console.progress("Probe", settings.steps) as advance:
        for _ in range(settings.steps):
            velocity.mul_(settings.momentum).add_(data.gradient(head, curator, PROBE, settings.max_grad_norm))
            head.sub_(velocity, alpha=step_size)
            advance()
    # The last gradients were paid for in full but have hardly acted yet, so let the velocity run out.
    head.sub_(velocity, alpha=step_size * min(settings.momentum / (1 - settings.momentum), _MOST_COASTING))
    return transform, *weight_and_bias(head)
