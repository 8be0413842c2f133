"""A linear head on frozen, cached features."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from hushtune.data.imageset import ImageSet
from hushtune.federated.clustered.settings import Family
from hushtune.federated.clustered.task import SiteModels
from hushtune.models.backbone import Backbone
from hushtune.models.classifier import cross_entropy
from hushtune.models.export import export_model
from hushtune.models.features import Encoder
from hushtune.privacy.mechanism import Curator
from hushtune.runs.checkpoint import save_tensors
from hushtune.training.probe import ProbeData, weight_and_bias, with_bias
from hushtune.training.transform import FeatureTransform, measure
from hushtune.training.units import UnitIndex

HEADS = "heads.safetensors"


class ProbeTask:
    family: Family = "probe"

    def __init__(self, backbone: Backbone, classes: Sequence[str], device: torch.device, precision: str) -> None:
        self.backbone, self.classes, self.device, self.width = backbone, classes, device, backbone.width
        self.encoder = Encoder.of(backbone, device, precision)
        self.fingerprint = self.encoder.identity or backbone.identity()
        self.start = torch.zeros(len(classes) * (self.width + 1))

    @cached_property
    def _test_encoder(self) -> Encoder:
        return Encoder.of(self.backbone, self.device)

    def features(self, images: ImageSet, training: bool) -> torch.Tensor:
        return (self.encoder if training else self._test_encoder).extract(images)

    def first_transform(self) -> FeatureTransform:
        return FeatureTransform.first_guess(self.encoder.synthetic_features)

    def preflight(self, bound: float) -> None:
        self.first_transform()  # Its synthetic features prove that images don't interact.

    def learner(self, images: ImageSet, curator: Curator) -> "ProbeLearner":
        return ProbeLearner(self, images, curator)

    def head(self, weights: torch.Tensor) -> torch.Tensor:
        return weights.view(len(self.classes), -1)

    def export(
        self, models: Mapping[int, torch.Tensor], transform: FeatureTransform | None, folder: Path
    ) -> tuple[SiteModels, dict[str, dict[str, Any]]]:
        """One backbone, however many heads there are."""
        assert transform is not None
        heads = {number: transform.fold(*weight_and_bias(self.head(weights))) for number, weights in models.items()}
        (folder / "model").mkdir()
        description = export_model(self.backbone, *next(iter(heads.values())), self.classes, folder / "model")
        if len(heads) == 1:
            return {number: {"model": "model", "head": None} for number in heads}, {"model": description}
        parts = {
            f"cluster-{number}.{name}": tensor
            for number, head in heads.items()
            for name, tensor in zip(("weight", "bias"), head, strict=True)
        }
        save_tensors(folder / HEADS, parts)
        return {number: {"model": "model", "head": f"cluster-{number}"} for number in heads}, {"model": description}


class ProbeLearner:
    """It keeps raw features only until it adopts a transform, and then the transformed ones."""

    _data: ProbeData
    _transform: FeatureTransform

    def __init__(self, task: ProbeTask, images: ImageSet, curator: Curator) -> None:
        self._task, self._images, self._curator = task, images, curator
        self._units = UnitIndex(images.units)
        self._raw: torch.Tensor | None = None
        self._features()

    def _features(self) -> torch.Tensor:
        if self._raw is None:
            self._raw = self._task.features(self._images, training=True).to(self._task.device)
        return self._raw

    def measure(self, stage: str, transform: FeatureTransform) -> torch.Tensor:
        features = self._features() if self._units.in_order else self._units.means(self._features())
        return measure(stage, transform, features, self._curator)

    def adopt(self, transform: FeatureTransform) -> None:
        rows = with_bias(self._features(), transform)
        self._data = ProbeData(rows, torch.from_numpy(self._images.labels), self._units)
        self._transform, self._raw = transform, None

    def gradient(self, weights: torch.Tensor, mechanism: str, bound: float) -> torch.Tensor:
        sample = self._curator.sample(mechanism)
        return sample.release(self._data.clipped_sum(self._task.head(weights), sample.units, bound)).view(-1)

    def unit_losses(self, weights: torch.Tensor) -> torch.Tensor:
        return self._units.means(cross_entropy(self._data.rows @ self._task.head(weights).T, self._data.labels))

    def logits(self, weights: torch.Tensor, images: ImageSet, training: bool) -> torch.Tensor:
        weight, bias = self._transform.fold(*weight_and_bias(self._task.head(weights)))
        return self._task.features(images, training) @ weight.T + bias
