"""The default schedule: the recipe of ``finetune``, with each noisy sum spread over the sites of a cluster.

A round is one step. Each site sends a noisy gradient, and the server averages a cluster's and applies the learner's
own update rule. With one site this is ``finetune``.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from pydantic import Field

from hushtune.clipping.batches import split_like
from hushtune.errors import OptionError
from hushtune.federated.clustered.grouping import Outcome
from hushtune.federated.clustered.server import ClusteredServer
from hushtune.federated.clustered.settings import (
    CHOICE,
    FIRST,
    Settings,
    affordable_stages,
    first_share,
    grouping_settings,
)
from hushtune.federated.protocol import Federation
from hushtune.models.backbone import Backbone
from hushtune.privacy.calibration import Request
from hushtune.training.learners.learner import Learner
from hushtune.training.learners.network import BACKBONE
from hushtune.training.probe_rules import PROBE
from hushtune.training.recipe import Recipe, choose_recipe
from hushtune.training.update_rules import State

_OPENING = 0.7  # Round 1's gradient is stretched before clipping, so it is longer than the later ones.


class SharedSteps(Settings):
    recipe: dict[str, Any] = Field(description="The recipe for all sites' units together.")
    units: int = Field(ge=1, description="How many those are.")
    first_share: float = Field(0.0, ge=0, lt=1, description="The share of the budget for round 1's own mechanism.")

    @cached_property
    def parsed(self) -> Recipe:
        return Recipe.from_json(self.recipe)

    @property
    def grouping_rounds(self) -> int:
        return self.full_first_round + self.parsed.phases[0].steps

    @property
    def regrouping_rounds(self) -> int:
        """A site that moved late would get a model that others have trained."""
        return math.ceil(self.grouping_rounds / 4)

    def bound(self, training_round: int) -> float:
        return self.parsed.phases[self.phase(training_round)].max_grad_norm

    def mechanism(self, training_round: int) -> str:
        if training_round == 0 and self.full_first_round:
            return FIRST
        return PROBE if self.parsed.probe and self.phase(training_round) == 0 else BACKBONE

    def steps(self, mechanism: str, units: int) -> int:
        return 1

    def budget(self, units: int) -> list[Request]:
        """Every site samples at the same rate. What the method needs for itself is taken from the steps alone."""
        own = [Request(FIRST, share=self.first_share)] if self.full_first_round else []
        own += [Request(CHOICE, self.choices, share=self.choice_share)] if self.choices else []
        names = self.stages | self.label_stages
        stages = sum(r.share for r in self.parsed.requests() if r.name in names)
        rest = 1 - sum(request.share for request in own) / (1 - stages)
        return own + [
            replace(
                r,
                share=r.share * (1 if r.name in names else rest),
                batch_size=r.batch_size and r.batch_size * (units / self.units),
            )
            for r in self.parsed.requests()
        ]


def choose_shared_steps(federation: Federation, backbone: Backbone, tune: str) -> dict[str, Any]:
    options, sites, units = federation.options, len(federation.units), sum(federation.units.values())
    if options.local_epochs > 1 or options.first_batch_size or options.pull is not None:
        raise OptionError(
            "--local-epochs, --first-batch-size and --pull describe local DP-SGD, which trains one phase. "
            "Leave them out, or give --tune lp, damped, lora or fft, and no --epochs."
        )
    values = grouping_settings(federation, rounds=2)
    values["first_share"] = first_share(federation, backbone, tune) if values["full_first_round"] else 0.0
    share = 1 - values["first_share"] - values.get("choice_share", 0.0)
    recipe = choose_recipe(options, tune, backbone, units, federation.task, sites, share)
    if options.rounds:  # Then that is the number of the last phase's steps.
        epochs = (options.rounds - 1e-6) * (recipe.phases[-1].batch_size or units) / units
        shortened = options.model_copy(update={"epochs": epochs})
        recipe = choose_recipe(shortened, recipe.tune, backbone, units, federation.task, sites, share)
    if recipe.probe:
        values["stages"] = affordable_stages(recipe.probe.stages, sites, backbone.width)
        recipe = replace(recipe, probe=replace(recipe.probe, stages=values["stages"]))
    first, values["label_stages"] = recipe.phases[0], recipe.label_stages
    values |= grouping_settings(federation, values["full_first_round"] + first.steps)
    rounds = values["full_first_round"] + sum(phase.steps for phase in recipe.phases)
    return values | {"rounds": rounds, "max_grad_norm": first.max_grad_norm, "recipe": recipe.to_json(), "units": units}


class SharedStepsServer(ClusteredServer):
    """A site takes one step of size 1, so its update is its noisy gradient, negated."""

    _settings: SharedSteps

    def _step_sizes(self) -> list[float]:
        return [1.0] * len(self._models)

    def _pace(self, training_round: int, sites: Sequence[str]) -> float:
        """The recipe's steps suit all sites together. A smaller cluster has more noise, and takes shorter ones."""
        phase, share = self._settings.phase(training_round), self._settings.first_share
        learner, part = self._learners.phases[phase], 1.0
        if learner is self._learners.probe:  # Round 1 and the rest divide the whole budget's length by their shares.
            first = self._settings.mechanism(training_round) == FIRST
            part = (_OPENING * share if first else 1 - share) / math.sqrt(1 - share)
        return part * self._affordable_pace(learner, sites) / self._full_paces[phase]

    def _affordable_pace(self, learner: Learner, sites: Collection[str]) -> float:
        steps = self._plans[next(iter(sites))][learner.mechanism].count
        return learner.pace(self._deviation(sites, learner.mechanism, 1.0) / math.sqrt(steps), self._units(sites))

    @cached_property
    def _full_paces(self) -> list[float]:
        return [self._affordable_pace(learner, self._plans) for learner in self._learners.phases]

    def _trained(self, cluster: int, sites: list[str], outcome: Outcome) -> torch.Tensor:
        phase, total = self._settings.phase(outcome.number), self._units(sites)
        weights = self._models[cluster].clone()
        gradient = torch.zeros_like(weights)
        for site in sites:
            gradient.sub_(outcome.updates[site], alpha=self._plans[site].units / total)
        learner, pace = self._learners.phases[phase], self._pace(outcome.number, sites)
        if self._settings.mechanism(outcome.number) == FIRST:
            learner.opening_rule(pace).step(split_like(weights, learner.weights), gradient, {})
        else:
            learner.update_rule(pace).step(split_like(weights, learner.weights), gradient, self._rule_state(cluster))
        return weights

    def _rule_state(self, cluster: int) -> State:
        return self._carried.setdefault("rules", {}).setdefault(cluster, {})

    def _after_round(self, training_round: int) -> None:
        settings, phase = self._settings, self._settings.phase(training_round)
        learner = self._learners.phases[phase]
        if self._grouping.pulls:
            anchor, pull = self._mean_model(), settings.total_pull / settings.parsed.phases[phase].steps
            self._models = [model.lerp(anchor, pull / (1 + pull)) for model in self._models]
        if training_round + 1 in (settings.grouping_rounds, settings.rounds):
            for cluster, sites in self._members().items():
                self._models[cluster] = weights = self._models[cluster].clone()
                rule = learner.update_rule(self._pace(training_round, sites))
                rule.finish(split_like(weights, learner.weights), self._rule_state(cluster))
            self._carried = {}
        if settings.phase(training_round + 1) != phase:
            self._models = list(map(self._learners.after_probe, self._models))

    def _learned(self, outcome: Outcome) -> Mapping[str, torch.Tensor]:
        paths = self._carried.setdefault("paths", {})
        paths |= {site: paths.get(site, 0) + update for site, update in outcome.updates.items()}
        return {site: paths[site] for site in outcome.updates}
