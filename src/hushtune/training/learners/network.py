"""Training all weights of the backbone with its head, by Adam, with steps in proportion to the weights they move."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hushtune.clipping import Clipper
from hushtune.data import ImageSet
from hushtune.models.adapters import adapted_layers
from hushtune.models.backbone import Backbone, hash_weights
from hushtune.privacy.mechanism import Curator
from hushtune.training.learners.learner import Examples, Learner
from hushtune.training.model import TrainingModel
from hushtune.training.step import PrivateStep
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex
from hushtune.training.update_rules import Adam, UpdateRule

BACKBONE = "backbone"
_USUAL_SCALE = 0.02


@dataclass(frozen=True)
class BackboneSettings:
    """Adam's step size is ``lr``. Failing that it is ``relative_lr`` times each tensor's own scale, and for the
    head ``head_lr`` over the features' norm. With ``by_row``, a tensor's faint rows take shorter steps. A fresh
    head is rescaled until its gradient is about ``head_lead`` times the backbone's, unless it is larger already."""

    steps: int
    batch_size: int
    max_grad_norm: float
    lora_rank: int | None
    relative_lr: float
    head_lr: float
    lr: float | None
    by_row: bool = False
    head_lead: float = 0.0

    @property
    def forward_passes(self) -> float:
        """About how much work a step does on an example."""
        return 2 if self.lora_rank else 3


class NetworkLearner(Learner):
    """To train other weights of the backbone, override ``size``, ``drift`` and ``unfreeze``."""

    mechanism = BACKBONE
    settings_class: ClassVar[type[Any]] = BackboneSettings
    frozen_share: ClassVar[float] = 0.0  # Of the backbone: the part that each image passes once, and not in each step.

    @staticmethod
    def size(backbone: Backbone, lora_rank: int) -> int:
        """How many numbers below the head would train."""
        return sum(parameter.numel() for parameter in backbone.parameters())

    @staticmethod
    def drift(signal: float, from_scratch: bool) -> float:
        """How far noise may move the weights over a run, as a share of their scale, at this signal-to-noise ratio."""
        return min(0.03 * signal, 2.0) if from_scratch else min(0.015 * signal, 0.05)

    def unfreeze(self, lora_rank: int | None) -> None:
        for name, parameter in self.model.backbone.named_parameters():
            parameter.requires_grad_(not name.endswith("mask_token"))  # Classification never uses it.

    def __init__(self, model: TrainingModel, lora_rank: int | None) -> None:
        self.model, self.memory_left = model, 0
        """The bytes that are left for keeping training images in memory. The others are decoded at each use."""
        self.unfreeze(lora_rank)
        self.weights = [parameter for parameter in model.classifier.eval().parameters() if parameter.requires_grad]
        self.fingerprint = hash_weights(model.classifier, repr(model.backbone.preprocess))
        # What a step runs, and on what.
        self.module: nn.Module = model.classifier
        self.input_shape = model.backbone.input_shape
        self._clippers: dict[tuple[float, bool | None], Clipper] = {}

    def clipper(self, bound: float) -> Clipper:
        """The first call runs the preflight, which needs no data. Another form of transform needs one of its own."""
        transform = self.model.classifier.transform
        key = bound, None if transform is None else transform.basis is None
        if key not in self._clippers:
            self._clippers[key] = Clipper(self.module, self.model.losses, bound)
            self._clippers[key].micro_batch_size = self.model.micro_batch
            self._clippers[key].preflight(torch.zeros(1, *self.input_shape), self.model.task.example_targets())
        return self._clippers[key]

    def configure(self, settings: Any, probed: bool, private: bool) -> None:
        """Fix the step sizes from the starting weights. ``settings`` are a ``settings_class``, and ``probed`` says that
        a probe will have made the head."""
        clipper = self.clipper(settings.max_grad_norm if private else math.inf)
        boost = self._boost_head(clipper, settings.head_lead) if settings.head_lead else 1.0
        gain = 1.0 if probed else self.model.first_transform.gain / boost  # A probe leaves features a norm of 1.
        self._settings, self._head_step = settings, settings.head_lr * gain
        self._scales = list(_scales(self.weights[:-2]))
        shares = dict(_row_shares(self.model.backbone)) if settings.by_row and not settings.lr else {}
        self._row_shares = [shares.get(tensor) for tensor in self.weights]

    def _boost_head(self, clipper: Clipper, lead: float) -> float:
        """Magnify the features and shrink the head by one factor, which a made-up image decides.

        The outputs stay as they are. But a backbone's gradient can take nearly all of the clip norm, and leave a
        fresh head too little to learn from.
        """
        pixels = torch.rand(1, *self.model.backbone.input_shape, generator=torch.Generator().manual_seed(0))
        gradients = clipper(pixels, self.model.task.example_targets())
        head = float(gradients.pop("head.weight").norm())
        rest = math.hypot(*(float(part.norm()) for name, part in gradients.items() if name != "head.bias"))
        if not 0 < head < lead * rest:
            return 1.0
        boost = 2.0 ** round(math.log2(lead * rest / head))
        self.model.classifier.head.weight.detach().div_(boost)
        self.model.classifier.transform = FeatureTransform(torch.zeros(self.model.backbone.width), boost)
        return boost

    def require_room(self, images: int) -> None:
        """Before a charge: refuse if the disk can't take what is kept of so many images."""

    def update_rule(self, pace: float = 1.0) -> UpdateRule:
        steps = [pace * self._settings.relative_lr * scale for scale in self._scales] + 2 * [self._head_step]
        return Adam([self._settings.lr or step for step in steps], self._row_shares)

    def pace(self, noise: float, units: int) -> float:
        return 1 / noise if noise else 1.0

    def examples(self, images: ImageSet, units: UnitIndex, curator: Curator) -> Examples:
        size = len(images) * math.prod(self.model.backbone.input_shape)
        keep = size <= self.memory_left and not self.model.encoder.inputs.passes_tensors(images)
        self.memory_left -= size * keep
        return NetworkExamples(self, images, units, curator, keep)


