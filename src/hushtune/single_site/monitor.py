"""The distortion monitor: how good the backbone's features stay while it trains.

It reads private images without noise, so its results go to ``private/`` and steer nothing.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hushtune.data import ImageSet
from hushtune.errors import OptionError
from hushtune.models.adapters import adapted_layers
from hushtune.models.backbone import Backbone
from hushtune.models.features import Encoder
from hushtune.support import console
from hushtune.tasks import Task
from hushtune.training.learners.network import BackboneSettings
from hushtune.training.learners.norms import NormSettings

_POINTS = 7
_SAMPLE = (32, 1000)
_OVERHEAD = 0.065  # Of the work of training.
_UNRECORDED_EFFORT = 0.2  # Of a checkpoint that doesn't state its own.


def require_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise OptionError(
            "--tensorboard needs an extra. Install it with: pip install 'hushtune[tensorboard]'"
        ) from error
    return SummaryWriter


def knn_accuracy(features: torch.Tensor, images: ImageSet, task: Task) -> float:
    """How far an image's nearest neighbour by cosine, from another unit, agrees with its label."""
    directions, units = torch.nn.functional.normalize(features.nan_to_num(), dim=1), torch.from_numpy(images.units)
    similarity = (directions @ directions.T).masked_fill_(units[:, None] == units, -torch.inf)
    return float(task.agreement(images.labels[similarity.argmax(1).numpy()], images.labels).mean())


def _sample(images: ImageSet, size: int) -> ImageSet:
    """A fixed sample, from few enough classes that an image has some of its own class to find."""
    generator = np.random.default_rng(0)
    order, own = generator.permutation(len(images)), images.first_classes()
    classes = generator.permutation(np.unique(own))[: max(2, size // 8)]
    return images.subset(np.sort(order[np.isin(own[order], classes)][:size]))


class Monitor:
    def __init__(
        self,
        backbone: Backbone,
        task: Task,
        images: ImageSet,
        settings: BackboneSettings | NormSettings,
        device: torch.device,
        tensorboard: Path | None = None,
    ) -> None:
        # Distortion comes early, so the steps are spaced by ratio.
        self._steps = {0, *np.geomspace(1, settings.steps, _POINTS - 1).round().astype(int).tolist()}
        self._population, self._examples = images, settings.steps * settings.batch_size
        self._choose_images(_OVERHEAD * settings.forward_passes)
        self._backbone, self._task, self._tensorboard = backbone, task, tensorboard
        self._encoder = Encoder.of(backbone, device, "float32", cached=False)
        self._start = {name: weight.cpu().clone() for name, weight in self._weights().items()}
        self.curve: list[dict[str, Any]] = []
        self.features: dict[str, torch.Tensor] = {}
        self._seconds = 0.0

    def _choose_images(self, effort: float) -> None:
        """``effort`` is the monitor's forward passes for each example trained on."""
        size = int(effort * self._examples / len(self._steps))
        self._effort, self.images = effort, _sample(self._population, min(max(size, _SAMPLE[0]), _SAMPLE[1]))

    def _weights(self) -> dict[str, torch.Tensor]:
        """The weights of each layer that trains, with its adapter merged."""
        weights, adapted = {}, adapted_layers(self._backbone.network)
        for name, module in self._backbone.network.named_modules():
            if name in adapted:
                weights[name] = (module.weight + module.get_delta_weight("default")).detach()
            elif ".lora_" not in f".{name}":
                own = [p.detach().flatten() for p in module.parameters(recurse=False) if p.requires_grad]
                weights |= {name or "model": torch.cat(own)} if own else {}
        return weights

    def observe(self, step: int) -> str:
        if step not in self._steps or any(point["step"] == step for point in self.curve):
            return ""
        started = time.monotonic()
        chunks = torch.arange(len(self.images)).split(self._encoder.batch_size)
        features = torch.cat([self._encoder.encode(self._encoder.inputs(self.images, c.tolist())) for c in chunks])
        accuracy = knn_accuracy(features, self.images, self._task)
        drift = {
            name: float((weight.cpu() - self._start[name]).norm() / self._start[name].norm().clamp(min=1e-12))
            for name, weight in self._weights().items()
        }
        if step and accuracy < min((point["accuracy"] for point in self.curve[1:]), default=2):
            self.features["dip"] = features
        self.features["after" if step else "before"] = features
        self.curve.append({"step": step, "accuracy": accuracy, "drift": drift})
        if self._tensorboard:
            with require_tensorboard()(str(self._tensorboard)) as writer:
                for name, value in {"knn_accuracy": accuracy, **{f"drift/{k}": v for k, v in drift.items()}}.items():
                    writer.add_scalar(name, value, step)
        self._seconds += time.monotonic() - started
        return f"k-NN {accuracy:.1%} (at first {self.curve[0]['accuracy']:.1%}), drift {max(drift.values()):.1%}"

    def metrics(self) -> dict[str, Any]:
        return {
            "knn_accuracy": [{"step": point["step"], "accuracy": point["accuracy"]} for point in self.curve],
            "monitor_seconds": self._seconds,
            "knn_images": len(self.images),
            "drift": [{"step": point["step"], "layers": point["drift"]} for point in self.curve],
        }

    def state(self) -> dict[str, Any]:
        return {
            "curve": self.curve,
            "features": self.features,
            "effort": self._effort,
            "images": self.images.fingerprint(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._choose_images(state.get("effort", _UNRECORDED_EFFORT))  # The sample that the curve began with.
        fits = all(len(features) == len(self.images) for features in state["features"].values())
        began = all(point["step"] == 0 for point in state["curve"][:1])
        if fits and began and state.get("images") in (None, self.images.fingerprint()):
            self.curve, self.features = state["curve"], state["features"]
        else:
            console.note("The monitor hasn't watched these images from the start, so its curve has a gap.")
