"""An audit's page and tables, from the contents of ``audit.json``."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hushtune.reporting.page import new_figure, write_page

Results = Mapping[str, Any]

ATTACKS = {"loss": "Loss threshold", "shadow_network": "Shadow models", "lira": "LiRA"}
_CANARIES = {"input": "Input (sees the model)", "gradient": "Gradient (sees every noisy sum)"}


def canary_table(results: Results) -> list[list[str]]:
    """The header, and a row for each kind."""
    rows = [["Canaries", "Number", "Right guesses", "Epsilon at least", "If Gaussian", "If all were right"]]
    for name, kind in results["canaries"].items():
        bounds = [kind[key] for key in ("epsilon_lower_bound", "epsilon_lower_bound_if_gaussian", "ceiling")]
        counts = [f"{kind['canaries']:,}", f"{kind['right']:,} of {kind['guesses']:,}"]
        rows.append([_CANARIES[name], *counts, *(f"{bound:.2f}" for bound in bounds)])
    return rows


def attack_table(results: Results) -> list[list[str]]:
    """The header, a row for each attack with its 95% intervals, and one for the most that is allowed."""

    def cells(figures: Results, spell: Callable[[Any, str], str]) -> list[str]:
        rates = [*figures["true_positive_rate"].values(), figures["accuracy"]]
        return [spell(figures["auc"], ".3f"), *(spell(rate, ".1%") for rate in rates)]

    def ranged(estimate: Mapping[str, float], form: str) -> str:
        return f"{estimate['value']:{form}} ({estimate['low']:{form}}–{estimate['high']:{form}})"

    ordinary = results["membership"]
    rows = [["Attack on ordinary units", "AUC", "TPR at 0.1% FPR", "TPR at 1% FPR", "Accuracy"]]
    rows += [[ATTACKS[name], *cells(figures, ranged)] for name, figures in ordinary["attacks"].items()]
    if ordinary["allowed"]:
        rows.append(["The guarantee allows", *cells(ordinary["allowed"], format)])
    return rows


def _roc_figure(ordinary: Results) -> Figure:
    figure, axes = new_figure(5.2, 4.6)
    rates = np.array(ordinary["false_positive_rates"])
    resolved = rates * ordinary["non_members"] >= 1
    least = min(max(10 ** math.floor(math.log10(1 / ordinary["non_members"]) + 1e-9), rates[0]), 1e-2)
    if ordinary["allowed"]:
        axes.plot(rates, ordinary["allowed"]["curve"], color="#b3261e", label="The most that the guarantee allows")
        axes.fill_between(rates, ordinary["allowed"]["curve"], 1, color="#b3261e", alpha=0.08, linewidth=0)
    for name, figures in ordinary["attacks"].items():
        axes.plot(rates[resolved], np.array(figures["curve"])[resolved], label=ATTACKS[name])
    axes.plot(rates, rates, color="grey", linestyle=":", label="Guessing")
    axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1))
    axes.set(xlabel="False-positive rate (FPR)", ylabel="True-positive rate (TPR)")
    axes.legend(loc="lower right", frameon=False, fontsize="small")
    return figure


def write_report(path: Path, results: Results) -> None:
    write_page(
        path,
        "audit.html",
        results=results,
        canaries=canary_table(results),
        attacks=attack_table(results),
        roc=_roc_figure(results["membership"]),
    )
