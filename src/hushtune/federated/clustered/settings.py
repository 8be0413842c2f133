"""A clustered run's hyperparameters and budget, as rules of public quantities."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from hushtune.errors import OptionError
from hushtune.federated.protocol import Federation
from hushtune.options.base import Options
from hushtune.privacy.calibration import Request, gaussian_multiplier, under_one_multiplier
from hushtune.privacy.plan import Plan, default_delta
from hushtune.training import transform

FIRST, GRADIENT, CHOICE = "round-1", "gradient", "cluster-choice"
LOSS_BOUND = 0.5  # On a unit's centred losses under the candidate models.
Family = Literal["probe", "cnn", "lora", "fft"]

_MOST_COVARIANCE_BYTES = 1 << 30  # Of all sites' replies together.
_RULES: dict[Family, dict[str, Any]] = {
    "probe": {"rounds": 20, "max_grad_norm": 1.0, "batch_size": None, "noise_scale": 2.0, "largest_lr": 40.0},
    "cnn": {"rounds": 20, "max_grad_norm": 3.0, "batch_size": 32, "noise_scale": 0.03, "largest_lr": 0.1},
    "lora": {"rounds": 5, "max_grad_norm": 1.0, "batch_size": 32, "noise_scale": 0.02, "largest_lr": 0.1},
    "fft": {"rounds": 5, "max_grad_norm": 1.0, "batch_size": 32, "noise_scale": 0.002, "largest_lr": 0.02},
}


class Settings(Options):
    """They may come from a server. No value weakens a guarantee, since a site makes its own plan from them."""

    rounds: int = Field(ge=1, description="Rounds of training.")
    local_epochs: int = Field(ge=1, description="Passes over a site's data in a round.")
    max_grad_norm: float = Field(gt=0, description="The bound on a unit's gradient.")
    batch_size: int | None = Field(ge=1, description="Units in a step; None divides an epoch into epoch_steps.")
    epoch_steps: int = Field(8, ge=1, description="Steps in an epoch, where there is no batch size.")
    full_first_round: bool = Field(description="Whether round 1 has a mechanism of its own.")
    first_batch_size: int | None = Field(None, ge=1, description="Units in a step of round 1; None for all.")
    first_gain: float = Field(1.0, gt=0, description="How many ordinary steps a full-batch step stands for.")
    lr: float | None = Field(None, gt=0, description="The step size; None for the rule.")
    noise_scale: float = Field(gt=0, description="The noise that the rule lets each weight gather in a run.")
    largest_lr: float = Field(gt=0, description="The rule's step size when there is no noise.")
    decay: float = Field(0.0, ge=0, le=1, description="The part of the step size that is gone by the end.")
    pull: float | None = Field(None, ge=0, description="mr-mtl's lambda; None for the rule.")
    total_pull: float = Field(2.0, ge=0, description="The rule's lambda × step size × steps.")
    clusters: int | None = Field(None, ge=1, description="The number of clusters; None to count them.")
    choices: int = Field(0, ge=0, description="How often a site may choose its cluster by loss.")
    choice_share: float = Field(0.04, gt=0, lt=1, description="The choices' share of the budget.")
    stages: dict[str, float] = Field({}, description="The feature transform's stages, and their shares.")

    @property
    def ordered_stages(self) -> list[str]:
        return [stage for stage in transform.BOUNDS if stage in self.stages]  # JSON need not keep an order.

    def mechanism(self, training_round: int) -> str:
        return FIRST if training_round == 0 and self.full_first_round else GRADIENT

    def batch(self, mechanism: str, units: int) -> float:
        if mechanism == FIRST:
            return self.first_batch_size or units
        return self.batch_size or units / self.epoch_steps

    def steps(self, mechanism: str, units: int) -> int:
        """In one round."""
        return self.local_epochs * math.ceil(units / self.batch(mechanism, units) - 1e-9)

    def budget(self, units: int) -> list[Request]:
        rounds = {FIRST: int(self.full_first_round), GRADIENT: self.rounds - self.full_first_round}
        steps = [Request(m, n * self.steps(m, units), self.batch(m, units)) for m, n in rounds.items() if n]
        others = transform.stage_requests({stage: self.stages[stage] for stage in self.ordered_stages})
        others += [Request(CHOICE, self.choices, share=self.choice_share)] if self.choices else []
        return others + under_one_multiplier(steps, units, max(0.01, 1 - sum(request.share for request in others)))

    def step_size(self, plans: Sequence[Plan]) -> float:
        """For a model that these sites train together. It falls as the noise that reaches the model grows.

        That noise is the run's, averaged over the sites, plus what a site adds between two averages.
        """
        if self.lr is not None:
            return self.lr
        total, variance = sum(plan.units for plan in plans), 0.0
        for plan in plans:
            mechanism, weight = self.mechanism(self.rounds - 1), plan.units / total
            in_a_round = self.steps(mechanism, plan.units) * plan.deviation(mechanism, self.max_grad_norm) ** 2
            variance += in_a_round * (self.rounds * weight**2 + weight / 2)
        return 1 / math.sqrt(self.largest_lr**-2 + variance / self.noise_scale**2)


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
        values["stages"] = _stages(federation, width)
        values["first_gain"] = 8.0
    else:
        values.setdefault("pull", 1.0)
    if sites > 1 and clusters != 1 and options.method == "rc-dpfl":
        values["choices"] = min(2, values["rounds"] - 1)
    if sites > 1 and clusters != 1 and options.method == "ifca":
        values |= {"choices": (values["rounds"] - 1).bit_length(), "choice_share": 0.15}
    return Settings.model_validate(values) if given is None else _given(values | dict(given))


def _given(values: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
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


def _stages(federation: Federation, width: int) -> dict[str, float]:
    options, sizes = federation.options, federation.units.values()
    multiplier = gaussian_multiplier(options.epsilon, options.delta or default_delta(max(sizes)))
    shares = transform.stage_shares(width, multiplier / math.hypot(*sizes))
    if 4 * len(sizes) * width**2 > _MOST_COVARIANCE_BYTES:
        shares.pop(transform.COVARIANCE, None)
    return shares
