"""How often an audit refutes a claim that is true. It must be 5% at most.

python benchmarks/audit_validity.py
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from scipy import special

import hushtune
from hushtune.auditing import bounds, roc
from hushtune.privacy.calibration import Request, make_plan
from hushtune.support import console

CANARIES = 2000
Trial = Callable[[int], bool]


def randomised_response(seed: int) -> bool:
    """The worst case: every guess is right with exactly the largest chance that epsilon 1 allows."""
    generator = np.random.default_rng(seed)
    coins = generator.random(CANARIES) < 0.5
    answers = coins ^ (generator.random(CANARIES) > special.expit(1))
    scores = np.zeros(2 * CANARIES)  # As many silent canaries again keep the median between the two answers.
    scores[:CANARIES] = np.where(answers, 1, -1)
    results = bounds.tally(scores, np.concatenate([coins, generator.random(CANARIES) < 0.5]))
    return bounds.refutes(results, 1.0, 1e-9, bounds.pair_curve(1.0, 1e-9), bounds.SIGNIFICANCE)


def gaussian(batch_size: int | None) -> Trial:
    plan = make_plan([Request("steps", 10, batch_size)], CANARIES, 4.0)
    rate, noise = plan["steps"].sample_rate, plan["steps"].noise_multiplier
    curve = bounds.profile_curve(*roc.promises([plan]))

    def trial(seed: int) -> bool:
        generator = np.random.default_rng(seed)
        coins = generator.random(CANARIES) < 0.5
        seen = coins * (generator.random((10, CANARIES)) < rate) + noise * generator.normal(size=(10, CANARIES))
        scores = np.log(1 - rate + rate * np.exp((seen - 0.5) / noise**2)).sum(0)
        return bounds.refutes(bounds.tally(scores, coins), plan.epsilon, plan.delta, curve, bounds.SIGNIFICANCE)

    return trial


def whole_audit(seed: int) -> bool:
    """The real probe, on 128 random pictures."""
    torch.manual_seed(seed)
    data = torch.utils.data.TensorDataset(torch.rand(128, 3, 8, 8), torch.arange(128) % 4)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
    with tempfile.TemporaryDirectory() as folder, console.quiet():
        places = {"out": Path(folder, "audit"), "ledger": Path(folder, "ledger.sqlite")}
        sizes = {"epochs": 5, "gradient_canaries": 1500}
        return hushtune.audit(data, model=model, epsilon=1, tune="lp", **sizes, **places).refuted


def trials(simulated: int, whole: int) -> Iterator[tuple[str, Trial, int]]:
    yield "randomised response, epsilon 1", randomised_response, simulated
    yield "Gaussian, full batches, epsilon 4", gaussian(None), simulated
    yield "Gaussian, sample rate 0.1, epsilon 4", gaussian(CANARIES // 10), simulated
    yield "`hushtune.audit` of a small probe, epsilon 1", whole_audit, whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulated", type=int, default=2000)
    parser.add_argument("--whole", type=int, default=100)
    arguments = parser.parse_args()
    print("| correct mechanism | audits | refuted |\n|---|---|---|")
    for title, trial, count in trials(arguments.simulated, arguments.whole):
        print(f"| {title} | {count:,} | {sum(map(trial, range(count))) / count:.1%} |", flush=True)


if __name__ == "__main__":
    main()
