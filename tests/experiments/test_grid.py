import math
from pathlib import Path

import pytest

from hushtune.errors import OptionError
from hushtune.options.sweep import read_assignments, read_grid

SHIPPED = sorted((Path(__file__).parents[2] / "sweeps").glob("*.toml"))


def runs(overrides=None, **table):
    return read_grid({"command": "simulate", **table}, Path("out"), overrides or {}).runs


def test_a_sweep_is_the_union_of_its_grids_seed_by_seed():
    found = runs(
        options={"batch-size": 7, "rounds": 2},
        grid=[
            {"method": ["fedavg", "local"], "epsilon": 1, "seed": [1, 0]},
            {"method": "local", "epsilon": [1.0, math.inf]},
            {"method": "ifca", "epsilon": 1, "rounds": 5},
        ],
    )
    assert [(run.method, run.epsilon, run.seed, run.rounds) for run in found] == [
        ("fedavg", 1, 0, 2),
        ("local", 1, 0, 2),
        ("local", math.inf, 0, 2),
        ("ifca", 1, 0, 5),
        ("fedavg", 1, 1, 2),
        ("local", 1, 1, 2),
    ]
    assert {run.batch_size for run in found} == {7}


def test_assignments_replace_options_and_axes():
    overrides = read_assignments(["epsilon=[2, inf]", "Local-Epochs = 3", "partition=flip:1,2", "method=local"])
    found = runs(overrides, options={"local_epochs": 9}, grid={"epsilon": [1, 3, 8], "method": ["ifca", "fedavg"]})
    assert [(run.epsilon, run.local_epochs, run.partition, run.method) for run in found] == [
        (2, 3, "flip:1,2", "local"),
        (math.inf, 3, "flip:1,2", "local"),
    ]


@pytest.mark.parametrize("text", ["rounds", "=2", "rounds=", "method=[local, fedavg]", "out=elsewhere", "dry-run=true"])
def test_a_bad_assignment_is_refused(text):
    with pytest.raises(OptionError, match="--set"):
        read_assignments([text])


def test_paths_start_at_the_file(tmp_path):
    file = tmp_path / "grid.toml"
    file.write_text("command = 'finetune'\ndata = 'images'\n[options]\ntest = 'held'\nepsilon = 1", encoding="utf-16")
    grid = read_grid(file, Path("out"), {"classes": "names.txt"})
    [run] = grid.runs
    assert (grid.data, run.test, run.classes) == (tmp_path / "images", tmp_path / "held", Path("names.txt"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"command": "audit"}, "must say what it runs"),
        ({"command": ["finetune"]}, "must say what it runs"),
        ({"epsilon": 1}, r"under \[options\]"),
        ({"data": ["a", "b"]}, "one path"),
        ({"options": {"epsilon": [1, 2]}}, r"Move it to \[grid\]"),
        ({"options": 3}, "must be a table"),
        ({"grid": [1, 2]}, "must be a table"),
        ({"grid": {"epsilon": []}}, "empty list"),
        ({"grid": {"epsilon": [1, -1]}}, "at epsilon=-1: --epsilon can't be"),
        ({"grid": {"epsilon": 1, "seeds": [0, 1]}}, "Did you mean 'seed'"),
        ({"grid": {"seed": [0, 1]}}, "--epsilon is required"),
        ({"grid": {"epsilon": 1, "out": "here"}}, "'out' is no option of a run"),
        ({"grid": {"epsilon": 1, "batch-size": 1, "batch_size": 2}}, "twice"),
        ({"grid": {"epsilon": 1, "unit": ["patient", "study"]}}, "differ in 'unit'"),
        ({"grid": [{"epsilon": 1, "dataset": "a"}, {"epsilon": 2}]}, "differ in 'dataset'"),
        ({"grid": dict.fromkeys(["epsilon", "seed", "rounds", "sites"], range(1, 1001))}, "the limit is"),
    ],
)
def test_a_bad_sweep_is_refused(table, message):
    with pytest.raises(OptionError, match=message):
        runs(**table)


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_shipped_sweeps_are_valid(file):
    assert len(read_grid(file, Path("out"), {}).runs) > 1
