"""The two phases of fine-tuning: the probe on cached features, then the backbone."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from hushtune.data import ImageSet
from hushtune.errors import DataError
from hushtune.models.backbone import Backbone
from hushtune.models.devices import choose_device
from hushtune.models.last_blocks import is_damped
from hushtune.options.finetune import FinetuneOptions
from hushtune.options.registry import DAMPED
from hushtune.privacy.mechanism import Curator
from hushtune.support import console
from hushtune.tasks import Task
from hushtune.training.learners.network import BACKBONE, NetworkLearner
from hushtune.training.learners.probe import ProbeLearner
from hushtune.training.likeness import ALIKE, LIKENESS
from hushtune.training.model import TrainingModel
from hushtune.training.noisy_sums import NoisySums
from hushtune.training.probe_rules import PROBE
from hushtune.training.recipe import Recipe
from hushtune.training.transform import BOUNDS, FeatureTransform, refine
from hushtune.training.update_rules import State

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

    def __init__(self, backbone: Backbone, task: Task, recipe: Recipe, options: FinetuneOptions) -> None:
        precision = options.precision if recipe.probe else "float32"
        self.model = TrainingModel(
            backbone, task, choose_device(options.device), precision, options.seed, options.micro_batch
        )
        if recipe.tune in DAMPED:
            self.model.damp()
        self.recipe, self._private = recipe, options.epsilon < math.inf
        self._probe, self.network = recipe.learners(self.model, self._private)
        self._rule_state: State = {}

    @property
    def tune(self) -> str:
        """The recipe's mode, unless the likeness of the images has led to damping."""
        damped = self.recipe.likeness_batch and is_damped(self.model.backbone)
        return {then: mode for mode, then in DAMPED.items()}[self.recipe.tune] if damped else self.recipe.tune

    def fit(
        self,
        images: ImageSet,
        curator: Curator,
        checkpoint: Callable[[], None] = lambda: None,
        watchers: Sequence[Watcher] = (),
        selector: Selector | None = None,
    ) -> None:
        """Spend what is left of the curator's plan. ``checkpoint`` is called where ``state`` is worth saving."""
        sums = NoisySums(images, curator)
        if not curator.used:  # An audit trains one of these many times.
            self.model.task = replace(self.model.task, summary=())
        for stage in (stage for stage in self.model.task.stages if stage in sums.plan and curator.left(stage)):
            task = self.model.task
            mean, deviation = sums.label_statistic(task, stage), sums.plan.deviation(stage, task.bound(stage))
            self.model.task = task.refined(stage, mean, deviation, sums.plan.units)
        if LIKENESS in sums.plan and curator.left(LIKENESS):
            if alike := sums.likeness(self.model.encoder) > ALIKE:
                self.model.damp()
            checkpoint()  # Before anything shows the answer, which a resumed run would otherwise draw anew.
            if alike:
                console.note("The images look alike to the backbone's last blocks, so those are damped.")
        if self._probe and curator.left(PROBE):
            self._train_probe(self._probe, sums)
            checkpoint()
        if self.network:
            self._train_backbone(self.network, sums, curator, checkpoint, watchers, selector)
            self.network, self._rule_state = None, {}
            checkpoint()

    def _train_probe(self, probe: ProbeLearner, sums: NoisySums) -> None:
        settings, transform, state = self.recipe.probe, self.model.first_transform, State()
        assert settings is not None
        sums.prepare(probe)
        for stage in settings.stages:
            mean = sums.statistic(probe, stage, transform)
            transform = refine(stage, transform, mean, sums.plan.deviation(stage, BOUNDS[stage]), sums.plan.units)
        self.model.classifier.transform = transform
        probe.weights[0].zero_()
        rule, bound = probe.update_rule(), settings.max_grad_norm if self._private else math.inf
        with console.progress("Probe", settings.steps) as advance:
            for _ in range(settings.steps):
                rule.step(probe.weights, sums.gradient(probe, PROBE, bound), state)
                advance()
        rule.finish(probe.weights, state)
        probe.commit()
        sums.forget(probe)

    def _train_backbone(
        self,
        network: NetworkLearner,
        sums: NoisySums,
        curator: Curator,
        checkpoint: Callable[[], None],
        watchers: Sequence[Watcher],
        selector: Selector | None,
    ) -> None:
        rule, bound = network.update_rule(), self.recipe.phases[-1].max_grad_norm if self._private else math.inf
        watching, saved = [*watchers, *([selector] if selector else [])], time.monotonic()
        sums.prepare(network)

        def observe() -> str:
            return " ".join(filter(None, [watcher.observe(curator.used[BACKBONE]) for watcher in watching]))

        with console.progress("Backbone", curator.plan[BACKBONE].count, curator.used[BACKBONE]) as advance:
            if not curator.used[BACKBONE]:
                advance(0, observe())
            while curator.left(BACKBONE) and not (selector and curator.ranks.on_one(lambda: selector.stop)):
                try:
                    rule.step(network.weights, sums.gradient(network, BACKBONE, bound), self._rule_state)
                except DataError as error:
                    raise DataError(f"{error}\nPut the data back as it was, then add --resume.") from error
                advance(1, observe())
                if time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS:
                    checkpoint()
                    saved = time.monotonic()
        if selector:
            selector.choose()

    def state(self) -> dict[str, Any]:
        classifier = self.model.classifier
        return {
            "done": self.network is None,
            "labels": self.model.task.summary,
            "weights": classifier.trained(),
            "transform": classifier.transform.to_tensors() if classifier.transform else None,
            "optimizer": {"state": self._rule_state},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        classifier = self.model.classifier
        for name, parameter in classifier.trained().items():
            parameter.copy_(state["weights"][name])
        self.model.task = replace(self.model.task, summary=state.get("labels", ()))
        if state["transform"]:
            classifier.transform = FeatureTransform.from_tensors(state["transform"])
        self._rule_state = state["optimizer"]["state"] if state["optimizer"] else {}
        self.network = None if state["done"] else self.network
