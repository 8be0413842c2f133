"""Caps and summaries of the ledger."""

from pathlib import Path
from typing import Any

from hushtune.errors import OptionError
from hushtune.privacy.ledger import Cap, Ledger, spent


def ledger_key(dataset: str) -> str:
    """A path that exists goes by the name that a run on it is charged under."""
    if not Path(dataset).expanduser().exists():
        return dataset
    from hushtune.data import dataset_name

    return dataset_name(dataset)


def set_cap(dataset: str, cap: Cap, ledger: Ledger) -> str:
    """Returns the capped name. A path's spelling becomes its alias, since runs may pass that as ``--dataset``."""
    if not dataset.strip():
        raise OptionError("The data set's name is empty. Give its path, or the name that runs pass as --dataset.")
    name = ledger_key(dataset)
    ledger.set_cap(name, cap, None if name == dataset else dataset)
    return name


def accounts(ledger: Ledger) -> list[dict[str, Any]]:
    """Each data set with its runs. Without a cap, what is spent is the plain sum of their (epsilon, delta)."""
    if not ledger.path.exists():
        return []
    caps, entries = ledger.caps(), ledger.entries()
    summary = []
    uncapped = [e.dataset for e in entries if not any(cap.covers(name, e.dataset) for name, cap in caps.items())]
    for name in dict.fromkeys([*caps, *uncapped]):
        cap = caps.get(name)
        own = [entry for entry in entries if (cap.covers(name, entry.dataset) if cap else entry.dataset == name)]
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
