"""``--dry-run``: what a run would do and cost, after all its checks. Nothing is charged, and no run is written."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from hushtune.api.spending import proposed_entry
from hushtune.data import Data
from hushtune.errors import OptionError, RunError
from hushtune.models.features import Encoder
from hushtune.privacy.calibration import budget_shares
from hushtune.privacy.ledger import Ledger
from hushtune.privacy.plan import Mechanism, Plan
from hushtune.privacy.statement import make_statement, total
from hushtune.runs.card import secure_sum_lines
from hushtune.runs.folder import Proposal
from hushtune.runs.release import Run
from hushtune.support.rounding import rounded_down, rounded_up
from hushtune.training.learners.network import NetworkLearner
from hushtune.training.model import TrainingModel
from hushtune.training.probe_rules import PROBE

if TYPE_CHECKING:
    from hushtune.federated.prompts.texts import Texts

_TRIAL = 8  # Images.
_CLIPPING = 1.5  # A private step's time over a plain one's.
_SECONDS_A_USE, _PRODUCTS_A_SECOND = 5e-4, 2e10
_REPORT_BYTES = 2**28  # What scoring, drawing and exporting load at a run's end.


@dataclass(frozen=True)
class Preview(Run):
    """The ``statement`` is the one that the run would give. ``lines`` say all of it in words."""

    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    """``seconds`` has the time of one use of a mechanism on so many images, once their features are known."""

    encoder: Encoder
    seconds: Callable[[Mechanism, float], float]
    reads_features: bool = True
    trained_numbers: int = 0
    frozen_share: float = 0.0  # Of the encoder: the part that training images pass a second time.


def timed(work: Callable[[], object]) -> float:
    work()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def classifier_workload(model: TrainingModel, has_probe: bool, network: NetworkLearner | None) -> Workload:
    """Timed on made-up images."""
    step = _CLIPPING * _plain_step(network) if network else 0.0
    probe = 2 * model.backbone.width * len(model.task.classes) / _PRODUCTS_A_SECOND

    def seconds(mechanism: Mechanism, images: float) -> float:
        on_features = not network or mechanism.name == PROBE or (mechanism.count == 1 and mechanism.sample_rate == 1)
        return _SECONDS_A_USE + images * (probe if on_features else step)

    if network is None:
        return Workload(model.encoder, seconds, has_probe)
    return Workload(model.encoder, seconds, has_probe, len(network.vector()), network.frozen_share)


def _plain_step(network: NetworkLearner) -> float:
    """The seconds that an example takes."""
    trained = [weight for weight in network.module.parameters() if weight.requires_grad]
    inputs = _made_up(min(_TRIAL, network.model.micro_batch or _TRIAL), network.input_shape).to(network.model.device)

    def work() -> None:
        with torch.enable_grad():
            torch.autograd.grad(network.module(inputs).sum(), trained, allow_unused=True)[-1].cpu()

    return timed(work) / len(inputs)


def prompt_workload(texts: "Texts", directions: int) -> Workload:
    a_pass = 3 * timed(lambda: texts.run(texts.start))  # Forward and backward.

    def seconds(mechanism: Mechanism, images: float) -> float:
        # In prompt space each direction needs a backward pass of its own, or without projection each unit.
        return a_pass * (1 + (directions or images) / 3 if mechanism.channels else 1)

    return Workload(texts.model.encoder(), seconds)


def preview(proposal: Proposal, data: Data, workload: Workload) -> Preview:
    """It raises whatever the ledger would."""
    options, ledger = proposal.options, Ledger(proposal.options.ledger)
    if options.resume:
        raise OptionError("--dry-run shows what a new run would cost, and a resumed one is paid for. Leave one out.")
    if (
        not os.access(nearest := next(p for p in (options.out, *options.out.absolute().parents) if p.exists()), os.W_OK)
        or not nearest.is_dir()
    ):
        raise RunError(
            f"Can't start a run in {options.out}, since {nearest} is no writable folder. Choose another --out."
        )
    book = ledger if ledger.begun else ledger.default()  # Looking doesn't start a ledger.
    found = book.charge(proposed_entry(proposal), dry_run=True) if book else []
    units = dict.fromkeys(proposal.plans, proposal.unit_column)
    statement = make_statement(proposal.plans, units, proposal.guarantee, proposal.notes, proposal.parents)
    name, plan = max(proposal.plans.items(), key=lambda party: (party[1].epsilon, party[1].units))
    whose = f" of {name}, the costliest of {len(proposal.plans)} sites" * (len(proposal.plans) > 1)
    lines = [f"The plan{whose}, for {plan.units:,} units:", *_mechanisms(plan)]
    if proposal.guarantee:
        epsilon, delta = total(statement)
        lines.append(f"The release would state epsilon {rounded_up(epsilon)}, delta {delta:.3g}.")
        lines += secure_sum_lines(statement["parties"])
    else:
        lines.append("The run would have no guarantee.")
    for standing in found:
        left = rounded_down(standing.cap.epsilon - standing.spent.max() - standing.charge)
        lines.append(
            f"The charge would be {rounded_up(standing.charge)} against the cap of {standing.cap.epsilon:g} on "
            f"'{standing.name}'. That would leave {left:g}{' to the units that have least' * standing.cap.per_unit}."
        )
    if not found:
        lines.append(f"The charge would be recorded under '{proposal.dataset}', for which no cap holds.")
    lines.append(f"{time_estimate(proposal, data, workload)}, and {_memory(data, workload) / 2**30:.1f} GB of memory.")
    lines.append("This was a dry run: nothing was charged, and no run was written.")
    return Preview(options.out, statement, {}, tuple(lines))


def _mechanisms(plan: Plan) -> Iterator[str]:
    for use in plan.mechanisms:
        share = f", {budget_shares(plan)[use.name]:.1%} of the budget" if plan.private else ""
        rates = f"sample rate {use.sample_rate:.3g}, noise multiplier {use.noise_multiplier:.3g}"
        yield f"  {use.name}: {use.count:,} × at {rates}{share}"


def time_estimate(proposal: Proposal, data: Data, workload: Workload) -> str:
    encoder, train, images = workload.encoder, data.train, _images_read(data, workload)
    some, batch = range(0, len(train), -(-len(train) // _TRIAL)), _made_up(encoder.batch_size, encoder.input_shape)
    reading = timed(lambda: encoder.inputs(train, some)) / len(some)
    an_image = reading + timed(lambda: encoder.encode(batch)) / len(batch)
    features = (images + workload.frozen_share * len(train)) * an_image
    training = sum(
        use.count * workload.seconds(use, use.sample_rate * plan.units * len(train) / train.unit_count)
        for plan in proposal.plans.values()
        for use in plan.mechanisms
    )
    return (
        f"Roughly, on this machine: {_duration(features)} for the features of {images:,} images, less if they are "
        f"cached, {_duration(training)} of training"
    )


def _made_up(count: int, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))


def _images_read(data: Data, workload: Workload) -> int:
    return len(data.train) * workload.reads_features + len(data.test or ())


def _memory(data: Data, workload: Workload) -> int:
    """Features are held twice, raw and transformed. A trained number has its sum, its noise and two moments."""
    features = _images_read(data, workload) * workload.encoder.synthetic_features[0].numel()
    return _peak_bytes() + _REPORT_BYTES + 8 * features + 16 * workload.trained_numbers


def _peak_bytes() -> int:
    import resource  # Not on Windows.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _duration(seconds: float) -> str:
    size, name = next(
        scale for scale in ((3600, "h"), (60, "min"), (1, "s")) if seconds >= 2 * scale[0] or scale[0] == 1
    )
    return f"{max(1, round(seconds / size)):,} {name}"
