"""Plans as ``privacy.json``, and the check that anyone can repeat from that file alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from hushtune.privacy import accounting
from hushtune.privacy.plan import Plan

FORMAT = 1
Statement = dict[str, Any]

LIMITS = (
    "The number of units, site membership, the class list, the starting model and the options count as public.",
    "The relation is zero-out. Replacing one unit by another costs about twice the epsilon.",
    "Timing and floating-point side channels are not covered.",
    "Other releases from the same data add to this epsilon.",
)


def make_statement(
    plans: Mapping[str, Plan],
    unit_column: str | None,
    secret: bool = True,
    notes: Sequence[str] = (),
    parents: Sequence[Statement] = (),
    sweep: Sequence[Sequence[Plan]] = (),
    party_units: Mapping[str, str | None] | None = None,
) -> Statement:
    """``parents`` state the releases that training started from; ``sweep`` is every run planned with this one.

    Without ``secret`` randomness or without noise there is no guarantee, and every epsilon is null.
    """
    guarantee = secret and all(plan.private for plan in plans.values())
    statement: Statement = {
        "format": FORMAT,
        "guarantee": guarantee,
        "unit_column": unit_column,
        "relation": "zero-out",
        "sampling": "poisson",
        "accountant": {
            "name": "pld",
            "version": version("dp-accounting"),
            "grid": max(p.grid for p in plans.values()),
        },
        "weights_sha256": {},
        "parents": list(parents),
        "parties": [
            {"name": name, "unit_column": (party_units or {}).get(name, unit_column)}
            | plan.to_json()
            | ({} if guarantee else {"epsilon": None})
            for name, plan in plans.items()
        ],
        "limits": [*LIMITS, *notes],
    }
    if guarantee and len(sweep) > 1:
        statement["sweep"] = [[plan.to_json() for plan in dict.fromkeys(run)] for run in sweep]
    if guarantee and (parents or len(sweep) > 1):
        statement["composed"] = _composed(statement)
    return statement


def total(statement: Statement) -> tuple[float, float]:
    """The (epsilon, delta) to quote: the composed one where there is one, else the worst party's."""
    parts = [statement["composed"]] if statement.get("composed") else statement["parties"]
    return max(part["epsilon"] for part in parts), max(part["delta"] for part in parts)


def _composed(statement: Statement) -> dict[str, float]:
    """A sweep is one plan, and composes tightly. A parent was seen before this run was chosen, so it adds."""
    epsilon, delta = total({"parties": statement["parties"]})
    if "sweep" in statement:
        runs = [[Plan.from_json(plan) for plan in run] for run in statement["sweep"]]
        epsilon = accounting.joint_epsilon(runs, delta)
    for parent in statement["parents"]:
        more_epsilon, more_delta = total(parent)
        epsilon, delta = epsilon + more_epsilon, delta + more_delta
    return {"epsilon": epsilon, "delta": delta}


def recompute(party: dict[str, Any], grid: float) -> float:
    plan = Plan.from_json(party)
    return accounting.epsilon(plan.mechanisms, plan.delta, party.get("grid", grid))


def problems(statement: Statement) -> list[str]:
    """Where a statement's figures don't follow from its mechanisms. Empty if they all do."""
    try:
        return list(_problems(statement))
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        detail = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
        return [f"The statement is malformed: {detail}."]


def _agree(stated: float, recomputed: float) -> bool:
    return math.isclose(stated, recomputed, rel_tol=1e-4)  # Room for another machine's rounding.


def _problems(statement: Statement) -> Iterator[str]:
    for key, expected in (("format", FORMAT), ("relation", "zero-out"), ("sampling", "poisson")):
        if statement[key] != expected:
            yield f"Its {key} is {statement[key]!r}, and this version of hushtune checks {expected!r} only."
    if not statement["parties"] or not statement.get("guarantee", True):
        yield "It claims no guarantee."
        return
    for party in statement["parties"]:
        recomputed = recompute(party, statement["accountant"]["grid"])
        if not party["mechanisms"] or not _agree(party["epsilon"], recomputed):
            yield f"'{party['name']}' states epsilon {party['epsilon']:.6g}, but its mechanisms give {recomputed:.6g}."
        if party["trusts_server"] != Plan.from_json(party).trusts_server:
            yield f"'{party['name']}' states trusts_server {party['trusts_server']}, unlike its mechanisms."
    for parent in statement["parents"]:
        yield from (f"In a parent: {problem}" for problem in _problems(parent))
    if "sweep" in statement:
        own = {Plan.from_json(party) for party in statement["parties"]}
        if not any(own == set(map(Plan.from_json, run)) for run in statement["sweep"]):
            yield "Its sweep doesn't list this run."
    if statement["parents"] or "sweep" in statement or "composed" in statement:
        stated, composed = statement["composed"], _composed(statement)
        if not all(_agree(stated[key], value) for key, value in composed.items()):
            yield f"It states a composed {stated}, but its parts give {composed}."
