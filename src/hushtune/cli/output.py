"""Tables and summaries that several commands print."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from hushtune.support import console

if TYPE_CHECKING:
    from hushtune.runs.release import Run


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain aligned text: a name is never cut, wrapped or read as markup."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_run(run: "Run") -> None:
    from hushtune.privacy.statement import total
    from hushtune.runs.card import rounded_up
    from hushtune.runs.release import find_weights

    if run.metrics["accuracy"] is not None:
        print(f"Test accuracy: {run.metrics['accuracy']:.1%}")
    if run.statement["guarantee"]:
        epsilon, delta = total(run.statement)
        composed = ", with the runs that it builds on" if "composed" in run.statement else ""
        print(f"Epsilon {rounded_up(epsilon)}, delta {delta:.3g}{composed}")
        console.note(f"Wrote {find_weights(run.path)}: the model, its statement and its card. It is safe to publish.")
    else:
        print("No privacy guarantee: do not publish this model")
        console.note(f"Wrote {find_weights(run.path)}: the model, which is as sensitive as the images.")
    console.note(f"Wrote {run.path / 'private' / 'report.html'}: the report. Keep it private.")
