"""A clustered run's hyperparameters and budget, as rules of public quantities."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from hushtune.errors import OptionError
from hushtune.federated.protocol import Federation
from hushtune.options.base import Options
from hushtune.privacy.calibration import Request, gaussian_multiplier, under_one_multiplier
from hushtune.privacy.plan import Plan, default_delta
from hushtune.training import transform
from hushtune.training.probe_rules import CLIP, run_length

FIRST, GRADIENT, CHOICE = "round-1", "gradient", "cluster-choice"
LOSS_BOUND = 0.5  # On a unit's centred losses under the candidate models.
Family = Literal["probe", "cnn", "lora", "fft"]

_MOST_COVARIANCE_BYTES = 1 << 30  # Of all sites' replies together.
_PROBE_STEPS = 8
_NETWORK: dict[str, Any] = {"epoch_steps": 24, "least_batch": 16, "pull": 1.0}
# A pretrained network's features are scaled to this norm. The head then learns as a probe does, while the
# weights below it, which noise would soon spoil, take steps that are shorter by this factor.
FEATURE_NORMS = {"lora": 60.0, "fft": 500.0}


def _pretrained(norm: float) -> dict[str, Any]:
    scaled = {"gradient_norm": norm, "length": 0.8 / norm, "largest_step": 1 / norm}
    return _NETWORK | {"rounds": 5, "max_grad_norm": 1.0, **scaled}


_RULES: dict[Family, dict[str, Any]] = {
    "probe": {"rounds": 10, "max_grad_norm": CLIP, "gradient_norm": 1.0, "length": 0.8, "largest_step": 3.5},
    "cnn": _NETWORK | {"rounds": 20, "max_grad_norm": 3.0, "gradient_norm": 10.0, "length": 0.04, "largest_step": 0.15},
    "lora": _pretrained(FEATURE_NORMS["lora"]),
    "fft": _pretrained(FEATURE_NORMS["fft"]),
}


class Settings(Options):
    """They may come from a server. No value weakens a guarantee, since a site makes its own plan from them."""

    rounds: int = Field(ge=1, description="Rounds of training.")
    local_epochs: int = Field(ge=1, description="Passes over a site's data in a round.")
    max_grad_norm: float = Field(gt=0, description="The bound on a unit's gradient.")
    batch_size: int | None = Field(None, ge=1, description="Units in a step; None for the rule.")
    epoch_steps: int = Field(_PROBE_STEPS, ge=1, description="The rule's steps in an epoch.")
    least_batch: int = Field(1, ge=1, description="The rule's smallest batch.")
    full_first_round: bool = Field(description="Whether round 1 has a mechanism of its own.")
    first_batch_size: int | None = Field(None, ge=1, description="Units in a step of round 1; None for all.")
    first_stretch: float = Field(1.0, ge=1, description="What round 1 multiplies gradients by before clipping.")
    first_weight: float = Field(1.0, gt=0, description="How many later rounds the first one stands for.")
    first_overshoot: float = Field(3.0, gt=0, description="Its limit, over that of a step that is repeated.")
    lr: float | None = Field(None, gt=0, description="The step size; None for the rule.")
    length: float = Field(gt=0, description="The rule's sum of steps, over that of a probe with the same noise.")
    largest_step: float = Field(gt=0, description="The rule's limit on step size × gradient norm × curvature.")
    gradient_norm: float = Field(gt=0, description="About how long a unit's gradient is before clipping.")
    pull: float | None = Field(None, ge=0, description="mr-mtl's lambda; None for the rule.")
    total_pull: float = Field(4.0, ge=0, description="The rule's lambda × step size × steps.")
    clusters: int | None = Field(None, ge=1, description="The number of clusters; None to count them.")
    choices: int = Field(0, ge=0, description="How often a site may choose its cluster by loss.")
    choice_share: float = Field(0.02, gt=0, lt=1, description="The choices' share of the budget.")
    stages: dict[str, float] = Field({}, description="The feature transform's stages, and their shares.")

    @property
    def ordered_stages(self) -> list[str]:
        return [stage for stage in transform.BOUNDS if stage in self.stages]  # JSON need not keep an order.

    def mechanism(self, training_round: int) -> str:
        return FIRST if training_round == 0 and self.full_first_round else GRADIENT

    def batch(self, mechanism: str, units: int) -> float:
        if mechanism == FIRST:
            return self.first_batch_size or units
        return self.batch_size or max(units / self.epoch_steps, self.least_batch)

    def steps(self, mechanism: str, units: int) -> int:
        """In one round."""
        return self.local_epochs * math.ceil(units / self.batch(mechanism, units) - 1e-9)

    def budget(self, units: int) -> list[Request]:
        rounds = {FIRST: int(self.full_first_round), GRADIENT: self.rounds - self.full_first_round}
        steps = [Request(m, n * self.steps(m, units), self.batch(m, units)) for m, n in rounds.items() if n]
        others = transform.stage_requests({stage: self.stages[stage] for stage in self.ordered_stages})
        others += [Request(CHOICE, self.choices, share=self.choice_share)] if self.choices else []
        return others + under_one_multiplier(steps, units, max(0.01, 1 - sum(request.share for request in others)))

    def step_size(self, plans: Sequence[Plan], weights: int, curvature: float) -> float:
        """For a model of so many ``weights`` that these sites train together: less noise buys a longer run.

        The noise is that of the whole run, averaged over the sites, and what a site adds between two averages.
        """
        if self.lr is not None:
            return self.lr
        rounds = self.rounds + (self.first_weight - 1) * self.full_first_round
        total, steps, variance = sum(plan.units for plan in plans), 0.0, 0.0
        for plan in plans:
            mechanism, part = self.mechanism(self.rounds - 1), plan.units / total
            in_a_round = self.steps(mechanism, plan.units)
            noise = in_a_round * plan.deviation(mechanism, self.max_grad_norm) ** 2
            steps += part * rounds * in_a_round
            variance += noise * part * (rounds * part + 0.5)
        reach = steps * self._reach(plans)
        length = self.length * run_length(math.sqrt(variance) / reach, total, 1, weights)
        return min(length / reach, self._largest(plans, curvature))

    def first_step_size(self, plans: Sequence[Plan], weights: int, curvature: float) -> float:
        """Round 1 has few steps and a large share of the budget, so the server lengthens them."""
        units, ordinary = max(plan.units for plan in plans), self.step_size(plans, weights, curvature)
        wanted = ordinary * self.first_weight * self.steps(GRADIENT, units) / self.steps(FIRST, units)
        return max(ordinary, min(wanted, self.first_overshoot * self._largest(plans, curvature) / self.local_epochs))

    def _reach(self, plans: Sequence[Plan]) -> float:
        return min(self.max_grad_norm if plans[0].private else math.inf, self.gradient_norm)

    def _largest(self, plans: Sequence[Plan], curvature: float) -> float:
        """Longer steps overshoot along the widest direction, or along one example of a small batch."""
        batch = fmean(min(plan.units, self.batch(GRADIENT, plan.units)) for plan in plans)
        return self.largest_step / (curvature + 0.01 + 1 / batch) / self._reach(plans)


def choose_settings(
    federation: Federation, family: Family, width: int, given: Mapping[str, Any] | None = None
) -> Settings:
    """``given`` overrides the options, which override the rules."""
    options, sites = federation.options, len(federation.units)
    asked = ("rounds", "local_epochs", "max_grad_norm", "batch_size", "first_batch_size", "lr", "pull")
    values = _RULES[family] | {name: value for name in asked if (value := getattr(options, name)) is not None}
    values["clusters"] = clusters = _clusters(federation)
    values["full_first_round"] = options.method == "rc-dpfl"
    if family == "probe":
        values |= {
            "stages": _stages(federation, width),
            "first_weight": _first_weight(federation),
            "first_overshoot": 10,
        }
        if options.epsilon == math.inf and options.rounds is None:
            values["rounds"] = 40  # Rounds cost nothing then.
    if options.max_grad_norm is None:  # Gradients shorter than the bound would waste it, and hide the groups.
        values["first_stretch"] = 10.0
    if options.method == "mr-mtl":
        values["length"] *= 1.5  # The pull averages some of a site's noise away.
    if sites > 1 and clusters != 1 and options.method == "rc-dpfl":
        values["choices"] = min(2, values["rounds"] - 1)
    if sites > 1 and clusters != 1 and options.method == "ifca":
        values |= {"choices": (values["rounds"] - 1).bit_length(), "choice_share": 0.15}
    try:
        return Settings.model_validate(values | dict(given or {}))
    except ValueError as error:
        raise OptionError(f"The run's settings can't be used: {error}. Run one version of hushtune.") from None


def _clusters(federation: Federation) -> int | None:
    options, sites = federation.options, len(federation.units)
    if isinstance(options.clusters, int):
        if options.clusters > sites:
            raise OptionError(
                f"--clusters {options.clusters} is more than the {sites} sites. Give {sites} or fewer, or auto."
            )
        return options.clusters
    if options.method not in ("ifca", "kmeans"):
        return None
    # These two can't count clusters, so a simulation tells them the truth, as the paper does.
    return len(set(federation.true_groups.values())) if federation.true_groups else round(math.sqrt(sites))


def _first_weight(federation: Federation) -> float:
    """Under one noise multiplier, a round's precision is in proportion to its batch size."""
    options, units = federation.options, fmean(federation.units.values())
    ratio = min(units, options.first_batch_size or units) / (options.batch_size or units / _PROBE_STEPS)
    return min(max(ratio, 1.0), _PROBE_STEPS)


def _stages(federation: Federation, width: int) -> dict[str, float]:
    options, sizes = federation.options, federation.units.values()
    multiplier = gaussian_multiplier(options.epsilon, options.delta or default_delta(max(sizes)))
    shares = transform.stage_shares(width, multiplier / math.hypot(*sizes))
    if 4 * len(sizes) * width**2 > _MOST_COVARIANCE_BYTES:
        shares.pop(transform.COVARIANCE, None)
    return shares
