"""``hushtune.audit``: train with the user's settings, attack the result, and write what was found."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from hushtune.api.inputs import ledger_name, read_data, split_keywords, tensor_shape
from hushtune.api.keywords import AuditKeywords
from hushtune.api.ledgers import learn_earlier_units
from hushtune.auditing.audit import Audit, require_enough
from hushtune.auditing.subjects import LOCAL, Federating, Subject, Tuning
from hushtune.data import Data
from hushtune.data.identity import data_identity
from hushtune.errors import RunError
from hushtune.federated.methods import check_name
from hushtune.federated.partition import Partition, Sites
from hushtune.models.sources import load_backbone
from hushtune.options.audit import AuditOptions
from hushtune.options.finetune import FinetuneOptions
from hushtune.options.simulate import SimulateOptions
from hushtune.options.training import chosen_fit
from hushtune.privacy.accounts import Entry
from hushtune.privacy.ledger import Ledger
from hushtune.reporting.audit import write_report
from hushtune.runs.store import RunStore
from hushtune.single_site.selection import read_public
from hushtune.support import console
from hushtune.support.files import read_json, write_json
from hushtune.tasks import make_task

RESULTS, REPORT = "audit.json", "report.html"


@dataclass(frozen=True)
class AuditResult:
    """``results`` is what ``path``/audit.json holds."""

    path: Path
    results: dict[str, Any]

    @property
    def epsilon_lower_bound(self) -> float:
        return self.results["epsilon_lower_bound"]

    @property
    def refuted(self) -> bool:
        return self.results["refuted"]


def audit(data: Any, **keywords: Unpack[AuditKeywords]) -> AuditResult:
    """Train with the given settings and attack the result, to find a lower bound on its epsilon. No model is kept.

    Args:
        data: A path or a map-style Dataset. The results are not private, so prefer public data.
        **keywords: The flags of ``hushtune audit``: those of ``finetune`` or, with ``method``, ``partition`` or
            ``sites``, those of ``simulate``, and the sizes of the attacks.

    Returns:
        ``epsilon_lower_bound``, whether the claimed epsilon is ``refuted``, and all ``results``, as written to ``out``.

    Example:
        >>> hushtune.audit("public-scans", epsilon=4, tune="lp", out="audit").refuted
    """
    options, module, test = split_keywords(AuditOptions, keywords)
    training, out = options.training(), options.out
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise RunError(f"{out} is not an empty folder, and an audit overwrites nothing. Choose another --out.")
    loaded = read_data(data, training, test, module)
    if isinstance(training, SimulateOptions):
        subject, sites = _simulation(loaded, training, module, options)
    else:
        subject, sites = _fine_tuning(loaded, training, module, options)
    # The units that a model didn't train on measure its accuracy, so a test split is read only on request.
    planned = Audit(subject, sites.train, sites.test if options.test or test is not None else {}, options)
    planned.require_room()
    _record(loaded, subject, options)
    write_json(out / RESULTS, planned.run())
    results = read_json(out / RESULTS)
    write_report(out / REPORT, results)
    return AuditResult(out, results)


def _fine_tuning(
    data: Data, training: FinetuneOptions, module: nn.Module | None, options: AuditOptions
) -> tuple[Subject, Sites]:
    train = data.train
    require_enough({LOCAL: train.unit_count}, options)
    source = training.model if module is None else module
    shape, fit = tensor_shape(data, module), chosen_fit(training.fit)
    backbone = load_backbone(source, training.revision, training.image_size, training.seed, shape, fit)
    public = None if training.public_data is None else read_public(training.public_data, data, training)
    task = make_task(training.task, train.classes, training.target_range)
    subject = Tuning(training, backbone, train.unit_count, task, public)
    return subject, Sites({LOCAL: train}, {LOCAL: data.test} if data.test else {})


def _simulation(
    data: Data, training: SimulateOptions, module: nn.Module | None, options: AuditOptions
) -> tuple[Subject, Sites]:
    check_name(training.method)
    partition = Partition.parse(training.partition, training.sites, training.group_column)
    sites = partition.deal(data.train, data.test, training.seed)
    federation = sites.federation(training, data.named_classes, tensor_shape(data, module))
    require_enough(federation.units, options)
    return Federating(federation, module), sites


def _record(data: Data, subject: Subject, options: AuditOptions) -> None:
    """An audit's figures come straight from the data, so it is on record as having no guarantee."""
    ledger, name, plans = Ledger(options.ledger), ledger_name(data, options), tuple(subject.plans.values())
    place, unit, identity = str(options.out.resolve()), data.train.unit_column, data_identity(data, options)
    entry = Entry(secrets.token_hex(16), name, unit, "audit", False, (plans,), place, identity=identity)
    learn_earlier_units(ledger)
    RunStore(options.out, ledger, [entry]).start({})
    console.note(f"Recorded the audit under the data set '{name}' in the ledger {ledger.path}")
