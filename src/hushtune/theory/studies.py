"""Run the chosen studies."""

from collections.abc import Callable
from typing import Any

from hushtune.options.langevin import LangevinOptions, Study
from hushtune.support import console
from hushtune.theory import distortion, losses
from hushtune.theory.assumptions import Features, check_assumptions
from hushtune.theory.guarantee import guarantee
from hushtune.theory.synthetic import Setting

# Those likeliest to meet an unstable step size come first, so that a refusal comes early.
_STUDIES: dict[Study, Callable[[Setting], dict[str, Any]]] = {
    "error": losses.error_study,
    "alignment": distortion.alignment_study,
    "duration": distortion.duration_study,
    "frequency": distortion.frequency_study,
    "probing": distortion.probing_study,
    "loss": losses.loss_study,
    "share": losses.share_study,
}


def run_studies(options: LangevinOptions) -> dict[str, Any]:
    setting = Setting(options)
    problem = setting.problem()
    results: dict[str, Any] = {
        "assumptions": check_assumptions(Features(problem.inputs, problem.labels, problem.weights)),
        "guarantees": [
            guarantee(setting.dynamics(sigma=sigma, max_grad_norm=options.max_grad_norm), options.delta)
            for sigma in sorted({options.sigma, *options.sigmas})
        ],
        "studies": {},
    }
    chosen = [name for name in _STUDIES if name in options.studies]
    with console.progress("Simulating", len(chosen)) as advance:
        for name in chosen:
            advance(0, f"({name})")
            results["studies"][name] = _STUDIES[name](setting)
            advance()
    return results
