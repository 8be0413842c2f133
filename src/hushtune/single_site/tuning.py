"""The two phases of fine-tuning: the probe on cached features, then the backbone."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from hushtune.clipping import Clipper
from hushtune.data import ImageSet
from hushtune.errors import DataError
from hushtune.models.backbone import Backbone
from hushtune.models.classifier import Classifier, cross_entropy
from hushtune.models.features import Encoder
from hushtune.privacy.mechanism import Curator
from hushtune.single_site.optimizer import BackboneAdam
from hushtune.single_site.recipe import BACKBONE, Recipe
from hushtune.support import console
from hushtune.training.probe_fit import fit_probe
from hushtune.training.step import PrivateStep
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex

_SECONDS_BETWEEN_CHECKPOINTS = 30.0


class Watcher(Protocol):
    """Looks at the model between steps of the backbone."""

    def observe(self, step: int) -> str:
        """Returns a few words for the progress bar, or none."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Selector(Watcher, Protocol):
    """The one watcher that may steer, because it sees public data only."""

    @property
    def stop(self) -> bool: ...

    def choose(self) -> None:
        """Put the best weights back in the model."""


class FineTuning:
    """Building one runs every check that needs no data, so a model is refused before any budget is spent."""

    def __init__(
        self,
        backbone: Backbone,
        recipe: Recipe,
        classes: int,
        device: torch.device,
        private: bool,
        precision: str = "auto",
        seed: int = 0,
    ) -> None:
        self.recipe, self.device = recipe, device
        self.encoder = Encoder.of(backbone, device, precision if recipe.probe else "float32")
        self.guess = FeatureTransform.first_guess(self.encoder.synthetic_features)
        self.transform: FeatureTransform | None = None
        self.model = Classifier(backbone, classes, seed).to(device)
        self.clipper: Clipper | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._done = False
        if settings := recipe.backbone:
            self.model.unfreeze(settings.lora_rank, seed)
            self.clipper = Clipper(self.model, cross_entropy, settings.max_grad_norm if private else math.inf)
            self.clipper.preflight(torch.zeros(1, *self.encoder.input_shape), torch.zeros(1, dtype=torch.int64))
            boost = self._boost_head(self.clipper, settings.head_lead) if settings.head_lead else 1.0
            # The probe's transform leaves features a norm of 1.
            self._optimizer = BackboneAdam(self.model, settings, 1.0 if recipe.probe else self.guess.gain / boost)

    def _boost_head(self, clipper: Clipper, lead: float) -> float:
        """Magnify the features and shrink the head by one factor, which a made-up image decides.

        The logits stay as they are. But a backbone's gradient can take nearly all of the clip norm, and leave a
        fresh head too little to learn from.
        """
        pixels = torch.rand(1, *self.encoder.input_shape, generator=torch.Generator().manual_seed(0))
        gradients = clipper(pixels, torch.zeros(1, dtype=torch.int64))
        head = float(gradients.pop("head.weight").norm())
        rest = math.hypot(*(float(part.norm()) for name, part in gradients.items() if name != "head.bias"))
        if not 0 < head < lead * rest:
            return 1.0
        boost = 2.0 ** round(math.log2(lead * rest / head))
        self.model.head.weight.detach().div_(boost)
        self._use(FeatureTransform(torch.zeros_like(self.guess.center), boost))
        return boost

    def fit(
        self,
        images: ImageSet,
        curator: Curator,
        checkpoint: Callable[[], None] = lambda: None,
        watchers: Sequence[Watcher] = (),
        selector: Selector | None = None,
    ) -> None:
        """Spend what is left of the curator's plan. ``checkpoint`` is called where ``state`` is worth saving."""
        if self._done:
            return
        labels, units = torch.from_numpy(images.labels), UnitIndex(images.units)
        if self.recipe.probe and self.transform is None:
            features = self.encoder.extract(images, curator.ranks).to(self.device)
            transform, weight, bias = fit_probe(
                features, labels, units, len(images.classes), self.guess, self.recipe.probe, curator
            )
            del features
            self.model.head.load_state_dict({"weight": weight, "bias": bias})
            self._use(transform)
            checkpoint()
        if self.clipper is not None:

            def load(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
                return self.encoder.inputs(images, indices.tolist()), labels[indices]

            self._train_backbone(
                PrivateStep(self.clipper, load, units, curator, load_draws=False), checkpoint, watchers, selector
            )
        self._done, self._optimizer = True, None
        checkpoint()

    def _use(self, transform: FeatureTransform) -> None:
        self.transform = self.model.transform = transform

    def _train_backbone(
        self, step: PrivateStep, checkpoint: Callable[[], None], watchers: Sequence[Watcher], selector: Selector | None
    ) -> None:
        assert self._optimizer is not None
        curator, saved = step.curator, time.monotonic()
        watching = [*watchers, *([selector] if selector else [])]

        def observe() -> str:
            return " ".join(filter(None, [watcher.observe(curator.used[BACKBONE]) for watcher in watching]))

        with console.progress("Backbone", curator.plan[BACKBONE].count, curator.used[BACKBONE]) as advance:
            if not curator.used[BACKBONE]:
                advance(0, observe())
            while curator.left(BACKBONE) and not (selector and curator.ranks.on_first(lambda: selector.stop)):
                try:
                    step(BACKBONE, self._optimizer)
                except DataError as error:
                    raise DataError(f"{error}\nPut the data back as it was, then add --resume.") from error
                advance(1, observe())
                if time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS:
                    checkpoint()
                    saved = time.monotonic()
        if selector:
            selector.choose()

    def raw_head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and bias on the backbone's own features."""
        weight, bias = self.model.head.weight.detach().cpu(), self.model.head.bias.detach().cpu()
        return self.transform.fold(weight, bias) if self.transform else (weight, bias)

    def logits(self, images: ImageSet, title: str = "Testing") -> torch.Tensor:
        """What the released model gives. Features of a backbone that never trains come from the cache."""
        encoder = Encoder.of(self.model.backbone, self.device, cached=self.clipper is None)
        return torch.nn.functional.linear(encoder.extract(images, title=title), *self.raw_head())

    def state(self) -> dict[str, Any]:
        return {
            "done": self._done,
            "weights": self.model.trained(),
            "transform": self.transform.to_tensors() if self.transform else None,
            "optimizer": self._optimizer.state_dict() if self._optimizer else None,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._done = state["done"]
        for name, parameter in self.model.trained().items():
            parameter.copy_(state["weights"][name])
        if state["transform"]:
            self._use(FeatureTransform.from_tensors(state["transform"]))
        if state["optimizer"] and self._optimizer:
            self._optimizer.load_state_dict(state["optimizer"])
