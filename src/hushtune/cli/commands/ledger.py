"""``hushtune ledger cap`` and ``hushtune ledger show``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hushtune import console
from hushtune.cli.flags import JsonFlag
from hushtune.cli.output import print_table
from hushtune.errors import OptionError

LedgerOption = Annotated[Path | None, typer.Option(help="The ledger file. Default: ledger.sqlite in HUSHTUNE_HOME.")]


def cap(
    dataset: Annotated[str, typer.Argument(help="The data's path, or the name that runs pass as --dataset.")],
    epsilon: Annotated[float, typer.Option(help="The most that all runs together may spend.")],
    delta: Annotated[float, typer.Option(help="The delta of that total.")] = 1e-5,
    ledger: LedgerOption = None,
) -> None:
    """Limit what a data set may ever spend. Runs already on record count."""
    from hushtune.api import ledgers
    from hushtune.privacy.ledger import Cap, Ledger

    book = Ledger(ledger)
    name = ledgers.set_cap(dataset, Cap(epsilon, delta), book)
    for account in ledgers.accounts(book):
        if account["dataset"] == name:
            print(_headline(account))
            if uncovered := sum(not run["guarantee"] for run in account["runs"]):
                console.warn(f"{uncovered} earlier runs had no guarantee. The cap says nothing of what they wrote.")
    console.note(f"The cap is in {book.path}, and holds for runs that use that ledger and that name.")


def show(
    dataset: Annotated[str | None, typer.Argument(help="Show this data set alone.")] = None,
    ledger: LedgerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List each data set's runs, what they have spent, and its cap."""
    from hushtune.api import ledgers
    from hushtune.files import to_json
    from hushtune.privacy.ledger import Ledger

    book = Ledger(ledger)
    if ledger is not None and not book.path.exists():
        raise OptionError(f"There is no ledger at {ledger}. Check the path, or leave --ledger out for the default.")
    accounts = ledgers.accounts(book)
    if dataset:
        wanted = {dataset, ledgers.ledger_key(dataset)}
        accounts = [a for a in accounts if wanted & {a["dataset"], *(run["dataset"] for run in a["runs"])}]
    if as_json:
        print(to_json({"format": 1, "ledger": str(book.path), "datasets": accounts}), end="")
        return
    console.note(f"Ledger: {book.path}" + ("" if accounts else " (nothing on record)"))
    for account in accounts:
        print(f"\n{_headline(account)}")
        if account["runs"]:
            print_table(("time", "kind", "epsilon", "delta", "charge", "folder"), map(_row, account["runs"]))


def _headline(account: dict[str, Any]) -> str:
    from hushtune.runs.card import rounded_up

    spent, limit = account["spent"], account["cap"]
    unit = f" (unit: {account['unit_column']})" if account["unit_column"] else ""
    capped = f"of a cap of {limit['epsilon']:g} at delta {limit['delta']:g}" if limit else "with no cap"
    at = "" if limit else f" at delta {spent['delta']:.3g},"
    return f"{account['dataset']}{unit}: spent epsilon {rounded_up(spent['epsilon'])}{at} {capped}"


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    from hushtune.runs.card import rounded_up

    if not run["guarantee"]:
        return run["time"], run["kind"], "no guarantee", "-", "-", run["out"]
    charge = "-" if run["charge"] is None else rounded_up(run["charge"])
    return run["time"], run["kind"], rounded_up(run["epsilon"]), f"{run['delta']:.3g}", charge, run["out"]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Show and cap what each data set has spent.")
    for command in (cap, show):
        group.command()(command)
    app.add_typer(group, name="ledger", rich_help_panel="Privacy")
