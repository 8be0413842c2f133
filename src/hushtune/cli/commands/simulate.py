"""``hushtune simulate``."""

from typing import Any

import typer

from hushtune import console
from hushtune.cli.flags import DataArgument, with_flags
from hushtune.options.simulate import SimulateOptions

_FIGURES = {
    "accuracy": "Accuracy, mean over sites",
    "majority_accuracy": "Majority groups",
    "minority_accuracy": "Minority group",
    "worst_accuracy": "Worst site",
    "local_accuracy": "On a site's own classes",
    "neighbor_accuracy": "On its neighbors' classes",
    "zero_shot_accuracy": "Zero-shot",
}


@with_flags(SimulateOptions)
def simulate(data: DataArgument, **keywords: Any) -> None:
    """Deal DATA to simulated sites, and train a model for each, privately, by a federated method."""
    from hushtune.api import simulation
    from hushtune.privacy.statement import total
    from hushtune.runs.card import rounded_up
    from hushtune.runs.release import find_weights

    run = simulation.simulate(data, **keywords)
    metrics = run.metrics
    print(
        f"Sites: {len(metrics['sites'])}" + (f", in {metrics['clusters']} cluster(s)" if "clusters" in metrics else "")
    )
    for key, title in _FIGURES.items():
        if metrics.get(key) is not None:
            print(f"{title}: {100 * metrics[key]:.1f}%")
    if run.statement["guarantee"]:
        epsilon, delta = total(run.statement)
        print(f"Epsilon {rounded_up(epsilon)}, delta {delta:.3g}, at the worst site")
    else:
        print("No privacy guarantee: do not publish these models")
    console.note(f"Wrote {find_weights(run.path)}, and the private report {run.path / 'private' / 'report.html'}")


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Train")(simulate)
