"""``hushtune langevin``."""

from typing import Any

import typer

from hushtune.cli.flags import JsonFlag, with_flags
from hushtune.options.langevin import LangevinOptions
from hushtune.support import console
from hushtune.support.files import to_json


@with_flags(LangevinOptions)
def langevin(as_json: JsonFlag = False, **keywords: Any) -> None:
    """Simulate the theory of private fine-tuning, or check its assumptions on your features."""
    from hushtune.api import theory
    from hushtune.reporting.langevin import findings

    run = theory.langevin(**keywords)
    print(to_json(run.results).rstrip() if as_json else "\n".join(findings(run.results)))
    console.note(f"Wrote {run.path / theory.RESULTS_FILE} and {run.page}")


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Experiments")(langevin)
