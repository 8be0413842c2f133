"""A run's life: propose, open and charge, checkpoint, publish."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hushtune import console
from hushtune.errors import HushtuneError, RunError
from hushtune.files import lock_folder, read_json, sync, to_json, write_json
from hushtune.options.training import TrainingOptions
from hushtune.privacy.ledger import Entry, Ledger, Runs
from hushtune.privacy.plan import Plan
from hushtune.privacy.statement import Statement, make_statement
from hushtune.runs import release

FORMAT = 1
_RECORD = "run.json"
# These say where things are or how fast they go. What is in the files is compared by fingerprint instead.
PLACES = {"out", "resume", "device", "test", "classes", "image_folder", "ledger", "dataset", "precision"}
_FREE_ON_RESUME = PLACES | {
    "monitor",
    "tensorboard",
    "public_data",
    "max_pixels",
    "max_rows",
    "max_classes",
    "max_archive_gb",
}


@dataclass(frozen=True)
class Proposal:
    """A run that is planned and not yet paid for.

    ``fingerprints`` of data and model must match on resume. ``settings`` are the chosen hyperparameters, as
    plain JSON; a resumed run keeps its stored settings and plans, whatever the defaults have become.
    """

    command: str
    options: TrainingOptions
    dataset: str
    unit_column: str | None
    fingerprints: Mapping[str, str]
    plans: Mapping[str, Plan]
    settings: Mapping[str, Any]
    notes: Sequence[str] = ()
    parents: Sequence[Statement] = ()
    paths: Sequence[str] = ()  # Where the data lies, whatever name it goes by.
    party_units: Mapping[str, str | None] = field(default_factory=dict)  # Of parties whose unit is not unit_column.

    @property
    def guarantee(self) -> bool:
        noised = self.options.insecure_noise_seed is None and all(plan.private for plan in self.plans.values())
        return noised and all(parent.get("guarantee", True) for parent in self.parents)


@dataclass(frozen=True)
class Prepaid:
    """A run's place in a sweep, whose ledger ``entry`` holds the plans of all its runs."""

    entry: Entry
    index: int


def check_out(out: Path, resume: bool) -> None:
    """Refuse a folder that can't take the run, before any slow work."""
    started = (out / "private" / _RECORD).is_file()
    if resume and not started:
        raise RunError(f"There is no run to resume in {out}. Check --out, or leave out --resume to start one.")
    if started and not resume:
        raise RunError(f"{out} already holds a run. Add --resume to go on with it, or choose another --out.")
    if not started and out.exists() and (not out.is_dir() or any(not p.name.startswith(".") for p in out.iterdir())):
        raise RunError(f"{out} is not an empty folder, and holds no run to --resume. Choose another --out.")


class RunFolder:
    """An open run, paid for and locked."""

    def __init__(self, proposal: Proposal, record: dict[str, Any], sweep: Runs) -> None:
        self.proposal, self._sweep = proposal, sweep
        self.path = proposal.options.out
        self.private = self.path / "private"
        self.id: str = record["id"]
        self.plans = {name: Plan.from_json(plan) for name, plan in record["plans"].items()}
        self.settings: dict[str, Any] = record["settings"]
        self.weights = release.weights_folder(self.path, proposal.guarantee)

    @property
    def finished(self) -> bool:
        return self.weights.is_dir()

    def statement(self) -> Statement:
        proposal = self.proposal
        return make_statement(
            self.plans,
            proposal.unit_column,
            proposal.guarantee,
            proposal.notes,
            proposal.parents,
            self._sweep,
            proposal.party_units,
        )

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        write_json(self.private / "metrics.json", {"format": FORMAT, **metrics})

    def publish(self, export: Callable[[Path], Mapping[str, Any]]) -> release.Run:
        """The last step: make ``release/`` appear at once, or ``private/model/`` if there is no guarantee.

        ``export`` writes the weights into an empty folder and returns their public description, which has at
        least ``kind``, ``classes``, ``base_model`` and ``method``, and may have ``usage``, Markdown for the card.
        """
        staged, partial = self.private / "staged", self.private / "staged.part"
        if not staged.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            release.write_release(partial, export, self.statement())
            partial.rename(staged)
        hashes = read_json(staged / release.STATEMENT)["weights_sha256"]
        Ledger(self.proposal.options.ledger).seal(self.id, json.dumps(hashes, sort_keys=True))
        staged.rename(self.weights)
        sync(self.weights.parent)
        return release.Run.read(self.path)


