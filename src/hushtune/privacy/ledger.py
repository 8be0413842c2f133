"""What each data set has spent: an append-only SQLite file, charged before a run starts.

Runs may be chosen after seeing earlier ones, so they can't be composed tightly. Against a cap (E, D), each
plan is charged the smallest ε at which its δ is at most D·ε/E. Charges that sum to E at most then have
deltas that sum to D at most, and plain addition of (ε, δ) is valid for adaptively chosen runs.
"""

import json
import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from hushtune.errors import BudgetError, OptionError, RunError
from hushtune.files import home_folder
from hushtune.privacy import accounting
from hushtune.privacy.plan import Plan

FORMAT = 1
_APPLICATION = 0x48555348  # "HUSH", which tells a ledger from any other database.
_NOW = "time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now'))"
_TABLES = {
    "entries": "id TEXT UNIQUE NOT NULL, dataset TEXT NOT NULL, unit TEXT, kind TEXT NOT NULL, "
    "guarantee INTEGER NOT NULL, runs TEXT NOT NULL, place TEXT NOT NULL",
    "caps": "dataset TEXT NOT NULL, epsilon REAL NOT NULL, delta REAL NOT NULL, alias TEXT",
    "seals": "id TEXT UNIQUE NOT NULL, digest TEXT NOT NULL",
}
Runs = tuple[tuple[Plan, ...], ...]


@dataclass(frozen=True)
class Cap:
    epsilon: float
    delta: float
    aliases: frozenset[str] = field(default=frozenset(), compare=False)

    def covers(self, capped: str, dataset: str) -> bool:
        """A cap on a path also covers the paths inside it and around it, which may hold the same images."""
        if dataset == capped or dataset in self.aliases:
            return True
        first, second = Path(capped), Path(dataset)
        absolute = first.is_absolute() and second.is_absolute()
        return absolute and (first.is_relative_to(second) or second.is_relative_to(first))


@dataclass(frozen=True)
class Entry:
    """One plan: a run, or a sweep of several. Each run lists its parties, which hold disjoint units."""

    id: str
    dataset: str
    unit: str | None
    kind: str
    guarantee: bool
    runs: Runs
    place: str = ""
    time: str = ""

    @property
    def delta(self) -> float:
        return max(plan.delta for run in self.runs for plan in run)

    @property
    def epsilon(self) -> float:
        if not self.guarantee:
            return math.inf
        if len(self.runs) == 1:
            return max(plan.epsilon for plan in self.runs[0])
        return accounting.joint_epsilon(self.runs, self.delta)

    def charge(self, cap: Cap) -> float:
        return _charge(self.runs, cap) if self.guarantee else math.inf


@lru_cache(maxsize=1024)
def _charge(runs: Runs, cap: Cap) -> float:
    return max(profile.crossing(0.0, cap.delta / cap.epsilon) for profile in accounting.profiles(runs))


def spent(entries: Sequence[Entry], cap: Cap) -> float:
    """Runs without a guarantee released nothing, so they are recorded and not counted."""
    return sum(entry.charge(cap) for entry in entries if entry.guarantee)


