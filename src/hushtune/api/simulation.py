"""``hushtune.simulate``: deal the data to sites, run a federated method, and write the run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from torch import nn

from hushtune.api.inputs import check_publishable, ledger_name, read_data, split_keywords, tensor_shape
from hushtune.api.keywords import SimulateKeywords
from hushtune.api.preview import Preview, classifier_workload, preview, prompt_workload
from hushtune.api.spending import within_caps
from hushtune.data import Data
from hushtune.data.identity import data_identity
from hushtune.errors import OptionError
from hushtune.federated import methods
from hushtune.federated import metrics as figures
from hushtune.federated.parties import make_plans
from hushtune.federated.partition import Partition, Sites
from hushtune.federated.protocol import Federation, Method
from hushtune.federated.simulation import Simulation
from hushtune.options.registry import learns_prompts
from hushtune.options.simulate import SimulateOptions
from hushtune.options.training import chosen_fit
from hushtune.runs.folder import Prepaid, Proposal, RunFolder, check_out, open_run, stored_settings
from hushtune.runs.lineage import parent_statements
from hushtune.runs.release import Run
from hushtune.runs.store import CHECKPOINT
from hushtune.support import console


def simulate(data: Any, **keywords: Unpack[SimulateKeywords]) -> Run:
    """Deal one data set to simulated sites, and train a model for each with a federated method.

    Args:
        data: A path or a map-style Dataset, as for ``finetune``.
        **keywords: The flags of ``hushtune simulate``, which docs/options.md lists. ``epsilon``, each site's budget,
            and ``out`` are required. ``model`` may be an ``nn.Module``, and ``test`` a Dataset.

    Returns:
        The run, with its ``path``, a ``statement`` that lists every site, and private ``metrics``.

    Example:
        >>> run = hushtune.simulate("scans.csv", method="fedavg", partition="column:hospital", epsilon=3, out="run")
        >>> run.metrics["worst_accuracy"]
    """
    options, model, test = split_keywords(SimulateOptions, keywords)
    check_out(options.out, options.resume)
    job = prepare(data, options, model, test)
    return job.preview() if options.dry_run else job.run()


@dataclass(frozen=True)
class Job:
    """A simulation that is checked and planned. Nothing is charged or written before ``run``."""

    proposal: Proposal
    method: Method
    sites: Sites
    model: nn.Module | None
    twin: Run | None
    data: Data

    def preview(self) -> Preview:
        method: Any = self.method
        if learns_prompts(method.federation.options.method):
            workload = prompt_workload(method.schedule.texts, method.schedule.settings.directions)
        else:
            workload = classifier_workload(method.learners.model, bool(method.learners.probe), method.learners.network)
        return preview(self.proposal, self.data, workload)

    def run(self, prepaid: Prepaid | None = None) -> Run:
        with open_run(self.proposal, prepaid) as folder:
            if folder.finished:
                console.note(f"The run in {folder.path} had finished already.")
                return Run.read(folder.path)
            method = self.method
            if self.proposal.options.resume and folder.settings != method.settings:
                method = methods.build_method(method.federation, folder.settings, self.model)
            simulation = Simulation(method, self.sites.train, folder.plans).run(folder.private / CHECKPOINT)
            self._report(simulation, folder)
            run = folder.publish(simulation.export)
            (folder.private / CHECKPOINT).unlink(missing_ok=True)
            return run

    def _report(self, simulation: Simulation, folder: RunFolder) -> None:
        federation, diagnostics = simulation.method.federation, simulation.server.half.diagnostics()
        name, by_site = federation.options.method, simulation.evaluate(self.sites.test)
        together = figures.pooled(by_site, self.sites.test)
        metrics = figures.summarise(federation, by_site, diagnostics.get("assignment"), together)
        if self.twin is not None:
            metrics |= figures.fairness(metrics["sites"], self.twin.metrics["sites"])
        metrics = {"method": name, **metrics, "settings": simulation.method.settings, "diagnostics": diagnostics}
        folder.write_metrics(metrics | {"test_fingerprint": self.data.test.fingerprint() if self.data.test else None})
        if learns_prompts(name):
            from hushtune.reporting.prompts import write_report
        else:
            from hushtune.reporting.federation import write_report
        write_report(folder.private / "report.html", metrics, folder.statement(), together)


def prepare(data: Any, options: SimulateOptions, model: nn.Module | None = None, test: Any = None) -> Job:
    """``data`` may be a ``Data`` that is loaded already. ``model`` and ``test`` stand in for those options."""
    methods.check_name(options.method)
    partition = Partition.parse(options.partition, options.sites, options.group_column)
    if options.skip_spent and options.partition.lower().strip().startswith(("classes", "dirichlet")):
        raise OptionError(
            f"Under --partition {options.partition} the plan follows the labels, and --skip-spent may not. "
            "Deal the sites in another way, or leave --skip-spent out."
        )
    loaded = read_data(data, options, test, model)
    return within_caps(loaded, options, lambda chosen: _plan(chosen, options, partition, model))


def _plan(loaded: Data, options: SimulateOptions, partition: Partition, model: nn.Module | None) -> Job:
    train = loaded.train
    sites = partition.deal(train, loaded.test, options.seed)
    check_publishable(loaded, options, None if options.public_site_names else sites.names_problem)
    fitted = options.model_copy(update={"fit": chosen_fit(options.fit, stored_settings(options.out))})
    federation = sites.federation(fitted, loaded.named_classes, tensor_shape(loaded, model))
    twin = _twin(options, federation)
    method = methods.build_method(federation, model=model)
    if not options.resume:
        method.rehearse_export()
        method.require_room(len(train), len(loaded.test or ()))
    plans = make_plans(method)
    fingerprints = {"model": method.fingerprint, "data": train.fingerprint(), "sites": sites.fingerprint()}
    source = options.model if model is None else model
    proposal = Proposal(
        "simulate",
        options,
        ledger_name(loaded, options),
        train.unit_column,
        fingerprints,
        plans,
        method.settings,
        (*sites.notes, *method.notes),
        parent_statements(source, options.counts_parents, train.unit_column, options.revision),
        data_identity(loaded, options),
    )
    return Job(proposal, method, sites, model, twin, loaded)


def _twin(options: SimulateOptions, federation: Federation) -> Run | None:
    if options.twin is None:
        return None
    twin = Run.read(options.twin)
    parties: Mapping[str, Any] = {party["name"]: party for party in twin.statement["parties"]}
    noised = any(m["noise_multiplier"] > 0 for party in parties.values() for m in party["mechanisms"])
    if noised or {name: party["units"] for name, party in parties.items()} != federation.units:
        raise OptionError(
            f"The run in {options.twin} is no twin of this one. Make one with the same data, --partition, --sites "
            "and --seed, and with --epsilon inf."
        )
    return twin
