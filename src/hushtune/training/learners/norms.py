"""Training the scales of the last blocks' norm layers, and the head, after a probe.

The first blocks stay frozen, so their output is computed once. Each weight is counted in a *unit* of its own, in which
all scales tend to move the outputs alike. Gradients are clipped and noised in those units, so noise does even harm. The
units come from made-up images and from what the probe has released, and so cost no privacy.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hushtune.data import ImageSet
from hushtune.models.backbone import Backbone
from hushtune.models.features import Encoder
from hushtune.models.last_blocks import Pooling, first_blocks, is_damped, last_blocks
from hushtune.privacy.mechanism import Curator
from hushtune.support.digests import tensor_digests
from hushtune.tasks import Task
from hushtune.training.learners.network import NetworkLearner
from hushtune.training.model import TrainingModel
from hushtune.training.probe import BIAS_INPUT
from hushtune.training.probe_rules import CLIP, run_length
from hushtune.training.step import PrivateStep
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex
from hushtune.training.update_rules import Momentum, Preconditioned

_MOMENTUM = 0.6
_LENGTH, _CLIP = 0.55, 0.5  # Each over that of a probe with the same noise.
_LONGEST_STEP = 70.0  # All images' gradients have a large part in common, along which a longer step overshoots.
_HEAD_UNIT = 0.3  # The probe has trained the head already, so it gets little of the clip norm.
_MADE_UP_IMAGES = 64
_REAL_OVER_MADE_UP = 1.6  # How much longer gradients are on medical images, under a trained head.
_FLOOR = 0.05  # Of its layer's mean square. It limits the unit of a scale that made-up images hardly feel.


@dataclass(frozen=True)
class NormSettings:
    steps: int
    batch_size: int
    max_grad_norm: float
    step_size: float

    lora_rank: ClassVar[None] = None
    forward_passes: ClassVar[float] = 2 / 3


def choose_norms(
    noise: float,
    units: int,
    task: Task,
    width: int,
    steps: int,
    batch_size: int,
    lr: float | None,
    max_grad_norm: float | None,
) -> NormSettings:
    """``noise`` is that of one release of this phase's whole budget."""
    clip = (max_grad_norm or _CLIP * CLIP * task.clip) if noise else 1.0
    length = _LENGTH * task.length * run_length(noise, units, len(task.classes), width)
    step = min(length * (1 - _MOMENTUM) / steps, _LONGEST_STEP / task.curvature)
    return NormSettings(steps, batch_size, clip, lr or step / min(clip, 1.0))


