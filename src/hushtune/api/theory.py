"""``hushtune.langevin``."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hushtune.errors import RunError
from hushtune.options.langevin import LangevinOptions
from hushtune.reporting.langevin import write_langevin_page
from hushtune.support import console
from hushtune.support.files import make_private_folder, read_json, write_json
from hushtune.theory.assumptions import check_assumptions
from hushtune.theory.feature_file import read_features
from hushtune.theory.studies import run_studies

FORMAT = 1
RESULTS_FILE, PAGE_FILE = "langevin.json", "langevin.html"


@dataclass(frozen=True)
class LangevinRun:
    path: Path
    results: dict[str, Any]  # The contents of langevin.json.

    @property
    def page(self) -> Path:
        return self.path / PAGE_FILE


def langevin(*, config: str | os.PathLike[str] | None = None, **keywords: Any) -> LangevinRun:
    """Simulate the theory of private fine-tuning on made-up data, or check its assumptions on ``features``.

    Args:
        config: A TOML file of options, which keywords override.
        **keywords: The flags of ``hushtune langevin``, which docs/options.md lists. ``out`` is required.

    Returns:
        The ``results``, and the path of a ``page`` that draws them.

    Example:
        >>> hushtune.langevin(out="theory", studies=["frequency"]).results["studies"]
    """
    options = LangevinOptions.build(config, **keywords)
    out = options.out.expanduser()
    features = None if options.features is None else read_features(options.features, options.labels)
    _claim(out, private=features is not None)
    if features is None:
        settings = options.model_dump(mode="json", exclude={"out", "features", "labels"})
        results = {"kind": "simulation", "options": settings, **run_studies(options)}
    else:
        results = {"kind": "check", "assumptions": check_assumptions(features)}
    write_json(out / RESULTS_FILE, {"format": FORMAT, **results})
    run = LangevinRun(out, read_json(out / RESULTS_FILE))
    write_langevin_page(run.page, run.results)
    for problem in run.results["assumptions"]["problems"]:
        console.warn(problem)
    return run


def _claim(out: Path, private: bool) -> None:
    """Find out now, and not after the simulation, whether the results have a place."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise RunError(f"{out} is already in use, and nothing was changed. Give --out a new folder.")
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"Can't create {out}: {error.strerror}. Give --out a folder you can write to.") from error
    if private:
        make_private_folder(out)
