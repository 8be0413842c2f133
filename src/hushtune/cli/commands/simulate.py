"""``hushtune simulate``."""

from typing import Any

import typer

from hushtune.cli.flags import DataArgument, with_flags
from hushtune.cli.output import print_run
from hushtune.options.simulate import SimulateOptions

_FIGURES = {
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

    run = simulation.simulate(data, **keywords)
    print(f"Sites: {len(run.metrics['sites'])}")
    if "clusters" in run.metrics:
        print(f"Clusters: {run.metrics['clusters']}")
    for key, title in _FIGURES.items():
        if run.metrics.get(key) is not None:
            print(f"{title}: {dict(run.metrics)[key]:.1%}")
    print_run(run)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Train")(simulate)
