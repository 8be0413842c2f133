import csv
import json
import math
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hushtune
from hushtune.reporting.comparison import paired_difference


@pytest.fixture
def write_run(tmp_path):
    """A finished run's files, with scores that the test chooses."""

    def write(method, epsilon, seed, accuracy, sites=(), data="same", dataset="scans", **options):
        path = tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*"))))
        private = math.isfinite(epsilon)
        options |= {"method": method, "epsilon": epsilon if private else None, "seed": seed}
        record = {"format": 1, "id": path.name, "command": "simulate", "dataset": dataset, "options": options}
        sites = [{"name": f"s{n}", "accuracy": a, "loss": loss} for n, (a, loss) in enumerate(sites)]
        statement = {"guarantee": private, "parties": [{"epsilon": options["epsilon"], "delta": 1e-5}]}
        files = {
            "private/run.json": record | {"fingerprints": {"data": data, "sites": str(seed)}},
            "private/metrics.json": {"format": 1, "accuracy": accuracy, "sites": sites},
            "release/privacy.json" if private else "private/model/privacy.json": statement,
        }
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(json.dumps(content))
        return path

    return write


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 1000)), min_size=2, max_size=9))
def test_the_interval_is_that_of_the_paired_t_test(pairs):
    gaps = [a - b for a, b in pairs]
    found = paired_difference(gaps)
    wanted = stats.ttest_rel(*zip(*pairs, strict=True)).confidence_interval() if len(set(gaps)) > 1 else gaps[:2]
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(wanted), abs=1e-6)


def test_every_format_has_the_figures_and_says_that_it_is_private(write_run, tmp_path, cli):
    runs = [write_run("fedavg", 1, seed, score) for seed, score in enumerate([0.5, 0.6, 0.7])]
    runs += [write_run("local", 1, seed, score) for seed, score in [(2, 0.73), (0, 0.51), (1, 0.62), (9, 0.1)]]
    runs += [write_run("local", math.inf, 0, 0.9), runs[0]]
    out = tmp_path / "report"
    result = cli("report", *runs, "--out", out)
    assert result.status == 0
    for text in (result.out, (out / "report.md").read_text("utf-8"), (out / "report.html").read_text("utf-8")):
        for wanted in ("60.0 ± 10.0 (3)", "90.0 (1)", "+2.0 [-0.5, +4.5] (3)", "is private", "7 separate plans"):
            assert wanted in text
    [difference] = read_csv(out / "differences.csv")
    assert (difference["row"], difference["baseline"], difference["notice"]) == ("local", "fedavg", "private")
    assert float(difference["high"]) == pytest.approx(0.02 + 4.3027 * 0.01 / math.sqrt(3), rel=1e-4)
    summary = [(row["row"], float(row["epsilon"]), row["runs"]) for row in read_csv(out / "summary.csv")]
    assert summary == [("fedavg", 1, "3"), ("local", 1, "4"), ("local", math.inf, "1")]
    assert len(read_csv(out / "runs.csv")) == 8
    assert (out / "plot-1-accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert stat.S_IMODE(out.stat().st_mode) == 0o700
    assert "-2.0 [-4.5, +0.5] (3)" in cli("report", *runs, "--baseline", "local").out
    assert "one of: 'fedavg'; 'local'" in cli("report", *runs, "--baseline", "oracle").err


def test_repeats_of_a_seed_are_one_pair(write_run):
    runs = [write_run("fedavg", 1, 0, 0.5), write_run("local", 1, 0, 0.6), write_run("local", 1, 0, 0.8)]
    assert "+20.0 (1)" in hushtune.report(runs).markdown()


def test_fairness_is_measured_against_the_twin_of_the_same_row_and_seed(write_run):
    runs = [
        write_run("local", 1, 0, 0.7, [(0.8, 0.5), (0.6, 1.5), (None, None)]),
        write_run("local", math.inf, 0, 0.9, [(0.85, 0.3), (0.95, 0.4), (0.1, 9)]),
        write_run("local", 1, 1, 0.7, [(0.1, 5), (0.9, 1)]),
        write_run("fedavg", 1, 0, 0.7, [(0.1, 5), (0.9, 1)]),
    ]
    found = [(row["metric"], row["row"], row["runs"], row["mean"]) for row in hushtune.report(runs).summary]
    assert [line for line in found if line[0] != "accuracy"] == [
        ("f_acc", "local", 1, pytest.approx(0.35 - 0.05)),
        ("f_loss", "local", 1, pytest.approx(1.1 - 0.2)),
    ]


def test_unlike_runs_are_never_pooled(write_run):
    runs = [
        write_run("local", 1, 0, 0.1),
        write_run("local", 1, 1, 0.2, lr=0.5),
        write_run("local", 1, 2, 0.3, partition="classes"),
        write_run("local", 1, 3, 0.4, data="other"),
    ]
    summary = hushtune.report(runs).summary
    assert [(row["row"], row["runs"]) for row in summary] == [("local", 1), ("local, lr=0.5", 1), *[("local", 1)] * 2]
    assert len({row["task"] for row in summary}) == 3


def test_an_option_that_follows_epsilon_keeps_one_curve(write_run):
    runs = [write_run("local", epsilon, 0, 0.5, lr=epsilon / 10) for epsilon in (1, 3)]
    assert {row["row"] for row in hushtune.report(runs).summary} == {"local, lr by epsilon"}


def test_text_stays_text(write_run, tmp_path):
    runs = [write_run("=1+1", 1, 0, 0.5, dataset="<script>", template=text) for text in ("a|b\n<i>", r"$\bad{$")]
    out = hushtune.report(runs, tmp_path / "report").path
    page, markdown = (out / "report.html").read_text("utf-8"), (out / "report.md").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page
    assert r"\<script\>" in markdown and r"a\|b \<i\>" in markdown
    assert read_csv(out / "summary.csv")[0]["row"].startswith("'=1+1")


def test_a_report_replaces_only_a_report(write_run, tmp_path, cli):
    scored, unscored, out = write_run("local", 1, 0, 0.5), write_run("local", 1, 0, None), tmp_path / "report"
    hushtune.report(scored, out)
    assert "no test data" in cli("report", unscored, "--out", out).out
    assert not list(out.glob("*.png")) and not read_csv(out / "summary.csv")
    assert "holds no earlier report" in cli("report", scored, "--out", unscored).err


def test_what_is_no_finished_run_is_refused(write_run, tmp_path, cli):
    run, damaged = write_run("local", 1, 0, 0.5), write_run("local", 1, 0, 0.5)
    (damaged / "private" / "run.json").write_text('{"format": 1}')
    bare = (run / "release").rename(tmp_path / "bare")
    for path, message in [
        (bare, "neither"),
        (tmp_path / "no", "neither"),
        (run, "hasn't finished"),
        (damaged, "no run"),
    ]:
        result = cli("report", path)
        assert result.status == 2 and message in result.err
