"""All attacks on one subject, as the contents of ``audit.json``."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtune.auditing import bounds, gradients, membership, roc
from hushtune.auditing.canaries import Canaries, share_out, trials
from hushtune.auditing.datasets import only, whole
from hushtune.auditing.hooks import Chance, Hooks
from hushtune.auditing.membership import Sighting
from hushtune.auditing.rehearsal import ROUNDING, TEST_IMAGES, Findings, rehearse
from hushtune.auditing.subjects import Model, Subject
from hushtune.auditing.verdict import verdict
from hushtune.data import ImageSet
from hushtune.errors import DataError
from hushtune.models.devices import choose_device
from hushtune.options.audit import FEWEST_CANARIES, AuditOptions
from hushtune.support import console

FORMAT = 1
_UNITS_A_CANARY = 4
_GRADIENT_CANARIES = 30_000
_MOST_QUICK_RUNS = 8
_SHADOWS = 50


def require_enough(units: Mapping[str, int], options: AuditOptions) -> None:
    """Canaries replace a quarter of the units, or if asked for, up to half."""
    total = sum(units.values())
    needed = max(_UNITS_A_CANARY * FEWEST_CANARIES, 2 * len(units), 2 * (options.canaries or 0))
    if total < needed:
        fewer = ", or fewer --canaries" if needed == 2 * (options.canaries or 0) else ""
        raise DataError(
            f"The data has {total:,} units (images, unless --unit is given), too few for a meaningful bound: this "
            f"audit needs at least {needed:,}, and is the sharper the more it has. Give it more data{fewer}."
        )


class Audit:
    """Building one plans everything, and reads no image. ``tests`` are scored beside the attacks."""

    def __init__(
        self, subject: Subject, images: Mapping[str, ImageSet], tests: Mapping[str, ImageSet], options: AuditOptions
    ) -> None:
        self._subject, self._images, self._tests, self._options = subject, images, tests, options
        self._units = {party: own.unit_count for party, own in images.items()}
        self._halved = subject.resized({party: membership.half_size(count) for party, count in self._units.items()})
        self._chance = Chance(options.insecure_noise_seed)
        counts = share_out(options.canaries or sum(self._units.values()) // _UNITS_A_CANARY, self._units)
        self._canaries = {
            party: Canaries.make(images[party], subject.task, count, self._chance.generator)
            for party, count in counts.items()
        }
        self._shadows = _SHADOWS * subject.quick if options.shadows is None else options.shadows
        self._epsilon = max(plan.epsilon for plan in subject.plans.values())
        self._delta = max(plan.delta for plan in subject.plans.values())
        self._private = math.isfinite(self._epsilon)
        self._significance = bounds.SIGNIFICANCE / (2 - (0 in (options.canaries, options.gradient_canaries)))
        self._beliefs: list[NDArray[np.float64]] = []

    def require_room(self) -> None:
        """One training at a time holds a set. The rehearsal's other set and every scored image may be kept too."""
        own, tests = (sum(map(len, set(sets.values()))) for sets in (self._images, self._tests))
        smaller, larger = sorted([own, sum(len(canaries.pool) for canaries in self._canaries.values())])
        self._subject.require_room(larger, smaller + own + tests + TEST_IMAGES, own + tests)

    def run(self) -> dict[str, Any]:
        options, canaries, findings = self._options, {}, None
        ordinary = self._membership()  # First, since it leaves every image's features in the cache.
        if options.canaries != 0:
            canaries["input"] = self._input_canaries()
        if options.gradient_canaries != 0:
            findings = self._rehearse() if self._private else None
            canaries["gradient"] = self._gradient_canaries(findings or Findings())
        results = {
            "format": FORMAT,
            "epsilon_claimed": options.epsilon if self._private else None,
            "epsilon_lower_bound": max(kind["epsilon_lower_bound"] for kind in canaries.values()),
            "auc": max(attack["auc"]["value"] for attack in ordinary["attacks"].values()),
            "delta": self._delta,
            "confidence": 1 - bounds.SIGNIFICANCE,
            "command": "simulate" if options.federated else "finetune",
            "method": self._subject.name,
            "unit_column": next(iter(self._images.values())).unit_column,
            "parties": [{"name": name} | plan.to_json() for name, plan in self._subject.plans.items()],
            "canaries": canaries,
            "rehearsal": findings and self._summary(findings),
            "membership": ordinary,
        }
        return results | verdict(results)

    def _membership(self) -> dict[str, Any]:
        generator = self._chance.generator
        console.note("Training on half of the units, to attack the ordinary ones.")
        target, model = self._sighting(membership.split(self._units, generator)[0])
        task = self._subject.task
        scored = [task.merit(task.predictions(model(p, own)).numpy(), own.labels) for p, own in self._tests.items()]
        del model  # It may hold scratch files, whose room the next training needs.
        shadows = []
        with console.progress("Shadow models", self._shadows) as advance, console.quiet():
            for _ in range(self._shadows // 2):
                for halves in membership.split(self._units, generator):
                    shadows.append(self._sighting(halves)[0])
                    advance()
        scores = {"loss": membership.loss_threshold(target)}
        if shadows:
            scores["shadow_network"] = membership.shadow_network(target, shadows, generator)
            scores["lira"] = membership.likelihood_ratio(target, shadows)
        return {
            "members": int(target.members.sum()),
            "non_members": int((~target.members).sum()),
            "shadows": len(shadows),
            "member_accuracy": target.accuracy(True),
            "non_member_accuracy": target.accuracy(False),
            "test_accuracy": float(np.mean(scored)) if scored else None,
            "false_positive_rates": roc.RATES.tolist(),
            "attacks": {name: roc.figures(values, target.members) for name, values in scores.items()},
            "allowed": roc.allowed(self._halved.plans.values()) if self._private else None,
        }

    def _sighting(self, halves: membership.Halves) -> tuple[Sighting, Model]:
        datasets = {party: whole(only(own, halves[party])) for party, own in self._images.items()}
        model = self._halved.train(datasets, Hooks(), self._chance.noise_seed())
        logits = {party: model(party, own) for party, own in self._images.items()}
        beliefs = [own.belief(logits[party][own.pictures]) for party, own in self._canaries.items()]
        self._beliefs.append(np.concatenate(beliefs))
        return Sighting.of(self._subject.task, logits, self._images, halves), model

    def _input_canaries(self) -> dict[str, Any]:
        """A score is the belief in the wrong label, less that of the earlier models, which never saw it."""
        console.note("Training with input canaries.")
        coins = {party: self._chance.generator.random(len(own)) < 0.5 for party, own in self._canaries.items()}
        datasets = {party: own.dataset(coins[party]) for party, own in self._canaries.items()}
        model = self._subject.train(datasets, Hooks(), self._chance.noise_seed())
        beliefs = [
            own.belief(model(party, self._images[party].subset(own.pictures)))
            for party, own in self._canaries.items()
            if len(own)
        ]
        scores = np.concatenate(beliefs) - np.mean(self._beliefs, axis=0)
        return self._judged(scores, np.concatenate(list(coins.values())), 1)

    def _rehearse(self) -> Findings:
        console.note(
            "Training twice on single units, to check the clipping and the noise, and that nothing avoids them."
        )
        return rehearse(self._subject, trials(self._images, self._canaries), self._images, self._chance.fresh_seed())

    def _summary(self, findings: Findings) -> dict[str, Any]:
        reach, mechanism = findings.longest()
        repeatable = choose_device(self._options.device).type == "cpu"  # A GPU's sums may differ from run to run.
        return {
            "longest_term": reach,
            "mechanism": mechanism,
            "clipped": reach <= 1 + ROUNDING,
            "too_little_noise": [
                {"party": party, "mechanism": name, "channel": channel, "of_planned": ratio}
                for (party, (name, channel)), ratio in findings.shortfalls.items()
            ],
            "leak_checked": repeatable,
            "leak": findings.leak if repeatable else None,
        }

    def _gradient_canaries(self, findings: Findings) -> dict[str, Any]:
        console.note("Training with gradient canaries.")
        asked = self._options.gradient_canaries
        most_runs = asked or (_MOST_QUICK_RUNS if self._subject.quick else 1)
        wanted = asked or _GRADIENT_CANARIES
        return self._judged(*gradients.attack(self._subject, self._images, wanted, most_runs, findings, self._chance))

    @cached_property
    def _claimed_curve(self) -> bounds.Curve:
        return bounds.profile_curve(*roc.promises(self._subject.plans.values()))

    def _judged(self, scores: NDArray[np.float64], included: NDArray[np.bool_], trainings: int) -> dict[str, Any]:
        results, delta, significance = bounds.tally(scores, included), self._delta, self._significance
        bound, source = bounds.lower_bound(results, delta, significance)
        refuted, needed = False, None
        if self._private:
            refuted = bounds.refutes(results, self._epsilon, delta, self._claimed_curve, significance)
            needed = bounds.canaries_needed(self._options.epsilon, delta, significance)
        return asdict(source) | {
            "trainings": trainings,
            "epsilon_lower_bound": bound,
            "epsilon_lower_bound_if_gaussian": bounds.lower_bound(results, delta, significance, gaussian=True)[0],
            "ceiling": bounds.ceiling(len(scores), delta, significance),
            "canaries_needed": needed,
            "refuted": refuted,
        }