class _Norm(nn.Module):
    """A norm layer whose scales are ``weight`` times ``unit``."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(norm.weight.detach().clone()), norm.bias, norm.eps
        self.unit = nn.Buffer(torch.ones_like(norm.weight))

    def forward(self, tokens: Tensor) -> Tensor:
        scaled = nn.functional.layer_norm(tokens, self.weight.shape, self.weight, None, self.eps)
        return torch.addcmul(self.bias, scaled, self.unit)


class _Top(nn.Module):
    """The classifier from its last blocks up, with the weights that train counted in units. It shares the others."""

    def __init__(self, model: TrainingModel) -> None:
        super().__init__()
        blocks: Any = last_blocks(model.backbone)
        blocks = copy.deepcopy(blocks, {id(weight): weight for weight in blocks.parameters()})
        for block in blocks:
            block.norm1, block.norm2 = _Norm(block.norm1), _Norm(block.norm2)
        self.features = nn.Sequential(*blocks, Pooling(model.backbone))
        self.head = copy.deepcopy(model.classifier.head)
        self.transform: FeatureTransform = model.first_transform
        self.eval()

    @property
    def norms(self) -> list[_Norm]:
        return [module for module in self.modules() if isinstance(module, _Norm)]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.transform(self.features(tokens)) / BIAS_INPUT) * (_HEAD_UNIT * BIAS_INPUT)

    def load(self, weights: Sequence[Tensor], units: Sequence[Tensor]) -> None:
        trained = (weight for weight in self.parameters() if weight.requires_grad)
        for own, weight, unit in zip(trained, weights, units, strict=True):
            own.detach().copy_(torch.where(unit == 0, 0.0, weight.detach() / unit))
        for norm, unit in zip(self.norms, units, strict=False):
            norm.unit.copy_(unit)


class NormLearner(NetworkLearner):
    settings_class = NormSettings
    frozen_share = 2 / 3

    @staticmethod
    def size(backbone: Backbone, lora_rank: int) -> int:
        return sum(map(len, _scales(backbone)))

    def unfreeze(self, lora_rank: int | None) -> None:
        for scale in _scales(self.model.backbone):
            scale.requires_grad_()

    def __init__(self, model: TrainingModel, lora_rank: int | None) -> None:
        super().__init__(model, lora_rank)
        self.module = self._top = _Top(model)
        self.front: Encoder = replace(model.encoder, module=first_blocks(model.backbone), identity=None)
        self.input_shape = tuple(self.front.synthetic_features.shape[1:])
        self._start = [weight.detach().clone() for weight in self.weights]
        self._measured: tuple[object, list[Tensor]] = None, []

    def configure(self, settings: NormSettings, probed: bool, private: bool) -> None:
        self.clipper(settings.max_grad_norm if private else math.inf)
        self._step_size = settings.step_size

    def require_room(self, images: int) -> None:
        self.front.require_room(images, 2 * self.model.backbone.width)  # The probe first caches float32 features.

    def update_rule(self, pace: float = 1.0) -> Preconditioned:
        return Preconditioned(Momentum(pace * self._step_size, _MOMENTUM), self.units)

    def examples(self, images: ImageSet, units: UnitIndex, curator: Curator) -> "NormExamples":
        return NormExamples(self, images, units, curator)

    def units(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """For each of ``weights``. In them, an output's gradient with respect to the scales has a norm of about 1."""
        transform = self.model.classifier.transform or self.model.first_transform
        key = is_damped(self.model.backbone), tensor_digests(transform.to_tensors().values())
        if self._measured[0] != key:
            self._measured = key, self._measure_units(transform)
        *_, head, bias = self._start
        size = _REAL_OVER_MADE_UP * float(weights[-2].detach().square().mean().sqrt())
        scales = [unit / size for unit in self._measured[1]]
        return [*scales, torch.full_like(head, _HEAD_UNIT), torch.full_like(bias, _HEAD_UNIT * BIAS_INPUT)]

    def _measure_units(self, transform: FeatureTransform) -> list[Tensor]:
        """Under heads of standard normal numbers, and at the starting weights, so that every party finds the same."""
        generator, top, start = torch.Generator().manual_seed(0), self._top, torch.stack(self._start[:-2])
        top.load(self._start, [torch.ones_like(weight) for weight in self._start])
        squares, scales = torch.zeros_like(start), [norm.weight for norm in top.norms]
        for _ in range(_MADE_UP_IMAGES):
            tokens = self.front.encode(_clouds(self.model.backbone.input_shape, generator)).to(start.device)
            with torch.inference_mode(False), torch.enable_grad():
                features = transform(top.features(tokens))
                head = torch.randn(features.shape, generator=generator).to(features)
                squares += (torch.stack(torch.autograd.grad(features, scales, head)) * start).square() / _MADE_UP_IMAGES
        floored = squares + _FLOOR * squares.mean(1, keepdim=True) + torch.finfo(squares.dtype).tiny
        return list(start.abs() * (floored * (squares / floored).sum().clamp(min=1)).rsqrt())

    def load_module(self) -> nn.Module:
        """``module``, once it has the model's present weights."""
        self._top.load(self.weights, self.units(self.weights))
        self._top.transform = self.model.classifier.transform or self.model.first_transform
        return self._top


class NormExamples:
    def __init__(self, learner: NormLearner, images: ImageSet, units: UnitIndex, curator: Curator) -> None:
        self._learner, self._units, self._curator = learner, units, curator
        own = units.numbers % curator.ranks.size == curator.ranks.rank  # A rank samples no other units.
        own[0] = True  # The preflight reads its shapes.
        self._tokens = learner.front.extract_to_disk(images.subset(own.nonzero()[:, 0].numpy()), "First blocks")
        self._rows, self._targets = own.cumsum(0) - 1, learner.model.task.targets(images.labels)

    def _load(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self._tokens[self._rows[indices]].float(), self._targets[indices]

    def gradient(self, mechanism: str, bound: float) -> Tensor:
        """With respect to the weights in their units."""
        self._learner.load_module()
        step = PrivateStep(self._learner.clipper(bound), self._load, self._units, self._curator, load_draws=False)
        return step.gradient(mechanism)

    @torch.no_grad()
    def losses(self) -> Tensor:
        top, model = self._learner.load_module(), self._learner.model
        parts = self._tokens.split(model.encoder.batch_size)
        return model.losses(torch.cat([top(part.to(model.device).float()).cpu() for part in parts]), self._targets)


def _scales(backbone: Backbone) -> list[Tensor]:
    blocks: Any = last_blocks(backbone)
    return [norm.weight for block in blocks for norm in (block.norm1, block.norm2)]


def _clouds(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """A made-up image that, like a real one, has more contrast in its coarse parts than in its fine ones."""
    image = torch.zeros(1, *shape)
    for side in (1, 2, 4, 8, 16, 32, 64):
        light, colour = (torch.randn(1, channels, side, side, generator=generator) for channels in (1, shape[0]))
        image += 0.6 * side**-0.6 * nn.functional.interpolate(light + 0.4 * colour, shape[1:], mode="bicubic")
    return image
