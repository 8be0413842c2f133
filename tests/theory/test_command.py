import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

import hushtune
from hushtune.options.langevin import STUDIES
from hushtune.reporting.langevin import findings, write_langevin_page
from hushtune.theory.diffusion import Dynamics
from hushtune.theory.guarantee import guarantee

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = ("--paths", 50, "--time", 1, "--studies", "error")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hushtune.langevin(out=tmp_path_factory.mktemp("langevin"), paths=50, time=1, sigmas=[0.2, 0.1])


def test_a_run_writes_its_results_and_one_self_contained_page(run):
    assert sorted(path.name for path in run.path.iterdir()) == ["langevin.html", "langevin.json"]
    stored = json.loads((run.path / "langevin.json").read_text(), parse_constant=pytest.fail)
    assert stored == run.results and stored["format"] == 1
    assert set(stored["studies"]) == set(STUDIES) and stored["assumptions"]["holds"]
    sources = re.findall(r'(?:src|href)="(.{10})', run.page.read_text())
    assert len(sources) == 19 and set(sources) == {"data:image"}


def test_the_command_repeats_the_function_whichever_studies_run(run, cli, tmp_path):
    outcome = cli("langevin", "--out", tmp_path, *QUICK, "--sigmas", "0.1, 0.2", "--json")
    assert json.loads(outcome.out)["studies"] == {"error": run.results["studies"]["error"]}


def test_two_phases_beat_either_alone(tmp_path):
    run = hushtune.langevin(out=tmp_path, studies="share", paths=200, sigmas=0.05, step_size=0.1)
    study = run.results["studies"]["share"]
    (row,) = study["rows"]
    assert (study["shares"][0], study["shares"][-1]) == (0, 1)
    assert 2 * min(row["mean"]) < min(row["mean"][0], row["mean"][-1])


@pytest.mark.parametrize("step_size", [0.5, 0.01])
@pytest.mark.parametrize("sigma", [0.05, 0.4, 5])
def test_the_guarantee_is_that_of_one_gaussian_whatever_the_step(sigma, step_size):
    stated = guarantee(Dynamics(sigma, 20, step_size, max_grad_norm=0.1), 1e-5)
    slope = 0.1**2 * 20 / (4 * sigma**2)
    shift = math.sqrt(2 * slope)

    def excess_delta(epsilon):
        tails = stats.norm.cdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
        return tails[0] - math.exp(epsilon) * tails[1] - 1e-5

    assert stated["renyi_slope"] == pytest.approx(slope)
    assert stated["epsilon"] == pytest.approx(optimize.brentq(excess_delta, 0, 200), rel=1e-4)


def test_an_unstable_step_size_is_refused_with_one_that_works(cli, tmp_path):
    arguments = ("langevin", "--out", tmp_path, "--paths", 200, "--time", 5, "--studies", "alignment")
    outcome = cli(*arguments, "--step-size", 0.5)
    assert outcome.status == 2 and "unstable at a step size of 0.5" in outcome.err
    assert not list(tmp_path.iterdir())
    assert cli(*arguments, "--step-size", re.search(r"--step-size ([\d.]+)", outcome.err)[1]).status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--mu", 0), "assumes it is positive"),
        (("--mu", 0.05, "--dimension", 2, "--examples", 40), "Raise --mu or --dimension"),
        (("--studies", "share", "--sigmas", 30), "can't hold back noise"),
        (("--sigmas", 1000), "overflowed"),
        (("--step-size", 50), "too large for --time"),
        (("--step-size", 1e-9), "Raise the step size"),
        (("--paths", 10**9), "Lower --paths"),
        (("--sigmas", "0.1,nan"), "--sigmas can't be"),
        (("--studies", "everything"), "--studies can't be"),
        (("--labels", "labels.npy"), "goes with --features"),
        (("--features", "absent.npz"), "Check the path"),
    ],
)
def test_mistakes_get_a_remedy(cli, tmp_path, arguments, message):
    outcome = cli("langevin", "--out", tmp_path, *arguments)
    assert outcome.status == 2 and message in outcome.err


def test_a_folder_in_use_is_left_alone(cli, tmp_path):
    (tmp_path / "langevin.json").write_text("mine")
    for out in (tmp_path, tmp_path / "langevin.json", tmp_path / "langevin.json" / "below"):
        outcome = cli("langevin", "--out", out, *QUICK)
        assert outcome.status == 2 and "Give --out" in outcome.err
    assert (tmp_path / "langevin.json").read_text() == "mine"


def test_features_that_break_the_assumptions_get_a_warning_and_a_private_page(cli, tmp_path):
    np.savez(tmp_path / "f.npz", features=[[1, 0], [2, 0], [1, 1]], labels=["<script>", "<script>", "b"])
    outcome = cli("langevin", "--features", tmp_path / "f.npz", "--out", tmp_path / "check")
    assert outcome.status == 0 and "mu = -0.707" in outcome.out
    assert "in 2 of 3 pairs" in outcome.err and "rows 0 and 2" in outcome.err
    page = (tmp_path / "check" / "langevin.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "This page is private" in page
    assert (tmp_path / "check").stat().st_mode & 0o777 == 0o700


def test_stored_results_of_format_1_can_still_be_drawn(tmp_path):
    results = json.loads((FIXTURES / "langevin-1.json").read_text())
    write_langevin_page(tmp_path / "page.html", results)
    assert "How long distortion lasts" in (tmp_path / "page.html").read_text()
    assert len(findings(results)) == 5
