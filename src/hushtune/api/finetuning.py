"""Fine-tuning at one site, from data to a release."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack

from torch import nn

from hushtune.api.inputs import check_publishable, ledger_name, read_data, split_keywords, tensor_shape
from hushtune.api.keywords import FinetuneKeywords
from hushtune.api.preview import Preview, Workload, classifier_workload, preview, time_estimate
from hushtune.api.spending import within_caps
from hushtune.data import Data, ImageSet
from hushtune.data.identity import data_identity
from hushtune.errors import DataError
from hushtune.models.backbone import hash_weights
from hushtune.models.devices import choose_device
from hushtune.models.last_blocks import is_damped
from hushtune.models.sources import load_backbone
from hushtune.options.finetune import FinetuneOptions
from hushtune.options.training import chosen_fit
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness
from hushtune.privacy.ranks import ALONE, Ranks
from hushtune.runs.checkpoint import load_state, save_state
from hushtune.runs.folder import Prepaid, Proposal, RunFolder, check_out, open_run, stored_settings
from hushtune.runs.lineage import parent_statements
from hushtune.runs.release import Run
from hushtune.runs.store import CHECKPOINT
from hushtune.single_site.monitor import Monitor, require_tensorboard
from hushtune.single_site.selection import PublicSelector, read_public
from hushtune.single_site.tuning import FineTuning
from hushtune.support import console
from hushtune.support.allocator import ran_out_of_memory
from hushtune.support.damage import blaming
from hushtune.tasks import make_task
from hushtune.training.distributed import join_ranks
from hushtune.training.learners.network import BACKBONE
from hushtune.training.recipe import Recipe, choose_recipe, poor_prospects

_PARTY = "local"
_SHARED_BY_RANKS = {
    "epsilon",
    "delta",
    "task",
    "target_range",
    "tune",
    "lp_share",
    "epochs",
    "batch_size",
    "lr",
    "max_grad_norm",
    "lora_rank",
    "resume",
}


def finetune(data: Any, **keywords: Unpack[FinetuneKeywords]) -> Run:
    """Adapt a pretrained model to images at one site, with differential privacy.

    Args:
        data: The path of class folders, a manifest or an archive, or a map-style Dataset of (image, label).
        **keywords: The flags of ``hushtune finetune``, which docs/options.md lists. ``epsilon`` and ``out`` are
            required. ``model`` may be an ``nn.Module``, which is copied, and ``test`` may be a Dataset.

    Returns:
        The run, with its ``path``, privacy ``statement`` and private ``metrics``. Its ``release/`` may be published.
        With ``dry_run`` nothing is trained, and the result has the planned ``statement`` and ``lines`` to print.

    Example:
        >>> run = hushtune.finetune("scans.csv", unit="patient", epsilon=3, out="run")
        >>> run.metrics["accuracy"], run.statement["parties"][0]["epsilon"]
    """
    options, module, test = split_keywords(FinetuneOptions, keywords)
    ranks = join_ranks(choose_device(options.device))
    with ExitStack() as stack:
        if not ranks.first:
            stack.enter_context(console.quiet())
        ranks.on_one(lambda: check_out(options.out, options.resume))
        job = prepare(read_data(data, options, test, module), options, module)
        return job.preview(ranks) if options.dry_run else job.run(ranks=ranks)


def prepare(data: Any, options: FinetuneOptions, model: nn.Module | None = None) -> "Job":
    """Check the data and the model, and plan the run. Nothing is charged or written."""
    return within_caps(read_data(data, options, module=model), options, lambda chosen: Job(chosen, options, model))


class Job:
    """A planned run, which can be run once."""

    def __init__(self, data: Data, options: FinetuneOptions, module: nn.Module | None) -> None:
        check_publishable(data, options)
        self.data, self.options = data, options
        self._device = choose_device(options.device)
        if options.tensorboard:
            require_tensorboard()
        source = options.model if module is None else module
        shape, fit = tensor_shape(data, module), chosen_fit(options.fit, stored_settings(options.out))
        self._backbone = load_backbone(source, options.revision, options.image_size, options.seed, shape, fit)
        units, self._task = data.train.unit_count, make_task(options.task, data.train.classes, options.target_range)
        self._recipe = choose_recipe(options, options.tune, self._backbone, units, self._task)
        plan = self._recipe.plan(units, options.epsilon, options.delta)
        fingerprints = {
            "data": data.train.fingerprint(),
            "model": hash_weights(self._backbone, repr(self._backbone.preprocess)),
        }
        self._public: ImageSet | None = None
        notes = ["The shape of the model's input counts as public."] if shape else []
        if options.public_data is not None:
            self._public = read_public(options.public_data, data, options)
            notes.append("A checkpoint was chosen on images that were declared public. They are not protected.")
        fingerprints["public data"] = self._public.fingerprint() if self._public else ""
        self.proposal = Proposal(
            "finetune",
            options,
            ledger_name(data, options),
            data.train.unit_column,
            fingerprints,
            {_PARTY: plan},
            self._recipe.to_json() | {"fit": fit},
            notes,
            parent_statements(source, options.counts_parents, data.train.unit_column, options.revision),
            data_identity(data, options),
        )

    def check(self) -> None:
        """Run the preflight alone, for a sweep that is charged before its runs start. It uses the job up."""
        self._tuning(self._recipe)

    def preview(self, ranks: Ranks = ALONE) -> Preview:
        if warning := poor_prospects(self.options, self.data.train.unit_count, len(self.data.train.classes)):
            console.warn(warning)
        return preview(self.proposal, self.data, self._workload(self._tuning(self._recipe, ranks)))

    def _workload(self, tuning: FineTuning) -> Workload:
        return classifier_workload(tuning.model, bool(self._recipe.probe), tuning.network)

    def _tell_time(self, tuning: FineTuning) -> None:
        try:
            console.note(f"{time_estimate(self.proposal, self.data, self._workload(tuning))}. --tune lp is quicker.")
        except Exception as error:
            if not ran_out_of_memory(error):  # Training itself takes fewer images at once until they fit.
                raise

    def run(self, prepaid: Prepaid | None = None, ranks: Ranks = ALONE) -> Run:
        """Under torchrun the first rank alone charges the ledger and writes."""
        options, train = self.options, self.data.train
        self._check_ranks(ranks)
        if ranks.first and (warning := poor_prospects(options, train.unit_count, len(train.classes))):
            console.warn(warning)
        tuning = None if options.resume else self._tuning(self._recipe, ranks)  # Its checks come before the charge.
        slow = options.tune == "auto" and self._recipe.backbone and self._backbone.source.stock
        if slow and tuning and prepaid is None:
            ranks.on_one(partial(self._tell_time, tuning))
        with ExitStack() as stack:
            folders: list[RunFolder] = []

            def begin() -> tuple[Plan, dict[str, Any], bool]:
                folders.append(stack.enter_context(open_run(self.proposal, prepaid)))
                return folders[0].plans[_PARTY], folders[0].settings, folders[0].finished

            plan, settings, finished = ranks.on_one(begin)
            if finished:
                console.note("This run had already finished.")
                return ranks.on_one(lambda: Run.read(options.out))
            tuning = tuning or self._tuning(Recipe.from_json(settings))
            started = time.monotonic()
            watchers = self._train(tuning, plan, ranks)
            return ranks.on_one(lambda: self._finish(folders[0], tuning, watchers, time.monotonic() - started))

    def _check_ranks(self, ranks: Ranks) -> None:
        """Each rank samples and clips by its own options, and the first rank's statement speaks for them all."""
        if not ranks.agree(self.proposal.fingerprints):
            raise DataError("The ranks see different data or models. Give every rank the whole data set.")
        secret = self.options.insecure_noise_seed is None
        ranks.require_same(self.options.model_dump(include=_SHARED_BY_RANKS) | {"insecure_noise_seed": secret})
        if self._recipe.backbone:
            ranks.require_same({"seed": self.options.seed})

    def _tuning(self, recipe: Recipe, ranks: Ranks = ALONE) -> FineTuning:
        tuning = FineTuning(self._backbone, self._task, recipe, self.options)
        if not self.options.resume:
            ranks.on_one(tuning.model.rehearse_export)
            if tuning.network:
                for rank in range(ranks.size):  # In turn, and each for all images, since ranks may share a disk.
                    ranks.on_one(partial(tuning.network.require_room, len(self.data.train)), rank)
        return tuning

    def _train(self, tuning: FineTuning, plan: Plan, ranks: Ranks) -> dict[str, Any]:
        """Returns the watchers by name."""
        options, recipe, private = self.options, tuning.recipe, self.options.out / "private"
        share = f", with {recipe.lp_share:.0%} of the budget on the probe" if recipe.probe and recipe.backbone else ""
        console.note(f"Training with --tune {recipe.tune}{share} ({recipe.reason}), on {plan.units:,} units.")
        watchers: dict[str, Any] = {}
        if recipe.backbone and options.monitor and ranks.first:
            log = private / "tensorboard" if options.tensorboard else None
            images = self.data.test or self.data.train
            watchers["monitor"] = Monitor(self._backbone, self._task, images, recipe.backbone, self._device, log)
        if recipe.backbone and self._public:
            watchers["selector"] = PublicSelector(tuning.model, self._public, recipe.backbone.steps, options.patience)
        path = private / CHECKPOINT
        state: dict[str, Any] = ranks.on_one(lambda: load_state(path) if path.exists() else {})
        curator = Curator(plan, Randomness(options.insecure_noise_seed), state.get("used"), ranks)
        monitors = [watchers["monitor"]] if "monitor" in watchers else []
        parts = {**watchers, "tuning": tuning}
        for name in watchers.keys() & state.keys():
            with blaming(path):
                watchers[name].restore(state[name])
        if "tuning" in state:
            if state.get("damped"):
                tuning.model.damp()
            for monitor in monitors:  # One that is new to this run still needs to see the starting weights.
                monitor.observe(0)
            with blaming(path):
                tuning.restore(state["tuning"])
            for monitor in monitors:  # And these may be the last.
                monitor.observe(curator.used[BACKBONE])

        def save() -> None:
            if ranks.first:
                states = {name: part.state() for name, part in parts.items()}
                save_state(path, {"used": dict(curator.used), "damped": is_damped(self._backbone), **states})

        tuning.fit(self.data.train, curator, save, monitors, watchers.get("selector"))
        return watchers

    def _finish(self, folder: RunFolder, tuning: FineTuning, watchers: dict[str, Any], seconds: float) -> Run:
        from hushtune.reporting.finetuning import write_report

        test, recipe = self.data.test, tuning.recipe
        metrics: dict[str, Any] = {"accuracy": None, "method": tuning.tune, "tune": tuning.tune, "seconds": seconds}
        metrics |= {"settings": recipe.to_json(), "skipped": len(self.data.skipped)}
        assessment = None if test is None else tuning.model.assess(test)
        if test and assessment:
            metrics |= assessment.scores() | {"test_fingerprint": test.fingerprint()}
        for watcher in watchers.values():
            metrics |= watcher.metrics()
        folder.write_metrics(metrics)
        write_report(folder.private / "report.html", metrics, folder.statement(), watchers.get("monitor"), assessment)
        return folder.publish(lambda place: tuning.model.export(place) | {"method": tuning.tune})
