"""The probe (lp) beside the modes that change DINOv2-small's last blocks, at 112 px.

    python benchmarks/last_blocks.py --ham HAM10000_metadata.csv --odir full_df.csv --modes lp damped auto

A mode may name the probe's share of the budget, as in damped-norms:0.5. Runs are trained as `finetune` trains them, but
not exported. Each set's features are cached, and what the first blocks make of its images is computed once.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from clinical import SETS as TABLES
from public_sets import held_out_last, print_row, summary
from secure_sum import READING, at_one_hospital

from hushtune.data import load_data
from hushtune.models.features import Encoder
from hushtune.models.sources import load_backbone
from hushtune.options.data import DataOptions
from hushtune.options.finetune import FinetuneOptions
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.randomness import Randomness
from hushtune.single_site.tuning import FineTuning
from hushtune.support import console
from hushtune.tasks import make_task
from hushtune.tasks.assessment import Assessment
from hushtune.training.recipe import choose_recipe

SETS = {name: reading | {"test_share": 0.25} for name, reading in TABLES.items()} | {
    "chest": {"unit_pattern": r"person\d+|.*IM-\d+"},
    "busi": {"test_share": 0.25},
    "folders": {},
}
SCORES = {"auroc": "AUROC", "balanced_accuracy": "balanced accuracy", "mae": "mean absolute error"}


def share_first_blocks():
    known, extract = {}, Encoder.extract_to_disk

    def once(encoder, images, title):
        if (key := images.fingerprint()) not in known:
            known[key] = extract(encoder, images, title)
        return known[key]

    Encoder.extract_to_disk = once


def runs(data, reading, mode, epsilon, count, as_in_training=False):
    """Each run's scores."""
    tune, _, share = mode.partition(":")
    options = FinetuneOptions.build(**reading, epsilon=epsilon, tune=tune, lp_share=share or None, out="unused")
    task, units = make_task(options.task, data.train.classes, options.target_range), data.train.unit_count
    for _ in range(count):
        backbone = load_backbone(None, image_size=112, fit="whole")
        recipe = choose_recipe(options, tune, backbone, units, task)
        tuning = FineTuning(backbone, task, recipe, options)
        tuning.fit(data.train, Curator(recipe.plan(units, epsilon, None), Randomness()))
        outputs = tuning.model.outputs(data.test, as_in_training)
        scores = Assessment.of(tuning.model.task, outputs, data.test.labels, data.test.units).scores()
        print(mode, tuning.tune, {key: scores.get(key) for key in SCORES}, file=sys.stderr, flush=True)
        yield scores


def held_out(data):
    images, count = held_out_last(data.train)
    return replace(data, train=images.subset(range(count)), test=images.subset(range(count, len(images))))


def across_hospitals(table, modes, count):
    """At epsilon 8, on the training images of three of HAM10000's hospitals, and scored on those of the fourth."""
    data = load_data(table, DataOptions.build(**READING))
    images = at_one_hospital(data.train)
    print_row("scored at", "images", *(f"`{mode}`" for mode in modes), header=True)
    for hospital in sorted(set(images.columns["dataset"])):
        there = np.array(images.columns["dataset"]) == hospital
        apart = replace(data, train=images.subset(np.flatnonzero(~there)), test=images.subset(np.flatnonzero(there)))
        cells = [summary(scores["auroc"] for scores in runs(apart, {}, mode, 8, count, True)) for mode in modes]
        print_row(hospital, f"{there.sum():,}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in SETS:
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--hospitals", type=Path, help="HAM10000's table with the column dataset")
    parser.add_argument("--modes", nargs="+", default=["lp", "damped", "auto"])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[8])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--held-out", action="store_true", help="score a quarter of the training units, not the test")
    given = parser.parse_args()
    share_first_blocks()
    if given.hospitals:
        return across_hospitals(given.hospitals, given.modes, given.runs)
    print_row("data", "units", "ε", "score", *(f"`{mode}`" for mode in given.modes), header=True)
    for name in filter(lambda name: getattr(given, name), SETS):
        data = load_data(getattr(given, name), DataOptions.build(**SETS[name]))
        data = held_out(data) if given.held_out else data
        for epsilon in given.epsilons:
            results = [list(runs(data, SETS[name], mode, epsilon, given.runs, given.held_out)) for mode in given.modes]
            for key in (key for key in SCORES if results[0][0].get(key) is not None):
                cells = [summary(scores[key] / (100 if key == "mae" else 1) for scores in own) for own in results]
                print_row(name, f"{data.train.unit_count:,}", f"{epsilon:g}", SCORES[key], *cells)


if __name__ == "__main__":
    with console.quiet():
        main()
