"""``hushtune demo`` and ``hushtune finetune``."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from hushtune.cli.flags import DataArgument, with_flags
from hushtune.cli.output import print_run
from hushtune.options.finetune import FinetuneOptions
from hushtune.support import console


def demo(out: Annotated[Path, typer.Option(help="A folder for the results.")] = Path("hushtune-demo")) -> None:
    """Train a private classifier on bundled public images, in a minute or two."""
    from hushtune.api import demonstration

    run, examples = demonstration.demo(out)
    print_run(run)
    place = shlex.quote(str(run.path))
    console.note(
        f"\nTry next:\n  hushtune verify {place}\n  hushtune predict {place} {shlex.quote(str(examples))}\n"
        "  hushtune ledger show\n  hushtune finetune YOUR_IMAGES --epsilon 3 --out my-run"
    )


@with_flags(FinetuneOptions)
def finetune(data: DataArgument, **keywords: Any) -> None:
    """Fine-tune a pretrained model privately on DATA, and write a release with its privacy statement."""
    FinetuneOptions.build(**keywords)  # A wrong flag needn't wait for PyTorch to load.
    from hushtune.api import finetuning

    run = finetuning.finetune(data, **keywords)
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, one rank speaks for all.
        print_run(run)


def register(app: typer.Typer) -> None:
    for command in (demo, finetune):
        app.command(rich_help_panel="Train")(command)