class Ledger:
    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path or home_folder() / "ledger.sqlite").expanduser().resolve()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Holds the write lock throughout, so that nothing comes between a check and its charge."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(mode=0o600)
            with closing(sqlite3.connect(self.path, timeout=600, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")
                self._prepare(database)
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise RunError(
                f"Can't use the ledger {self.path}: {error}. Check the path, its permissions and the free "
                "space. If the file is damaged, restore it from a backup: a new one forgets what was spent."
            ) from error

    def _prepare(self, database: sqlite3.Connection) -> None:
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            for table, columns in _TABLES.items():
                database.execute(f"CREATE TABLE {table} ({columns}, {_NOW})")
                for change in ("UPDATE", "DELETE"):
                    database.execute(
                        f"CREATE TRIGGER no_{change}_{table} BEFORE {change} ON {table} "
                        "BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
                    )
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise RunError(f"{self.path} is a database, but not a hushtune ledger. Give --ledger another file.")
        if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            raise RunError(f"The ledger {self.path} was written by a newer hushtune. Upgrade hushtune.")

    def set_cap(self, dataset: str, cap: Cap, alias: str | None = None) -> None:
        """The latest cap holds. Earlier ones stay on record. Runs under an ``alias`` share the cap."""
        if not (0 < cap.epsilon < math.inf and accounting.SMALLEST_DELTA <= cap.delta < 1):
            raise OptionError("A cap needs a finite --epsilon above 0, and a --delta between 1e-12 and 1.")
        with self._transaction() as database:
            row = (dataset, cap.epsilon, cap.delta, alias)
            database.execute("INSERT INTO caps (dataset, epsilon, delta, alias) VALUES (?, ?, ?, ?)", row)

    def caps(self) -> dict[str, Cap]:
        with self._transaction() as database:
            return _caps(database)

    def entries(self) -> list[Entry]:
        with self._transaction() as database:
            return _entries(database, "1", ())

    def charge(self, entry: Entry, dry_run: bool = False) -> None:
        """Record the entry, or refuse it. An entry that is on record already costs nothing more."""
        with self._transaction() as database:
            for known in _entries(database, "id = ?", (entry.id,)):
                if any(getattr(known, key) != getattr(entry, key) for key in ("dataset", "unit", "guarantee", "runs")):
                    raise BudgetError(
                        "This run's plan is not the one that the ledger was charged for. Start a new run."
                    )
                return
            earlier = _entries(database, "1", ())
            _same_unit(entry, [other for other in earlier if other.dataset == entry.dataset])
            for name, cap in _caps(database).items():
                if cap.covers(name, entry.dataset):
                    _within_cap(entry, [other for other in earlier if cap.covers(name, other.dataset)], name, cap)
            if not dry_run:
                runs = json.dumps([[plan.to_json() for plan in run] for run in entry.runs])
                database.execute(
                    "INSERT INTO entries (id, dataset, unit, kind, guarantee, runs, place) VALUES (?,?,?,?,?,?,?)",
                    (entry.id, entry.dataset, entry.unit, entry.kind, entry.guarantee, runs, entry.place),
                )

    def sealed(self) -> set[str]:
        with self._transaction() as database:
            return {run_id for (run_id,) in database.execute("SELECT id FROM seals")}

    def seal(self, run_id: str, digest: str) -> None:
        """Tie a charge to one result, so that a copy of an unfinished run can't release a second."""
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO seals (id, digest) VALUES (?, ?)", (run_id, digest))
            if database.execute("SELECT digest FROM seals WHERE id = ?", (run_id,)).fetchone()[0] != digest:
                raise BudgetError(
                    "This run's charge has already paid for a release, from another copy of its folder. "
                    "Use that release, or start a new run."
                )


def _caps(database: sqlite3.Connection) -> dict[str, Cap]:
    caps: dict[str, Cap] = {}
    for name, epsilon, delta, alias in database.execute(
        "SELECT dataset, epsilon, delta, alias FROM caps ORDER BY rowid"
    ):
        aliases = caps[name].aliases if name in caps else frozenset()
        caps[name] = Cap(epsilon, delta, aliases | {alias} if alias else aliases)
    return caps


def _entries(database: sqlite3.Connection, condition: str, values: tuple[str, ...]) -> list[Entry]:
    query = (
        f"SELECT id, dataset, unit, kind, guarantee, runs, place, time FROM entries WHERE {condition} ORDER BY rowid"
    )
    return [
        Entry(key, dataset, unit, kind, bool(guarantee), _read_runs(runs), place, time)
        for key, dataset, unit, kind, guarantee, runs, place, time in database.execute(query, values)
    ]


def _read_runs(text: str) -> Runs:
    return tuple(tuple(map(Plan.from_json, run)) for run in json.loads(text))


def _same_unit(entry: Entry, earlier: list[Entry]) -> None:
    def named(unit: str | None) -> str:
        return "one image" if unit is None else f"the column '{unit.casefold()}'"

    for other in earlier:
        if other.guarantee and entry.guarantee and named(other.unit) != named(entry.unit):
            raise BudgetError(
                f"The ledger keeps '{other.dataset}' with {named(other.unit)} as its unit, and this run's unit "
                f"is {named(entry.unit)}. Epsilons of different units can't be added. Use the same --unit, or "
                "start a separate account with --dataset NAME."
            )


def _within_cap(entry: Entry, earlier: list[Entry], name: str, cap: Cap) -> None:
    _same_unit(entry, earlier)
    if not entry.guarantee:
        raise BudgetError(
            f"'{name}' has a cap of epsilon {cap.epsilon:g}, which refuses audits and runs without a "
            "guarantee. Use a finite --epsilon and no --insecure-noise-seed, or use public data."
        )
    used, charge = spent(earlier, cap), entry.charge(cap)
    if used + charge > cap.epsilon:
        raise BudgetError(
            f"This would pass the cap on '{name}': of epsilon {cap.epsilon:g} at delta {cap.delta:g}, "
            f"{used:.4g} is spent and {max(0.0, cap.epsilon - used):.4g} is left, but the plan's charge is "
            f"{charge:.4g}. Nothing was charged. Lower --epsilon, or have the cap raised with 'hushtune ledger cap'."
        )
