"""What a run will do, chosen from public quantities: N, classes, epsilon, and the pretrained model."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from hushtune.errors import OptionError
from hushtune.models.backbone import Backbone
from hushtune.models.last_blocks import has_last_blocks, is_damped
from hushtune.options.finetune import FinetuneOptions
from hushtune.options.limits import default_delta
from hushtune.options.registry import LEARNERS, registered, undamped
from hushtune.options.simulate import MethodOptions
from hushtune.privacy.calibration import Request, gaussian_multiplier, make_plan
from hushtune.privacy.plan import Plan
from hushtune.privacy.sharing import noise_draws
from hushtune.tasks import Task
from hushtune.training.learners.network import BACKBONE, BackboneSettings, NetworkLearner
from hushtune.training.learners.norms import NormLearner, NormSettings, choose_norms
from hushtune.training.learners.probe import ProbeLearner
from hushtune.training.likeness import LIKENESS, LIKENESS_SHARE, likeness_batch
from hushtune.training.model import TrainingModel
from hushtune.training.probe_rules import PROBE, ProbeSettings, choose_probe
from hushtune.training.transform import stage_requests

RecipeOptions = FinetuneOptions | MethodOptions
_MOST_RELATIVE_LR = 0.05
MOST_BACKBONE_LR = 100.0  # Adam moves every weight about this far in a step, whatever the gradient.
_HEAD_LOGIT_NOISE = {"fresh": 1.5, "probed": 0.1}
_STEPS_TO_LEARN_A_HEAD = 100  # A shorter run must take longer steps.
_HEAD_LEAD = 4.0
_ENOUGH_SIGNAL = 50.0
_HOPELESS, _HOPEFUL = 5.0, 15.0  # Units a class, over the noise multiplier.
_SPARE_BUDGET = 400.0  # The same.
_SIGNAL_FOR_NORMS = 120.0
_PROBE_SHARE_BEFORE_NORMS = 0.8


@dataclass(frozen=True)
class Recipe:
    tune: str
    reason: str
    lp_share: float
    probe: ProbeSettings | None
    backbone: BackboneSettings | NormSettings | None
    # The statistics of the labels, with their shares of the first phase's budget.
    label_stages: dict[str, float] = field(default_factory=dict)
    # With this, so many units first tell how alike the images look, and the backbone is damped if they are alike.
    likeness_batch: int | None = None

    @property
    def phases(self) -> list[ProbeSettings | BackboneSettings | NormSettings]:
        return [phase for phase in (self.probe, self.backbone) if phase]

    def requests(self) -> list[Request]:
        first, rest = self.lp_share or 1.0, 1 - sum(self.label_stages.values())
        requests = stage_requests(self.label_stages, first)
        requests += [Request(LIKENESS, 1, self.likeness_batch, LIKENESS_SHARE)] if self.likeness_batch else []
        requests += self.probe.requests(first * rest) if self.probe else []
        if self.backbone:
            share = 1 - first if self.probe else rest
            requests.append(Request(BACKBONE, self.backbone.steps, self.backbone.batch_size, share))
        return requests

    def plan(self, units: int, epsilon: float, delta: float | None) -> Plan:
        return make_plan(self.requests(), units, epsilon, delta)

    def learners(self, model: TrainingModel, private: bool) -> tuple[ProbeLearner | None, NetworkLearner | None]:
        """Building them runs every check that needs no data, so a model is refused before any budget is spent."""
        network = None
        if self.backbone:
            network = backbone_learner(self.tune)(model, self.backbone.lora_rank)
            network.configure(self.backbone, probed=self.probe is not None, private=private)
        return ProbeLearner(model, self.probe) if self.probe else None, network

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "likeness_batch" or value}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Recipe":
        probe, backbone = fields["probe"], fields["backbone"]
        return cls(
            fields["tune"],
            fields["reason"],
            fields["lp_share"],
            ProbeSettings(**probe) if probe else None,
            backbone_learner(fields["tune"]).settings_class(**backbone) if backbone else None,
            fields.get("label_stages", {}),
            fields.get("likeness_batch"),
        )


def backbone_learner(tune: str) -> type[NetworkLearner]:
    return registered(LEARNERS, undamped(tune).removeprefix("lp-"))


def _draws(options: RecipeOptions, sites: int) -> float:
    return noise_draws(sites, options.tolerated_colluders if isinstance(options, MethodOptions) else None)


def budget_noise(options: RecipeOptions, units: int, sites: int = 1) -> float:
    """The noise on a mean of unit vectors, if the whole budget went to that one release."""
    delta = options.delta or default_delta(math.ceil(units / sites))
    return gaussian_multiplier(options.epsilon, delta) / units * math.sqrt(_draws(options, sites))


def _signal(noise: float, parameters: int) -> float:
    """The norm of a gradient on which all units agree, over that of the whole budget's noise."""
    return 1 / (noise * math.sqrt(parameters)) if noise else math.inf


