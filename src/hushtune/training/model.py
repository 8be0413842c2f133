"""The model that a recipe's learners train in turn: a backbone, a feature transform and a linear head."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hushtune.data import ImageSet
from hushtune.models.backbone import Backbone
from hushtune.models.export import export_model, rehearse_export
from hushtune.models.features import Encoder
from hushtune.models.last_blocks import damp
from hushtune.privacy.ranks import ALONE, Ranks
from hushtune.tasks import Task
from hushtune.tasks.assessment import Assessment
from hushtune.training.transform import FeatureTransform


class Classifier(nn.Module):
    """Its outputs are head(transform(backbone(pixels))). The head starts Gaussian, and all stays in eval mode."""

    def __init__(self, backbone: Backbone, outputs: int, seed: int = 0) -> None:
        super().__init__()
        self.backbone = backbone
        self.transform: FeatureTransform | None = None
        self.head = nn.utils.skip_init(nn.Linear, backbone.width, outputs)
        nn.init.normal_(self.head.weight, std=0.02, generator=torch.Generator().manual_seed(seed))
        nn.init.zeros_(self.head.bias)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.backbone(pixels)
        return self.head(self.transform(features) if self.transform else features)

    def trained(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.named_parameters() if parameter.requires_grad}

    def raw_head(self) -> tuple[Tensor, Tensor]:
        """The weight and bias on the backbone's own features."""
        weight, bias = self.head.weight.detach().cpu(), self.head.bias.detach().cpu()
        return self.transform.fold(weight, bias) if self.transform else (weight, bias)


class TrainingModel:
    """A classifier with its task and its encoders. It holds no data, so the sites of a simulation share one.

    ``task`` is replaced as the labels' statistics come in. ``encoder`` reads training images, in the faster
    ``precision``. Building it proves that images don't interact.
    """

    def __init__(
        self,
        backbone: Backbone,
        task: Task,
        device: torch.device,
        precision: str,
        seed: int,
        micro_batch: int | None = None,
    ) -> None:
        self.backbone, self.task, self.device, self.seed = backbone, task, device, seed
        self.micro_batch, self._precision = micro_batch, precision
        self._make_encoder()
        self.classifier = Classifier(backbone, len(task.classes), seed).to(device)

    def _make_encoder(self) -> None:
        self.encoder = Encoder.of(self.backbone, self.device, self._precision, micro_batch=self.micro_batch)
        self.first_transform = FeatureTransform.first_guess(self.encoder.synthetic_features)

    def damp(self) -> None:
        """Damp the backbone's last blocks, before anything is trained."""
        damp(self.backbone)
        self._make_encoder()
        vars(self).pop("exact_encoder", None)  # Its cache holds the features from before.

    @cached_property
    def frozen(self) -> bool:
        """Read it once the learners are built. Only a frozen backbone's features may come from the cache."""
        return not any(parameter.requires_grad for parameter in self.backbone.parameters())

    @cached_property
    def exact_encoder(self) -> Encoder:
        """Does exactly what prediction does, with the backbone's present weights."""
        return Encoder.of(self.backbone, self.device, cached=self.frozen, micro_batch=self.micro_batch)

    def training_features(self, images: ImageSet, ranks: Ranks = ALONE) -> Tensor:
        """For a backbone that still has its starting weights."""
        return self.encoder.extract(images, ranks)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.task.losses(outputs, targets)

    def released_head(self) -> tuple[Tensor, Tensor]:
        return self.task.released_head(*self.classifier.raw_head())

    def outputs(self, images: ImageSet, as_in_training: bool = False) -> Tensor:
        """What the released model gives. ``as_in_training`` takes the features that a probe has cached already."""
        quick = as_in_training and self.frozen
        features = self.training_features(images) if quick else self.exact_encoder.extract(images, title="Testing")
        return nn.functional.linear(features, *self.released_head())

    def assess(self, images: ImageSet) -> Assessment:
        return Assessment.of(self.task, self.outputs(images), images.labels, images.units, self.task.prior())

    def rehearse_export(self) -> None:
        """Call it once the learners are built, and before the charge."""
        rehearse_export(self.backbone, self.task, self.first_transform.gain, self.encoder.identity)

    def export(self, folder: Path) -> dict[str, Any]:
        return export_model(self.backbone, *self.released_head(), self.task, folder)
