"""A source of noisy sums. A recipe asks for them, and doesn't know who holds the data."""

import math

import torch
from torch import Tensor

from hushtune.data import ImageSet
from hushtune.models.features import Encoder
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.sums import ClippedSum, clip_rows
from hushtune.tasks import Task
from hushtune.training.learners.learner import Examples, Learner
from hushtune.training.learners.probe import ProbeExamples, ProbeLearner
from hushtune.training.likeness import measure_likeness
from hushtune.training.transform import FeatureTransform, as_sent
from hushtune.training.units import UnitIndex

_TERMS_AT_ONCE = 1 << 22


class NoisySums:
    """One party's images. All that comes out has passed through the mechanism, and is a mean over units.

    Under torchrun the curator adds up the ranks' sums. In a federation each site has one of these, and the server
    averages their answers. Those of a shared channel are masked, and mean something only in the server's sum.
    """

    def __init__(self, images: ImageSet, curator: Curator) -> None:
        self.plan, self._images, self._curator, self._units = curator.plan, images, curator, UnitIndex(images.units)
        self._examples: dict[Learner, Examples] = {}

    def prepare(self, learner: Learner) -> None:
        """Read the images as this learner needs them. A probe has to come before the backbone changes."""
        self._examples[learner] = learner.examples(self._images, self._units, self._curator)

    def forget(self, learner: Learner) -> None:
        del self._examples[learner]

    def label_statistic(self, task: Task, stage: str) -> Tensor:
        """A unit's vector is the mean of its images' terms, clipped to the stage's public bound."""
        sample, targets = self._curator.sample(stage), task.targets(self._images.labels)
        width = task.terms(stage, task.example_targets()).shape[1]
        total = ClippedSum(task.bound(stage), (width,), torch.zeros(0, dtype=torch.float64))
        for units in sample.units.split(max(1, _TERMS_AT_ONCE // width)):
            examples, places = self._units.examples(units)
            total.add_rows(UnitIndex(places).means(task.terms(stage, targets[examples]).double()))
        return as_sent(sample.release(total))

    def likeness(self, encoder: Encoder) -> float:
        return measure_likeness(encoder, self._images, self._units, self._curator)

    def statistic(self, learner: ProbeLearner, stage: str, transform: FeatureTransform) -> Tensor:
        examples = self._examples[learner]
        assert isinstance(examples, ProbeExamples)
        return examples.statistic(stage, transform)

    def gradient(self, learner: Learner, mechanism: str, bound: float) -> Tensor:
        """At the learner's present weights."""
        return self._examples[learner].gradient(mechanism, bound)

    def losses(self, learner: Learner, candidates: Tensor, mechanism: str, bound: float) -> Tensor:
        """Under each row of ``candidates``. Only differences matter, so a unit's losses are centred, then clipped."""
        sample = self._curator.sample(mechanism)
        losses = candidates.new_zeros((self._units.count, len(candidates)))
        for column, weights in enumerate(candidates):
            learner.load(weights)
            losses[:, column] = self._units.means(self._examples[learner].losses())
        centred = (losses - losses.mean(1, keepdim=True))[sample.units]
        return sample.release(clip_rows(centred, bound if self.plan.private else math.inf))