def choose_recipe(
    options: RecipeOptions, tune: str, backbone: Backbone, units: int, task: Task, sites: int = 1, budget: float = 1.0
) -> Recipe:
    """For ``units`` in all, at so many ``sites``. ``budget`` is the share of each site's budget that it may use."""
    noise, scratch, reason = budget_noise(options, units, sites) / math.sqrt(budget), backbone.from_scratch, "as asked"
    asked_batch, classes, stages = options.batch_size and options.batch_size * sites, len(task.classes), {**task.stages}
    likeness = None
    if tune == "auto":
        tune, reason = _choose_tune(options, backbone, noise)
        if tune == "lp" and _last_blocks_may_gain(options, backbone, noise, classes):
            likeness = None if is_damped(backbone) else likeness_batch(units)
            if (signal := _signal(noise, NormLearner.size(backbone, 0))) >= _SIGNAL_FOR_NORMS:
                tune, reason = "lp-norms", f"the norm layers' signal-to-noise ratio is {signal:.3g}, which is enough"
    if undamped(tune) == "lp":
        given = (options.epochs, asked_batch, options.lr, options.max_grad_norm)
        return Recipe(
            tune, reason, 1.0, choose_probe(noise, units, task, backbone.width, *given), None, stages, likeness
        )
    if NetworkLearner.size(backbone, 0) == 0:
        raise OptionError(f"The model has no weights below its head, so --tune {tune} has nothing to train. Use lp.")
    learner, rank = backbone_learner(tune), options.lora_rank if tune.endswith("lora") else None
    if (options.lr or 0) > MOST_BACKBONE_LR and learner is not NormLearner:
        raise OptionError(
            f"--lr can't be {options.lr:g} under --tune {tune}: Adam would move each weight that far in every step. "
            f"Give {MOST_BACKBONE_LR:g} at most, such as 0.001, or leave it out."
        )
    usual_share = _PROBE_SHARE_BEFORE_NORMS if learner is NormLearner else probe_share(noise, classes)
    share = (options.lp_share or usual_share) if undamped(tune).startswith("lp-") else 0.0
    epochs = options.epochs or (20 if scratch else 3)
    # Without noise, many small steps learn most. With it, a few large ones spend the budget better.
    steps_an_epoch = (20 if scratch else 4) if noise else math.inf
    usual_batch = math.ceil(units / 4) if learner is NormLearner else min(max(round(units / steps_an_epoch), 64), 1024)
    batch_size = min(asked_batch or usual_batch, units)
    steps = math.ceil(epochs * units / batch_size)
    # Sampled steps need more noise than their share suggests, and the probe shares that cost. An outline of one
    # site's plan tells each phase what it will really get.
    requests = [Request(BACKBONE, steps, batch_size / sites, 1 - share)] + [Request(PROBE, share=share)] * bool(share)
    outline = make_plan(requests, max(1, units // sites), options.epsilon, options.delta)
    # The noise of the sites' mean is that of one site under this bound.
    bound = 1 / math.sqrt(sites * budget * (sites / _draws(options, sites)))
    probe = choose_probe(outline.deviation(PROBE, bound), units, task, backbone.width) if share else None
    if learner is NormLearner:
        own = noise / math.sqrt(1 - share), units, task, backbone.width, steps, batch_size
        norms = choose_norms(*own, options.lr, options.max_grad_norm)
        return Recipe(tune, reason, share, probe, norms, stages, likeness)
    # Under noise Adam moves a weight by about lr·√steps. The weaker the signal, the less such drift is worth.
    walk, noise = math.sqrt(max(steps, 10)), outline.deviation(BACKBONE, bound) / math.sqrt(steps)
    drift = learner.drift(_signal(noise, learner.size(backbone, options.lora_rank)), scratch)
    # Where the signal shows through, a row's weights all move one way, and their logit √width times as far.
    agreement = min(1.0, _signal(noise * walk, classes * backbone.width))
    stride = 1.0 if probe else max(1.0, _STEPS_TO_LEARN_A_HEAD / steps)
    head_noise = _HEAD_LOGIT_NOISE["probed" if probe else "fresh"]
    head_lr = min(head_noise / walk, stride / (agreement * math.sqrt(backbone.width)))
    relative_lr, clip = min(drift / walk, _MOST_RELATIVE_LR), options.max_grad_norm or 1.0
    lead = _HEAD_LEAD if tune == "fft" and noise and not (scratch or options.lr) else 0.0
    settings = BackboneSettings(steps, batch_size, clip, rank, relative_lr, head_lr, options.lr, not scratch, lead)
    return Recipe(tune, reason, share, probe, settings, stages)


def probe_share(noise: float, classes: int) -> float:
    """The probe's need falls as the units a class outgrow the noise, from 95% of the budget to 60%."""
    per_class = 1 / (noise * classes) if noise else math.inf
    return round(max(0.95 - 0.03 * math.log2(max(per_class / 25, 1)), 0.6), 2)


def _choose_tune(options: RecipeOptions, backbone: Backbone, noise: float) -> tuple[str, str]:
    if NetworkLearner.size(backbone, 0) == 0:
        return "lp", "the model has no weights below its head"
    if backbone.from_scratch:
        return "lp-fft", "a small network is cheap to train whole, and a probe gives even random features a good head"
    if options.lp_share is not None or getattr(options, "public_data", None) is not None:
        return "lp-lora", "the options ask for a backbone that trains, and adapters distort it least"
    signal = _signal(noise, backbone_learner("lora").size(backbone, options.lora_rank))
    if not noise:
        return "lp", "the probe is the quick baseline; give --tune to train the backbone without privacy"
    if signal < _ENOUGH_SIGNAL:
        return "lp", f"the adapters' signal-to-noise ratio would be {signal:.2g}, and they need {_ENOUGH_SIGNAL:g}"
    return "lp-lora", f"the adapters' signal-to-noise ratio is {signal:.3g}, which is over {_ENOUGH_SIGNAL:g}"


def _last_blocks_may_gain(options: RecipeOptions, backbone: Backbone, noise: float, classes: int) -> bool:
    """Damping and the norm layers have gained only with budget to spare, and under a head no smaller than those layers.

    Options that set the probe keep that meaning. A federation has no round in which to measure the likeness.
    """
    given = (options.epochs, options.batch_size, options.lr, options.max_grad_norm)
    if any(given) or not noise or not isinstance(options, FinetuneOptions) or not has_last_blocks(backbone):
        return False
    size, spare = NormLearner.size(backbone, 0), 1 / (noise * classes) >= _SPARE_BUDGET
    return spare and _signal(noise, size) >= _ENOUGH_SIGNAL and size <= classes * backbone.width


def poor_prospects(options: FinetuneOptions, units: int, classes: int) -> str | None:
    """A warning if noise will drown the classes, with what would help."""
    noise = budget_noise(options, units)
    if not noise or 1 / (noise * classes) >= _HOPELESS:
        return None
    needed = math.ceil(_HOPEFUL * noise * units * classes)
    delta = options.delta or default_delta(units)
    enough = [e for e in (1, 2, 3, 5, 8, 15) if units / classes >= _HOPEFUL * gaussian_multiplier(e, delta)]
    remedies = [f"about {needed:,} units"] + ["fewer classes"] * (classes > 1) + [f"epsilon {e}" for e in enough[:1]]
    held = f"{units:,} units" + f" in {classes} classes" * (classes > 1)
    return (
        f"With {held} at epsilon {options.epsilon:g}, noise will hide most of what the data says, and accuracy is "
        f"likely to be poor. What would help: {', or '.join(remedies)}."
    )
