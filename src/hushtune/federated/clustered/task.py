"""What the sites train. To a clustered method a model is one flat vector of weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from hushtune.data.imageset import ImageSet
from hushtune.federated.clustered.settings import Family
from hushtune.privacy.mechanism import Curator
from hushtune.training.transform import FeatureTransform

SiteModels = dict[int, dict[str, str | None]]  # For each model, its subfolder and the prefix of its own head.


class Learner(Protocol):
    """A task on one site's data."""

    def measure(self, stage: str, transform: FeatureTransform) -> torch.Tensor:
        """A stage of the feature transform, with noise."""

    def adopt(self, transform: FeatureTransform) -> None: ...

    def gradient(self, weights: torch.Tensor, mechanism: str, bound: float) -> torch.Tensor:
        """One private step's noisy mean gradient. ``bound`` may be infinite only without privacy."""

    def unit_losses(self, weights: torch.Tensor) -> torch.Tensor:
        """Each unit's mean loss, which depends on that unit alone. It is private."""

    def logits(self, weights: torch.Tensor, images: ImageSet, training: bool) -> torch.Tensor:
        """With images read as ``training`` reads them, or else exactly as prediction does."""


class Task(Protocol):
    """It holds public things only, so all sites in a process share one."""

    family: Family
    width: int  # Of the features.
    start: torch.Tensor
    fingerprint: str
    device: torch.device

    def first_transform(self) -> FeatureTransform | None:
        """The guess that the stages refine, if features are transformed at all."""

    def preflight(self, bound: float) -> None:
        """Refuse a model that can't be trained with a guarantee."""

    def learner(self, images: ImageSet, curator: Curator) -> Learner: ...

    def export(
        self, models: Mapping[int, torch.Tensor], transform: FeatureTransform | None, folder: Path
    ) -> tuple[SiteModels, dict[str, dict[str, Any]]]:
        """Write the models. Returns where each one is, and each subfolder's description."""
