"""A whole network, or low-rank adapters in one, with its head."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hushtune.clipping import Clipper
from hushtune.data.imageset import ImageSet
from hushtune.federated.clustered.settings import FEATURE_NORMS, Family
from hushtune.federated.clustered.task import SiteModels
from hushtune.models.backbone import Backbone, hash_weights
from hushtune.models.classifier import Classifier, cross_entropy
from hushtune.models.export import export_model
from hushtune.models.features import Encoder, Inputs
from hushtune.privacy.mechanism import Curator
from hushtune.training.step import PrivateStep
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex

_KEPT_BYTES = 1 << 30  # Of fitted pictures, over all sites in the process. The others are decoded at each use.
_SMALL_NETWORK = 1_000_000  # Parameters. A user's module below this is taken to train from scratch.


def from_scratch(backbone: Backbone) -> bool:
    size = sum(parameter.numel() for parameter in backbone.parameters())
    return backbone.kind == "cnn" or (backbone.kind == "module" and 0 < size < _SMALL_NETWORK)


class NetworkTask:
    """Sites take turns at one network, and each use begins by loading the weights that it is for."""

    def __init__(
        self, backbone: Backbone, classes: Sequence[str], device: torch.device, lora_rank: int | None, seed: int
    ) -> None:
        self.backbone, self.classes, self.device, self.width = backbone, classes, device, backbone.width
        self.family: Family = "lora" if lora_rank else "cnn" if from_scratch(backbone) else "fft"
        self.classifier = Classifier(backbone, len(classes), seed)
        self.classifier.unfreeze(lora_rank, seed)
        self.fingerprint = hash_weights(self.classifier, repr(backbone.preprocess))
        self.classifier.to(device)
        self.encoder = Encoder.of(backbone, device, cached=False)
        self._gain = 1.0
        if self.family in FEATURE_NORMS:
            self._gain = FEATURE_NORMS[self.family] * FeatureTransform.first_guess(self.encoder.synthetic_features).gain
            self.classifier.transform = lambda features: features * self._gain
            self.classifier.head.weight.data.zero_()  # A random head would misdirect the first gradients.
        self._clippers: dict[float, Clipper] = {}
        self._parameters = list(self.clipper(math.inf).parameters.values())
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self.start = torch.cat([parameter.detach().cpu().flatten() for parameter in self._parameters])
        self._room = _KEPT_BYTES

    def clipper(self, bound: float) -> Clipper:
        if bound not in self._clippers:
            self._clippers[bound] = Clipper(self.classifier, cross_entropy, bound)
        return self._clippers[bound]

    def load(self, weights: torch.Tensor) -> None:
        for parameter, piece in zip(self._parameters, weights.split(self._sizes), strict=True):
            parameter.data.copy_(piece.view(parameter.shape))

    def first_transform(self) -> None:
        return None

    def preflight(self, bound: float) -> None:
        self.clipper(bound).preflight(torch.zeros(1, *self.backbone.input_shape), torch.zeros(1, dtype=torch.int64))

    def learner(self, images: ImageSet, curator: Curator) -> "NetworkLearner":
        size = len(images) * math.prod(self.backbone.input_shape)
        keep = size <= self._room and not (self.backbone.kind == "module" and hasattr(images.source, "tensor"))
        self._room -= size * keep
        return NetworkLearner(self, images, curator, keep)

    def export(
        self, models: Mapping[int, torch.Tensor], transform: FeatureTransform | None, folder: Path
    ) -> tuple[SiteModels, dict[str, dict[str, Any]]]:
        names = {number: "model" if len(models) == 1 else f"cluster-{number}" for number in models}
        descriptions, head = {}, self.classifier.head
        for number, name in names.items():
            self.load(models[number])
            (folder / name).mkdir()
            weight, bias = head.weight.detach() * self._gain, head.bias.detach()
            descriptions[name] = export_model(self.backbone, weight, bias, self.classes, folder / name)
        return {number: {"model": name, "head": None} for number, name in names.items()}, descriptions


class NetworkLearner:
    def __init__(self, task: NetworkTask, images: ImageSet, curator: Curator, keep: bool) -> None:
        self._task, self._images, self._curator = task, images, curator
        self._labels, self._units = torch.from_numpy(images.labels), UnitIndex(images.units)
        self._inputs = Inputs(task.backbone.preprocess, reduced=True, own_tensors=task.backbone.kind == "module")
        self._steps: dict[float, PrivateStep] = {}
        self._kept = torch.cat([self._fitted(part) for part in self._batches(images)]) if keep else None

    def _batches(self, images: ImageSet) -> Sequence[torch.Tensor]:
        return torch.arange(len(images)).split(self._task.encoder.batch_size)

    def _fitted(self, indices: torch.Tensor) -> torch.Tensor:
        preprocess = self._inputs.preprocess
        return preprocess.to_bytes([self._images.image(i, 2 * preprocess.resize) for i in indices.tolist()])

    def _load(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._kept is None:
            return self._inputs(self._images, indices.tolist()), self._labels[indices]
        return self._inputs.preprocess.normalise(self._kept.index_select(0, indices)), self._labels[indices]

    def measure(self, stage: str, transform: FeatureTransform) -> torch.Tensor:
        raise ValueError("a network's features aren't transformed")

    def adopt(self, transform: FeatureTransform) -> None:
        raise ValueError("a network's features aren't transformed")

    def gradient(self, weights: torch.Tensor, mechanism: str, bound: float) -> torch.Tensor:
        if bound not in self._steps:
            self._steps[bound] = PrivateStep(self._task.clipper(bound), self._load, self._units, self._curator)
        self._task.load(weights)
        return self._steps[bound].gradient(mechanism)

    @torch.no_grad()
    def _forward(self, pixels: torch.Tensor) -> torch.Tensor:
        classifier = self._task.classifier
        return classifier.head(classifier.transform(self._task.encoder.encode(pixels).to(self._task.device))).cpu()

    def unit_losses(self, weights: torch.Tensor) -> torch.Tensor:
        self._task.load(weights)
        logits = torch.cat([self._forward(self._load(part)[0]) for part in self._batches(self._images)])
        return self._units.means(cross_entropy(logits, self._labels))

    def logits(self, weights: torch.Tensor, images: ImageSet, training: bool) -> torch.Tensor:
        self._task.load(weights)
        inputs = self._inputs if training else self._task.encoder.inputs
        return torch.cat([self._forward(inputs(images, part.tolist())) for part in self._batches(images)])