class NetworkExamples:
    def __init__(
        self, learner: NetworkLearner, images: ImageSet, units: UnitIndex, curator: Curator, keep: bool
    ) -> None:
        self._learner, self._images, self._units, self._curator = learner, images, units, curator
        self._targets, self._inputs = learner.model.task.targets(images.labels), learner.model.encoder.inputs
        self._batches = torch.arange(len(images)).split(learner.model.encoder.batch_size)
        self._steps: dict[Clipper, PrivateStep] = {}
        self._kept = torch.cat([self._inputs.fitted(images, part.tolist()) for part in self._batches]) if keep else None

    def _load(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        if self._kept is None:
            return self._inputs(self._images, indices.tolist()), self._targets[indices]
        return self._inputs.preprocess.normalise(self._kept.index_select(0, indices)), self._targets[indices]

    def gradient(self, mechanism: str, bound: float) -> Tensor:
        if (clipper := self._learner.clipper(bound)) not in self._steps:
            draws = self._inputs.passes_tensors(self._images)
            self._steps[clipper] = PrivateStep(clipper, self._load, self._units, self._curator, draws)
        return self._steps[clipper].gradient(mechanism)

    def losses(self) -> Tensor:
        model = self._learner.model
        features = torch.cat([model.exact_encoder.encode(self._load(part)[0]) for part in self._batches])
        return model.task.losses(torch.nn.functional.linear(features, *model.classifier.raw_head()), self._targets)


def _scale(tensor: Tensor) -> float:
    return float(tensor.detach().square().mean().sqrt())


def _scales(tensors: list[Tensor]) -> Iterator[float]:
    """A tensor that starts at zero, and any vector, takes the usual scale at most."""
    scales = list(map(_scale, tensors))
    usual = float(torch.tensor([scale for scale in scales if scale > 0] or [_USUAL_SCALE]).median())
    for tensor, scale in zip(tensors, scales, strict=True):
        yield scale if tensor.dim() > 1 and scale > 0 else min(scale, usual) or usual


def _row_shares(backbone: Backbone) -> Iterator[tuple[Tensor, Tensor]]:
    """Each row's scale over its matrix's, up to 1. An adapter's output takes the shares of the layer it adds to.

    A pretrained network has filters that are nearly zero, whose output the next BatchNorm magnifies. Noise at the
    scale of their neighbours would swamp the features.
    """
    adapted = {layer.lora_B["default"].weight: layer.weight for layer in adapted_layers(backbone).values()}
    for tensor in backbone.parameters():
        weight = adapted.get(tensor, tensor).detach()
        if tensor.requires_grad and weight.dim() > 1 and (scale := _scale(weight)) > 0:
            rows = weight.square().mean(tuple(range(1, weight.dim())), keepdim=True).sqrt()
            yield tensor, (rows / scale).clamp(max=1)
