"""How alike a backbone finds the images, which tells whether its last blocks suit them.

The *likeness* is the mean cosine between two images' features. DINOv2 spreads everyday photographs out, and crowds
medical images of one kind into one corner, where its last blocks hide more than they add.
"""

from dataclasses import replace

import torch
from torch import Tensor

from hushtune.data import ImageSet
from hushtune.models.features import Encoder
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.sums import ClippedSum
from hushtune.support import console
from hushtune.training.units import UnitIndex

LIKENESS, LIKENESS_SHARE = "feature-likeness", 0.005
ALIKE = 0.5
_BOUND = 2**0.5  # Of a direction and a 1.
_FEWEST_UNITS = 200


def likeness_batch(units: int) -> int:
    """A sample is enough, and spares a second pass over all images."""
    return min(max(units // 8, _FEWEST_UNITS), units)


def measure_likeness(encoder: Encoder, images: ImageSet, units: UnitIndex, curator: Curator) -> float:
    """A unit's term is the mean direction of its images' features, and then a 1, by which the sample is counted."""
    sample, width = curator.sample(LIKENESS), encoder.synthetic_features.shape[1]
    examples, places = units.examples(sample.units)
    total = ClippedSum(_BOUND, (width + 1,), torch.zeros(0, dtype=torch.float64))
    if len(examples):
        with console.quiet():  # Neither a progress bar nor the cache may keep a trace of the secret sample.
            features = replace(encoder, identity=None).extract(images.subset(examples.numpy()))
        total.add_rows(UnitIndex(places).means(_terms(features)))
    mean, noise = sample.release(total), curator.plan.deviation(LIKENESS, _BOUND)
    return float((mean[:-1].square().sum() - width * noise**2) / mean[-1].square())


def _terms(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(torch.nn.functional.normalize(features.double()), (0, 1), value=1.0)
