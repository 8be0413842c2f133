"""Caps and summaries of the ledger."""

from pathlib import Path
from typing import Any

from hushtune.errors import OptionError
from hushtune.privacy.ledger import Cap, Ledger, spent


def set_cap(dataset: str, cap: Cap, ledger: Ledger) -> list[str]:
    """Cap a data set, and return the names that it goes by.

    A run on a path is charged under that path's resolved name, unless ``--dataset`` names it. So a name that
    is also a path is capped both ways: a cap that no run meets would protect nothing.
    """
    if not dataset.strip():
        raise OptionError("The data set's name is empty. Give its path, or the name that runs pass as --dataset.")
    names = [dataset]
    if Path(dataset).expanduser().exists():
        from hushtune.data import dataset_name

        names = list(dict.fromkeys([dataset_name(dataset), dataset]))
    for name in names:
        ledger.set_cap(name, cap)
    return names


def accounts(ledger: Ledger) -> list[dict[str, Any]]:
    """Each data set with its runs. Without a cap, what is spent is the plain sum of their (epsilon, delta)."""
    if not ledger.path.exists():
        return []
    caps, entries = ledger.caps(), ledger.entries()
    summary = []
    for name in dict.fromkeys([*(entry.dataset for entry in entries), *caps]):
        own, cap = [entry for entry in entries if entry.dataset == name], caps.get(name)
        covered = [entry for entry in own if entry.guarantee]
        epsilon = spent(own, cap) if cap else sum(entry.epsilon for entry in covered)
        delta = cap.delta * epsilon / cap.epsilon if cap else sum(entry.delta for entry in covered)
        runs = [
            {"time": e.time, "kind": e.kind, "guarantee": e.guarantee, "epsilon": e.epsilon, "out": e.place}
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
