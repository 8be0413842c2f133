"""The site's half, which is the same for all clustered methods.

A stage's request holds the transform so far, and its reply a noisy ``mean``. A round of training brings
either one ``model``, or several ``models`` to choose from by loss, and its reply is the ``update`` and the
``cluster`` it belongs to. The last request brings the site's final model.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hushtune.data.imageset import ImageSet
from hushtune.federated.clustered.settings import CHOICE, FIRST, LOSS_BOUND, Settings
from hushtune.federated.clustered.task import Task
from hushtune.federated.messages import MessageError
from hushtune.federated.protocol import Message
from hushtune.models.classifier import cross_entropy
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.sums import clip_rows
from hushtune.training.transform import FeatureTransform

_MARGIN = 2 * math.sqrt(2)  # Two deviations of the noise in a difference of two losses.


def transform_in(tensors: Mapping[str, torch.Tensor]) -> FeatureTransform | None:
    return FeatureTransform.from_tensors(tensors) if "center" in tensors else None


class ClusteredSite:
    def __init__(self, task: Task, settings: Settings, images: ImageSet, curator: Curator) -> None:
        self._task, self._settings, self._curator = task, settings, curator
        self._stages = settings.ordered_stages
        self._learner = task.learner(images, curator)
        self._transform: dict[str, torch.Tensor] = {}
        self._final: Message | None = None

    def reply(self, number: int, request: Message) -> Message:
        training_round = number - len(self._stages)
        if training_round < 0:
            if not {"center", "scalars"} <= request.tensors.keys():
                raise _malformed(number)
            transform = FeatureTransform.from_tensors(request.tensors)
            return Message({"mean": self._learner.measure(self._stages[number], transform)})
        if not self._transform and self._task.family == "probe":
            if not {"center", "scalars"} <= request.tensors.keys():
                raise _malformed(number)
            self._adopt({k: v for k, v in request.tensors.items() if k in ("center", "scalars", "basis")})
        if training_round < self._settings.rounds:
            return self._train(number, self._settings.mechanism(training_round), request)
        if "model" not in request.tensors or type(request.fields.get("cluster")) is not int:
            raise _malformed(number)
        self._final = Message({"model": request.tensors["model"].float()}, {"cluster": request.fields["cluster"]})
        return Message()

    def _adopt(self, transform: dict[str, torch.Tensor]) -> None:
        self._learner.adopt(FeatureTransform.from_tensors(transform))
        self._transform = transform

    def _train(self, number: int, mechanism: str, request: Message) -> Message:
        tensors, fields, device = request.tensors, request.fields, self._task.device
        try:
            cluster, pull = int(fields["cluster"]), float(fields.get("pull", 0.0))
            if "models" in tensors:
                step_sizes = [float(fields["step_sizes"][i]) for i in range(len(tensors["models"]))]
                step_sizes[cluster]
            else:
                start, step_size = tensors["model"], float(fields["step_size"])
            anchor = tensors["anchor"].to(device) if pull else None
        except (KeyError, IndexError, TypeError, ValueError):
            raise _malformed(number) from None
        if "models" in tensors:
            cluster = self._choose(tensors["models"], cluster, bool(fields.get("settled")))
            start, step_size = tensors["models"][cluster], step_sizes[cluster]
        bound, stretch = self._settings.max_grad_norm, 1.0
        if mechanism == FIRST:  # Clusters are counted against the bound, so this round is clipped even without privacy.
            stretch = self._settings.first_stretch
        elif not self._curator.plan.private:
            bound = math.inf
        start = start.to(device, torch.float32)
        weights = start.clone()
        for _ in range(self._settings.steps(mechanism, self._curator.plan.units)):
            weights.sub_(self._learner.gradient(weights, mechanism, bound / stretch), alpha=step_size * stretch)
            if anchor is not None:  # The pull reads no data. Its implicit step is stable at any strength.
                weights.lerp_(anchor.to(weights), 1 - 1 / (1 + step_size * abs(pull)))
        return Message({"update": weights.sub_(start).cpu()}, {"cluster": cluster})

    def _choose(self, models: torch.Tensor, current: int, settled: bool) -> int:
        """The model of least noisy loss. A ``settled`` site moves only for a gap that noise doesn't explain.

        A unit's losses are centred, since only differences matter, and clipped: the sensitivity is the bound.
        """
        plan, sample = self._curator.plan, self._curator.sample(CHOICE)
        losses = torch.stack([self._learner.unit_losses(m.to(self._task.device, torch.float32)) for m in models], 1)
        centred = (losses - losses.mean(1, keepdim=True)).cpu()[sample.units]
        means = sample.release(clip_rows(centred, LOSS_BOUND if plan.private else math.inf))
        margin = _MARGIN * plan.deviation(CHOICE, LOSS_BOUND) if settled else 0.0
        return int(means.argmin()) if means[current] - means.min() > margin else current

    def result(self) -> Message:
        assert self._final is not None
        return Message({**self._final.tensors, **self._transform}, self._final.fields)

    def logits(self, images: ImageSet) -> torch.Tensor:
        return self._learner.logits(self.result().tensors["model"], images, training=True)

    def evaluate(self, own: ImageSet, others: Sequence[ImageSet]) -> dict[str, Any]:
        logits = self._learner.logits(self.result().tensors["model"], own, training=False)
        labels = torch.from_numpy(own.labels)
        return {
            "accuracy": float((logits.argmax(1) == labels).double().mean()),
            "loss": float(cross_entropy(logits, labels).mean()),
            "test_images": len(own),
        }

    def state(self) -> dict[str, Any]:
        final = self._final and {"tensors": dict(self._final.tensors), "fields": dict(self._final.fields)}
        return {"transform": self._transform, "final": final}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._transform, self._final = {}, state["final"] and Message(**state["final"])
        if state["transform"]:
            self._adopt(state["transform"])


def _malformed(number: int) -> MessageError:
    return MessageError(f"The request of round {number} is incomplete. Run the same version of hushtune everywhere.")
