"""The server's half: it holds the global prompt, and steps it along what the sites release."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hushtune.federated.prompts.course import Course, Stage, unpack
from hushtune.federated.prompts.descent import Descent
from hushtune.federated.prompts.examples import offset_gradient
from hushtune.federated.prompts.levels import Levels
from hushtune.federated.prompts.local import contrast
from hushtune.federated.prompts.settings import GLOBAL, PROMPT_GRADIENT, decay
from hushtune.federated.protocol import Message
from hushtune.models.prompting.passes import Pass
from hushtune.privacy.mechanism import Contributor, aggregate
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness

_OFFSET_LR, _LONGEST_OFFSET_STEP = 2.0, 1.0  # Per class beyond the first, and in logits.

Replies = Mapping[str, Mapping[str, Tensor]]


class PromptServer:
    def __init__(self, course: Course, plans: Mapping[str, Plan], randomness: Randomness) -> None:
        self._course, self._plans, self._randomness = course, plans, randomness
        total = sum(course.federation.units.values())
        # Fixed beforehand: a site that drops out leaves the others' weights, and the noise, as they were.
        self._weights = {site: units / total for site, units in course.federation.units.items()}
        self._tensors = {"prompt": course.texts.start, "offsets": torch.zeros(len(course.federation.classes))}
        self._tensors["centre"] = torch.zeros(course.texts.model.width)
        self._descent = Descent()
        self._run: Pass | None = None
        self._answers: list[int] = []
        self._prepare(course.stage(0))

    def requests(self, number: int) -> Mapping[str, Message]:
        tensors = {name: self._tensors[name] for name in self._course.request_shapes(number)}
        return dict.fromkeys(self._weights, Message(tensors))

    def absorb(self, number: int, replies: Mapping[str, Message]) -> None:
        course, stage = self._course, self._course.stage(number)
        received = {site: unpack(reply, course.reply_shapes(number)) for site, reply in replies.items()}
        self._answers = [*self._answers, len(received)]
        if stage is Stage.FINAL:
            return
        if received and stage is Stage.CENTRE:
            self._tensors["centre"] = normalize(self._average(received, "mean"), dim=0)
        elif received:
            self._step(course.step(number), *self._gradients(stage, received))
        self._prepare(course.stage(number + 1))

    def _prepare(self, following: Stage) -> None:
        course, self._run = self._course, None
        if following is Stage.SHARED:  # Kept in the state, so that a restarted server asks with the same bytes.
            self._run = course.texts.run(self._tensors["prompt"])
            self._tensors["texts"] = self._levels().imposed(self._run.features)
        elif following is Stage.FINAL and course.settings.in_features:
            self._tensors["prompt"] = self._levels().settle(self._tensors["prompt"])

    def _levels(self) -> Levels:
        return Levels(self._course.texts, self._tensors["centre"], self._tensors["offsets"])

    def _average(self, received: Replies, name: str) -> Tensor:
        return torch.stack([self._weights[site] * reply[name] for site, reply in received.items()]).sum(0)

    def _gradients(self, stage: Stage, received: Replies) -> tuple[Tensor, Tensor | None]:
        """Of the prompt, and of the offsets if there are any."""
        course = self._course
        if stage is Stage.SHARED:
            run, noisy = (
                self._run or course.texts.run(self._tensors["prompt"]),
                self._average(received, "text_gradient"),
            )
            steering = self._levels().steering(run.features, noisy)
            if course.contrastive:
                steering += contrast(run.features, run.features, course.texts.zero_shot)[0]
            return run.pull_back(steering[None])[0], offset_gradient(noisy, self._tensors["centre"])
        if course.settings.in_features:
            return self._average(received, "gradient"), self._average(received, "offset_gradient")
        sums = {site: reply["sum"] for site, reply in received.items()}
        noisy = self.noised_sum(sums)
        return (noisy + self._average(received, "gradient") if course.contrastive else noisy), None

    def noised_sum(self, sums: Mapping[str, Tensor]) -> Tensor:
        """The only use of what the sites entrust without noise."""
        return aggregate(sums, self.roster, self._tensors["prompt"], self._randomness)

    @cached_property
    def roster(self) -> dict[str, Contributor]:
        """In prompt space: every site's weight, over its expected batch, and what its plan asks of the noise."""
        roster = {}
        for site, weight in self._weights.items():
            plan = self._plans[site]
            mechanism = plan[PROMPT_GRADIENT]
            roster[site] = Contributor(
                weight / (mechanism.sample_rate * plan.units),
                self._course.settings.max_grad_norm,
                mechanism.channel(GLOBAL).noise_multiplier,
            )
        return roster

    def _step(self, step: int, gradient: Tensor, of_offsets: Tensor | None) -> None:
        settings, tensors = self._course.settings, self._tensors
        pace = settings.trust * decay(step, settings.rounds)
        tensors["prompt"] = tensors["prompt"] + self._descent.step(
            gradient, pace * settings.lr * self._course.texts.size
        )
        if of_offsets is not None:  # A class has about 1/classes of the images, and so of the curvature.
            change = _OFFSET_LR * (len(of_offsets) - 1) * of_offsets
            tensors["offsets"] = tensors["offsets"] - pace * change.clamp(-_LONGEST_OFFSET_STEP, _LONGEST_OFFSET_STEP)

    def shared(self) -> Message:
        return Message({"prompt": self._tensors["prompt"][None]})

    def diagnostics(self) -> dict[str, Any]:
        texts = self._course.texts
        return {
            "template": texts.template,
            "prompt_length": texts.length,
            "moved": float((self._tensors["prompt"] - texts.start).norm()) / texts.size,
            "answers": self._answers,
        }

    def state(self) -> dict[str, Any]:
        return {"tensors": dict(self._tensors), "descent": self._descent.state(), "answers": self._answers}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._tensors, self._answers, self._run = dict(state["tensors"]), state["answers"], None
        self._descent.restore(state["descent"])
