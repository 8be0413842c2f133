"""The server's half: agree on a feature transform, then average the sites' models within clusters."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hushtune.federated.clustered.grouping import Assignment, FedAvg, Outcome
from hushtune.federated.clustered.settings import FIRST, GRADIENT
from hushtune.federated.clustered.site import transform_in
from hushtune.federated.clustered.task import Task
from hushtune.federated.messages import MessageError
from hushtune.federated.protocol import Message
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness
from hushtune.training.transform import BOUNDS, FeatureTransform, refine


class ClusteredServer:
    """It never changes a tensor in place, so requests and states may share them."""

    def __init__(self, task: Task, grouping: FedAvg, plans: Mapping[str, Plan], randomness: Randomness) -> None:
        self._grouping, self._settings, self._plans, self._randomness = grouping, grouping.settings, plans, randomness
        self._stages = self._settings.ordered_stages
        guess = task.first_transform()
        self._transform = guess.to_tensors() if guess else {}
        self._uninformed = list(plans)  # The sites that may lack the final transform.
        self._assignment = grouping.start()
        self._models = [task.start] * (max(self._assignment.values()) + 1)
        self._history: list[list[int]] = []
        self._known_sizes: dict[tuple[str, ...], float] = {}

    def requests(self, number: int) -> Mapping[str, Message]:
        training_round = number - len(self._stages)
        if training_round < 0:
            return dict.fromkeys(self._plans, Message(self._transform))
        messages = self._messages(training_round)
        requests = {site: messages[cluster] for site, cluster in self._assignment.items()}
        for site in self._uninformed:
            requests[site] = Message({**requests[site].tensors, **self._transform}, requests[site].fields)
        return requests

    def _messages(self, training_round: int) -> list[Message]:
        """For the sites of each cluster."""
        if training_round == self._settings.rounds:
            return [Message({"model": model}, {"cluster": i}) for i, model in enumerate(self._models)]
        sizes = self._step_sizes()
        if (settled := self._grouping.choice(training_round)) is not None:
            tensors, fields = {"models": torch.stack(self._models)}, {"step_sizes": sizes, "settled": settled}
            return [Message(tensors, {"cluster": i, **fields}) for i in range(len(sizes))]
        messages = [
            Message({"model": model}, {"cluster": i, "step_size": sizes[i]}) for i, model in enumerate(self._models)
        ]
        return self._pulled(messages) if self._grouping.pulls else messages

    def _pulled(self, messages: list[Message]) -> list[Message]:
        settings, total = self._settings, sum(plan.units for plan in self._plans.values())
        anchor, pulled = torch.zeros_like(self._models[0]), list(messages)
        for site, cluster in self._assignment.items():
            anchor.add_(self._models[cluster], alpha=self._plans[site].units / total)
        for site, cluster in self._assignment.items():
            message, plan, pull = messages[cluster], self._plans[site], settings.pull
            if pull is None:
                pull = settings.total_pull / (self._step_size((site,)) * plan[GRADIENT].count)
            pulled[cluster] = Message({**message.tensors, "anchor": anchor}, {**message.fields, "pull": pull})
        return pulled

    def _step_size(self, sites: tuple[str, ...]) -> float:
        if sites not in self._known_sizes:
            self._known_sizes[sites] = self._settings.step_size(*self._problem(sites))
        return self._known_sizes[sites]

    def _problem(self, sites: Sequence[str]) -> tuple[list[Plan], int, float]:
        """What the rules for step sizes go by. A network's curvature isn't measured, so it gets the default."""
        curvature = (transform_in(self._transform) or FeatureTransform).curvature
        return [self._plans[site] for site in sites], len(self._models[0]), curvature

    def _step_sizes(self) -> list[float]:
        members = _members(self._assignment)
        alone = [next(iter(self._plans))]  # Whoever moves to an empty cluster trains there alone.
        return [self._step_size(tuple(members.get(cluster, alone))) for cluster in range(len(self._models))]

    def absorb(self, number: int, replies: Mapping[str, Message]) -> None:
        training_round = number - len(self._stages)
        if training_round < 0:
            self._refine(self._stages[number], _tensors(replies, "mean"))
            return
        if training_round < self._settings.rounds:
            self._average(training_round, replies)
        self._uninformed = [site for site in self._uninformed if site not in replies]

    def _refine(self, stage: str, means: Mapping[str, torch.Tensor]) -> None:
        """Sites weigh N², the inverse of their noise's variance at one epsilon; without noise they weigh N."""
        transform, plans = transform_in(self._transform), [self._plans[site] for site in means]
        if transform is None or not means:
            return
        weights = [plan.units ** (2 if plan.private else 1) for plan in plans]
        total, variance, mean = sum(weights), 0.0, torch.zeros(next(iter(means.values())).shape)
        for weight, plan, measured in zip(weights, plans, means.values(), strict=True):
            mean.add_(measured, alpha=weight / total)
            variance += (weight / total * plan.deviation(stage, BOUNDS[stage])) ** 2
        refined = refine(stage, transform, mean, math.sqrt(variance), sum(plan.units for plan in plans))
        self._transform = {name: tensor.contiguous() for name, tensor in refined.to_tensors().items()}

    def _average(self, training_round: int, replies: Mapping[str, Message]) -> None:
        trained, updates = dict(self._assignment), _tensors(replies, "update")
        if self._grouping.choice(training_round) is not None:
            for site, reply in replies.items():
                trained[site] = reply.fields.get("cluster", -1)
                if type(trained[site]) is not int or not 0 <= trained[site] < len(self._models):
                    raise MessageError(f"The reply of '{site}' names no cluster. Run one version of hushtune.")
        sizes = self._step_sizes()
        outcome = Outcome(training_round, trained, updates, sizes, self._models)
        grouped = self._grouping.regroup(outcome, self._plans)
        count = max(max(grouped.values()) + 1, self._grouping.memory.get("clusters", 1))
        models = self._models + [self._models[0]] * (count - len(self._models))
        for cluster, sites in _members({site: grouped[site] for site in updates}).items():
            gain = 1.0
            if self._settings.mechanism(training_round) == FIRST:  # Its step size was chosen before the clusters.
                gain = self._settings.first_step_size(*self._problem(sites)) / sizes[0]
            models[cluster] = self._mean(sites, outcome, gain)
        self._models, self._assignment = models, self._grouping.next(outcome, grouped, self._randomness)
        self._history.append(list(grouped.values()))

    def _mean(self, sites: list[str], outcome: Outcome, gain: float) -> torch.Tensor:
        """The sites' trained models, weighted by their N."""
        total = sum(self._plans[site].units for site in sites)
        mean, starts = torch.zeros_like(self._models[0]), defaultdict[int, int](int)
        for site in sites:
            mean.add_(outcome.updates[site], alpha=gain * self._plans[site].units / total)
            starts[outcome.assignment[site]] += self._plans[site].units
        for cluster, units in starts.items():
            mean.add_(self._models[cluster], alpha=units / total)
        return mean

    def shared(self) -> Message:
        models = {f"model-{cluster}": self._models[cluster] for cluster in set(self._assignment.values())}
        return Message(models | self._transform, {"assignment": dict(self._assignment)})

    def diagnostics(self) -> dict[str, Any]:
        return {
            "assignment": dict(self._assignment),
            "history": self._history,
            "step_sizes": self._step_sizes(),
            "first_round": self._grouping.memory or None,
        }

    def state(self) -> dict[str, Any]:
        return {
            "transform": self._transform,
            "uninformed": self._uninformed,
            "assignment": self._assignment,
            "models": self._models,
            "history": torch.tensor(self._history, dtype=torch.int64),
            "memory": self._grouping.memory,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._transform, self._uninformed = state["transform"], state["uninformed"]
        self._assignment, self._models = state["assignment"], state["models"]
        self._history, self._grouping.memory = state["history"].tolist(), state["memory"]


def _members(assignment: Assignment) -> dict[int, list[str]]:
    members: dict[int, list[str]] = {}
    for site, cluster in assignment.items():
        members.setdefault(cluster, []).append(site)
    return members


def _tensors(replies: Mapping[str, Message], name: str) -> dict[str, torch.Tensor]:
    try:
        return {site: reply.tensors[name].float() for site, reply in replies.items()}
    except KeyError:
        raise MessageError(f"A reply lacks its {name}. Run the same version of hushtune everywhere.") from None
