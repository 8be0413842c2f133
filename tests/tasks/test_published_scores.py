"""``evaluate --epsilon``, from a run to a folder that verifies."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.clinic import TASKS, write_clinic
from torch import nn

import hushtune
from hushtune.api.publishing import assess_apart
from hushtune.data import load_labelled
from hushtune.errors import BudgetError, DataError, OptionError, RunError
from hushtune.inference import Predictor
from hushtune.models.features import Inputs
from hushtune.models.preprocess import Preprocess
from hushtune.options.data import DataOptions
from hushtune.privacy import mechanism
from hushtune.privacy.accounts import Cap
from hushtune.privacy.ledger import Ledger
from hushtune.runs.score_files import is_scores, verify_scores
from hushtune.support.rounding import rounded_up
from hushtune.tasks import make_task

pytestmark = pytest.mark.usefixtures("blank_figures")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "scores-1"


@pytest.fixture(scope="module")
def runs(clinic, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    usual = {"model": tiny_model, "unit": "patient", "test_share": 0.25, "epsilon": 50, "tune": "lp"}
    usual |= {"dataset": "clinic", "ledger": folder / "ledger.sqlite"}
    return {task: hushtune.finetune(clinic, out=folder / task, **usual, **own).path for task, own in TASKS.items()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "scores"


@pytest.mark.parametrize("task", TASKS)
def test_scores_are_written_charged_to_the_runs_account_and_verify(task, runs, clinic, out, cli):
    flags = [] if task == "regression" else ["--balanced", "--sensitivity", 0.9]
    result = cli("evaluate", runs[task], clinic, "--epsilon", 200, "--out", out, "--per-unit", *flags)
    assert result.status == 0 and "Epsilon 199." in result.out, result.err
    scores, exact = json.loads((out / "scores.json").read_text()), hushtune.evaluate(runs[task], clinic)
    statement, key = scores["statement"], "mae" if task == "regression" else "auroc"
    assert scores[key] == pytest.approx(exact[key], abs=30 if key == "mae" else 0.2)
    assert is_scores(out) and not is_scores(runs[task]) and verify_scores(out) == (statement, [])
    assert statement["weights_sha256"] == hushtune.verify(runs[task]).statement["weights_sha256"]
    assert statement["unit_column"] == "patient" and statement["parties"][0]["units"] == exact["units"]
    both = sum(own["parties"][0]["epsilon"] for own in (statement, scores["model"]["statement"]))
    assert f"both budgets together: epsilon {rounded_up(both)}, delta 2e-05" in " ".join(statement["limits"])
    entry = Ledger(runs[task].parent / "ledger.sqlite").entries()[-1]
    assert (entry.kind, entry.dataset, entry.epsilon) == ("scores", "clinic", statement["parties"][0]["epsilon"])
    for path in out.iterdir():
        assert not re.search(rf'"(images|support|confusion|loss)"|{clinic.parent}|\.sqlite', path.read_text())
    assert re.findall(r"^## (.*)", (out / "README.md").read_text(), re.MULTILINE)[:8] == [
        "Epsilon and delta",
        "The unit",
        "Who is trusted",
        "What is public",
        "What else has been released from this data",
        "What is not covered",
        "Published scores",
        "How to check it",
    ]


def test_the_card_with_scores_may_replace_the_releases_own(runs, clinic, out, tmp_path):
    release = shutil.copytree(runs["single"] / "release", tmp_path / "release")
    scores = hushtune.evaluate(release, clinic, label_column="grade", test_share=0.25, epsilon=1, out=out)
    assert scores == json.loads((out / "scores.json").read_text())
    assert [entry.dataset for entry in Ledger().entries()] == [str(clinic.resolve())]
    shutil.copy(out / "README.md", release)
    assert "Copy their scores.json" in hushtune.verify(release).problems[0]
    shutil.copy(out / "scores.json", release)
    assert hushtune.verify(release)
    again = hushtune.evaluate(release, clinic, label_column="grade", test_share=0.25, epsilon=2, out=tmp_path / "b")
    assert again["auroc"] != scores["auroc"] and not verify_scores(tmp_path / "b")[1]


def test_the_charge_comes_before_the_noise_and_a_cap_holds(runs, clinic, out, monkeypatch):
    def add_noise(*_):
        assert len(Ledger().entries()) == 1
        raise KeyboardInterrupt

    monkeypatch.setattr(mechanism, "add_noise_", add_noise)
    Ledger().set_cap("clinic", Cap(1.5, 1e-5))
    with pytest.raises(KeyboardInterrupt):
        hushtune.evaluate(runs["single"], clinic, epsilon=1, out=out, ledger=Ledger().path)
    with pytest.raises(BudgetError, match="cap"):
        hushtune.evaluate(runs["single"], clinic, epsilon=1, out=out / "more", ledger=Ledger().path)
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"out": None}, OptionError, "needs --out"),
        ({"epsilon": None}, OptionError, "Add --epsilon"),
        ({"epsilon": float("inf")}, OptionError, "--epsilon"),
        ({"epsilon": 1e-12}, OptionError, "--epsilon can't"),
        ({"delta": 0.5}, OptionError, "1/N"),
        ({"by": "sex"}, OptionError, "private text"),
        ({"test_share": 0.5}, DataError, "trained on some"),
        ({"out": Path(__file__).parent}, RunError, "not an empty folder"),
        ({"out": Path(__file__) / "below"}, RunError, "Can't write"),
    ],
)
def test_a_refusal_costs_nothing(keywords, error, words, runs, clinic, out):
    with pytest.raises(error, match=words):
        hushtune.evaluate(runs["single"], clinic, **{"epsilon": 1, "out": out, "ledger": Ledger().path} | keywords)
    assert not Ledger().entries() and not out.exists()


def test_training_units_are_refused_in_a_copy_and_in_a_test_split(runs, clinic, tiny_model, out, tmp_path):
    copy = shutil.copytree(clinic.parent, tmp_path / "copy") / clinic.name
    with pytest.raises(DataError, match="trained on some of these images"):
        hushtune.evaluate(runs["single"], copy, label_column="grade", epsilon=1, out=out)
    header, *rows = copy.read_text().splitlines()
    copy.write_text("\n".join([f"{header},split", *(f"{row},{'test' if '-1.' in row else 'train'}" for row in rows)]))
    run = hushtune.finetune(
        copy, model=tiny_model, tune="lp", unit="patient", label_column="grade", epsilon=8, out=tmp_path / "run"
    )
    with pytest.raises(DataError, match="values of 'patient'"):
        hushtune.evaluate(run.path, copy, epsilon=1, out=out)


def test_other_data_has_its_own_account_and_needs_the_unit(runs, out, tmp_path, capsys):
    other = write_clinic(tmp_path / "other", 40, seed=1)
    hushtune.evaluate(runs["single"], other, label_column="grade", epsilon=1, out=out, ledger=Ledger().path)
    assert "in the run's training data too" in capsys.readouterr().err
    assert [entry.dataset for entry in Ledger().entries()] == [str(other.resolve())]
    other.write_text(other.read_text().replace("patient", "who"))
    with pytest.raises(DataError, match="patient"):
        hushtune.evaluate(runs["single"], other, label_column="grade", epsilon=1, out=tmp_path / "more")


def test_a_seed_or_a_doubtful_model_gives_no_guarantee(runs, clinic, tiny_model, out, tmp_path):
    scores = hushtune.evaluate(runs["single"], clinic, epsilon=1, out=out, insecure_noise_seed=1)
    assert not scores["statement"]["guarantee"] and scores["statement"]["parties"][0]["epsilon"] is None
    assert (out / "README.md").read_text().startswith("# Not private")
    with pytest.raises(RunError, match="no guarantee"):
        verify_scores(out)
    run = hushtune.finetune(
        clinic, model=tiny_model, tune="lp", label_column="grade", epsilon=float("inf"), out=tmp_path / "open"
    )
    with pytest.raises(RunError, match="no guarantee"):
        hushtune.evaluate(run.path, clinic, epsilon=1, out=tmp_path / "more")
    release = shutil.copytree(runs["single"] / "release", tmp_path / "release")
    shutil.copy(run.path / "private/model/model.safetensors", release)
    with pytest.raises(RunError, match=r"model\.safetensors"):
        hushtune.evaluate(release, clinic, epsilon=1, out=tmp_path / "more")


def test_a_module_carries_nothing_from_one_unit_to_another(clinic):
    class Gossip(nn.Module):
        heard = 0.0

        def forward(self, pixels):
            self.heard = self.heard + pixels.mean()
            return pixels.mean((2, 3))[:, :2] * self.heard

    task, options = make_task("single", ["rare", "usual"]), DataOptions.build(label_column="grade", unit="patient")
    predictor = Predictor(Gossip(), Inputs(Preprocess(8, 8)), task, torch.device("cpu"))
    images = load_labelled(clinic, task.classes, options)
    together, alone = (assess_apart(predictor, images.subset(range(first, 12)), True) for first in (0, 3))
    assert (together.predictions[3:] == alone.predictions).all()


def test_stored_scores_verify():
    assert verify_scores(FIXTURE)[1] == verify_scores(FIXTURE / "scores.json")[1] == []


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "words"),
    [
        ("scores.json", r'"auroc": [\d.]+', '"auroc": 0.999', "hash"),
        ("scores.json", r'"noise_multiplier": [\d.]+', '"noise_multiplier": 0.1', "mechanisms give"),
        ("scores.json", r'"intervals"', '"other"', "damaged"),
        ("scores.json", r"(?s).{99}$", "", "not valid JSON"),
        ("README.md", r"classes \| [\d.]+", "classes | 0.999", "should say"),
        ("README.md", r"' \| [\d.]+ \|", "' | 0.1 |", "should say"),
        ("README.md", r"Epsilon [\d.]+", "Epsilon 0.1", "should say"),
        ("README.md", r"- The budget of the scores.*", "", "should say"),
        ("metrics.json", "", "{}", "not in the statement"),
    ],
)
def test_edits_are_found(name, pattern, replacement, words, out):
    (path := shutil.copytree(FIXTURE, out) / name).touch()
    path.write_text(re.sub(pattern, replacement, path.read_text("utf-8")), "utf-8")
    assert words in " ".join(hushtune.verify(out).problems)