@contextmanager
def open_run(proposal: Proposal, prepaid: Prepaid | None = None) -> Iterator[RunFolder]:
    """Start or resume a run. It is charged once, and a refusal leaves nothing behind."""
    options, out = proposal.options, proposal.options.out
    check_out(out, options.resume)
    ledger, record = Ledger(options.ledger), _new_record(proposal, prepaid)
    if options.resume:
        record = _same_run(read_json(out / "private" / _RECORD), record, out)
    folder = RunFolder(proposal, record, prepaid.entry.runs if prepaid else ())
    entry = _entry(folder, prepaid)
    if not options.resume:
        ledger.charge(entry, dry_run=True)
        created = _create(out, record)
    lock = lock_folder(folder.private, f"Another process is working on {out}. Wait for it, or stop it and resume.")
    try:
        try:
            ledger.charge(entry)
        except HushtuneError:
            if not options.resume:  # Another run took the last of the cap since the dry run.
                shutil.rmtree(created)
            raise
        if prepaid is None:
            verb = "Resuming at no new charge under" if options.resume else "Recorded under"
            console.note(f"{verb} the data set '{proposal.dataset}' in the ledger {ledger.path}")
        yield folder
    except OSError as error:
        raise RunError(
            f"Can't go on with {out}: {error}. Free some space or fix the cause, then add --resume."
        ) from error
    finally:
        lock.release()


def _entry(folder: RunFolder, prepaid: Prepaid | None) -> Entry:
    proposal, plans = folder.proposal, tuple(folder.plans.values())
    if prepaid is None:
        place = str(folder.path.resolve())
        return Entry(
            folder.id,
            proposal.dataset,
            proposal.unit_column,
            proposal.command,
            proposal.guarantee,
            (plans,),
            place,
        )
    if prepaid.entry.runs[prepaid.index] != plans or prepaid.entry.dataset != proposal.dataset:
        raise RunError(f"The plan of {folder.path} is not the one that its sweep paid for. Start a new sweep.")
    return prepaid.entry


def _new_record(proposal: Proposal, prepaid: Prepaid | None) -> dict[str, Any]:
    options = proposal.options
    given = options.model_dump(exclude=_FREE_ON_RESUME, exclude_defaults=True)
    record = {
        "format": FORMAT,
        "id": f"{prepaid.entry.id}/{prepaid.index}" if prepaid else secrets.token_hex(16),
        "command": proposal.command,
        "dataset": proposal.dataset,
        "ledger": str(Ledger(options.ledger).path),
        "options": {key: str(value) if isinstance(value, os.PathLike) else value for key, value in given.items()},
        "fingerprints": dict(proposal.fingerprints),
        "plans": {name: plan.to_json() for name, plan in proposal.plans.items()},
        "settings": dict(proposal.settings),
    }
    return json.loads(to_json(record))


def _same_run(stored: dict[str, Any], now: dict[str, Any], out: Path) -> dict[str, Any]:
    if stored.get("format") != FORMAT:
        raise RunError(f"The run in {out} has a format that this version can't read. Upgrade hushtune.")
    if "/" in stored["id"] and stored["id"] != now["id"]:
        raise RunError(f"The run in {out} belongs to a sweep. Repeat the 'hushtune sweep' command with --resume.")
    changes = [
        f"the {key} (it was {stored[key]})" for key in ("command", "dataset", "ledger") if stored[key] != now[key]
    ]
    for key in sorted(stored["options"].keys() | now["options"].keys()):
        if stored["options"].get(key) != now["options"].get(key):
            changes.append(f"the option {key} (it was {stored['options'].get(key, 'not given') or 'inf'})")
    changes += [f"the {key}" for key, value in stored["fingerprints"].items() if now["fingerprints"].get(key) != value]
    if changes:
        raise RunError(
            f"Can't resume {out}, because these have changed: {'; '.join(changes)}. "
            "Put them back as they were, or start a new run with another --out."
        )
    return stored


def _create(out: Path, record: dict[str, Any]) -> Path:
    """``private/`` appears with its record inside, so a run can resume from the moment that it exists."""
    created = out / "private" if out.exists() else out
    try:
        out.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=out, prefix=".private-"))  # Mode 0700.
        try:
            write_json(scratch / _RECORD, record)
            scratch.rename(out / "private")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        sync(out)
    except OSError as error:
        raise RunError(f"Can't start a run in {out}: {error.strerror}. Choose another --out.") from error
    return created
