"""``hushtune predict`` and ``hushtune evaluate``."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hushtune.cli.flags import DataArgument, JsonFlag, RunArgument, SiteOption, with_flags
from hushtune.cli.output import print_table
from hushtune.options.data import DataOptions
from hushtune.options.prediction import EvaluateOptions, PredictOptions


@with_flags(PredictOptions)
def predict(
    run: RunArgument,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Folders are searched in full.")],
    site: SiteOption = None,
    **keywords: Any,
) -> None:
    """Classify images, and print CSV: path, label, probability."""
    options = PredictOptions.build(**keywords)
    from hushtune.data import find_images
    from hushtune.data.classes import read_class_file
    from hushtune.inference import load
    from hushtune.support.files import write_csv

    paths = find_images(images)
    names = read_class_file(options.classes, DataOptions.build()) if options.classes else None
    predictor = load(run, site, classes=names, model=options.model, device=options.device)
    rows = zip(paths, predictor.predict_proba(paths), strict=True)
    answers = [(str(path), predictor.classes[row.argmax()], round(float(row.max()), 6)) for path, row in rows]
    write_csv(sys.stdout, [("path", "label", "probability"), *answers])


@with_flags(EvaluateOptions, omit={"unit"})
def evaluate(
    run: RunArgument, data: DataArgument, site: SiteOption = None, as_json: JsonFlag = False, **keywords: Any
) -> None:
    """Score a model on DATA, or on its test split if it has one. On private images the score is private."""
    options = EvaluateOptions.build(**keywords)
    from hushtune.data import load_labelled
    from hushtune.inference import load
    from hushtune.support.files import to_json

    predictor = load(run, site, model=options.model, device=options.device)
    scores = predictor.evaluate(load_labelled(data, predictor.classes, options))
    if as_json:
        print(to_json(scores), end="")
        return
    held = {name: row for name, row in scores["classes"].items() if row["images"]}
    print_table(("class", "images", "accuracy"), ((n, r["images"], f"{r['accuracy']:.1%}") for n, r in held.items()))
    print(f"\nAccuracy: {scores['accuracy']:.1%} of {scores['images']:,} images")
    print(f"With every class weighted alike: {scores['balanced_accuracy']:.1%}")


def register(app: typer.Typer) -> None:
    for command in (predict, evaluate):
        app.command(rich_help_panel="Use a model")(command)
