"""Caps, summaries and resets of the ledger."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hushtune.errors import HushtuneError, OptionError, RunError
from hushtune.privacy.ledger import Cap, Ledger, covered_names, spent
from hushtune.support import console


def ledger_key(dataset: str) -> str:
    """A path that exists goes by the name that a run on it is charged under."""
    if not Path(dataset).expanduser().exists():
        return dataset
    from hushtune.data import dataset_name

    return dataset_name(dataset)


def set_cap(dataset: str, cap: Cap, ledger: Ledger, data: Path | None = None) -> str:
    """Returns the capped name. A path's spelling becomes its alias, since runs may pass that as ``--dataset``."""
    if not dataset.strip():
        raise OptionError("The data set's name is empty. Give its path, or the name that runs pass as --dataset.")
    if data is not None and not data.expanduser().exists():
        raise OptionError(f"There is no data at {data}. Check --data.")
    name = ledger_key(dataset)
    ledger.set_cap(name, cap, None if name == dataset else dataset)
    if Path(data or dataset).expanduser().exists():
        _identify(name, str(data or dataset), ledger)
    elif all(known != name for known, _ in ledger.identities()):
        console.warn(
            f"'{name}' is no path, and the ledger doesn't know its images yet. Until a run is charged under that "
            "name, the cap holds only for runs that pass it as --dataset. To tie it to its images now, add --data PATH."
        )
    return name


def _identify(name: str, path: str, ledger: Ledger) -> None:
    from hushtune.data.identity import path_identity
    from hushtune.privacy.identity import DataIdentity

    console.note(f"Reading the images in {path}, so that the cap also holds for copies of them.")
    try:
        with console.quiet():
            identity = path_identity(path)
    except (HushtuneError, OSError) as error:
        identity = DataIdentity(ledger_key(path))
        console.warn(f"The cap holds for the path, but for copies only after a run on it has been charged. {error}")
    ledger.identify(name, identity)


def reset(ledger: Ledger, keep: bool) -> str:
    """Start a new ledger and set the old file aside, or ``keep`` the file as it is. Returns what was recorded."""
    if not ledger.begun:
        raise OptionError(f"There has been no ledger at {ledger.path}, so there is nothing to reset. Check --ledger.")
    try:
        before = f"The ledger was intact (runs: {len(ledger.entries())}, caps: {len(ledger.caps())})."
    except RunError as error:
        before = str(error).partition(" Going on would")[0].partition(" Check the path")[0]
    outcome = "Went on with what the file held." if keep and ledger.path.exists() else "Started afresh, with no caps."
    if ledger.path.is_file() and not keep:
        kept = f"{ledger.path}.before-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        try:
            for suffix in filter(lambda suffix: os.path.exists(f"{ledger.path}{suffix}"), ("", "-journal")):
                os.rename(f"{ledger.path}{suffix}", kept + suffix)
        except OSError as error:
            raise RunError(f"Can't set {ledger.path} aside: {error.strerror}. Fix its folder's permissions.") from error
        outcome += f" The old file is {kept}."
    ledger.record_reset(reason := f"{before} {outcome}")
    return reason


def accounts(ledger: Ledger) -> list[dict[str, Any]]:
    """Each data set with its runs. Without a cap, what is spent is the plain sum of their (epsilon, delta)."""
    if not ledger.begun:
        return []
    caps, entries, known = ledger.caps(), ledger.entries(), ledger.identities()
    names = {name: covered_names(name, cap, {e.dataset for e in entries}, known) for name, cap in caps.items()}
    summary = []
    uncapped = [e.dataset for e in entries if not any(e.dataset in shared for shared in names.values())]
    for name in dict.fromkeys([*caps, *uncapped]):
        cap = caps.get(name)
        own = [entry for entry in entries if entry.dataset in names.get(name, {name})]
        covered = [entry for entry in own if entry.guarantee]
        epsilon = spent(own, cap) if cap else sum(entry.epsilon for entry in covered)
        delta = cap.delta * epsilon / cap.epsilon if cap else sum(entry.delta for entry in covered)
        runs = [
            {
                "dataset": e.dataset,
                "time": e.time,
                "kind": e.kind,
                "guarantee": e.guarantee,
                "epsilon": e.epsilon,
                "out": e.place,
            }
            | {"delta": e.delta if e.guarantee else None, "charge": e.charge(cap) if cap else None}
            for e in own
        ]
        summary.append(
            {
                "dataset": name,
                "unit_column": covered[0].unit if covered else None,
                "cap": {"epsilon": cap.epsilon, "delta": cap.delta} if cap else None,
                "spent": {"epsilon": epsilon, "delta": delta},
                "runs": runs,
            }
        )
    return summary
