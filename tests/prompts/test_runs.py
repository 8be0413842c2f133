"""Whole runs, as a user makes and uses them."""

import csv
import io
import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.prompts import CLASSES
from support.tiny_clip import write_tiny_clip

import hushtune
from hushtune.models.cache import list_entries
from hushtune.privacy.ledger import Ledger
from hushtune.reporting.prompts import write_report
from hushtune.runs.checkpoint import load_tensors
from hushtune.runs.release import find_weights

ROOT = Path(__file__).resolve().parents[2]


def simulate(colours, out, **options):
    return hushtune.simulate(colours / "images", out=out, **{"method": "dp-fpl", "epsilon": 8, "sites": 2} | options)


def pictures(colours):
    return sorted((colours / "images" / "test").glob("*/*.png"))


@pytest.fixture(scope="module", params=["clip", "siglip"])
def published(request, colours, tmp_path_factory):
    """A run, and its release alone in another place, with the model that it started from gone."""
    root = tmp_path_factory.mktemp("published")
    model = shutil.copytree(request.getfixturevalue(request.param), root / "secret-place")
    run = simulate(colours, root / "run", model=str(model), rounds=4, partition="classes", sites=3)
    shutil.rmtree(model)
    return run, shutil.move(root / "run" / "release", root / "bare")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dp-fpl"},
        {"method": "dp-fpl", "no_residual": True, "rank": 1, "prompt_length": 12},
        {"method": "dp-fpl", "clip_space": "prompt"},
        {"method": "promptfl"},
        {"method": "fedotp"},
        {"method": "fedotp", "no_transport": True},
        {"method": "fedpgp"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_each_method_learns_and_predicts_what_its_metrics_say(clip, colours, tmp_path, options):
    run = simulate(colours, tmp_path / "run", model=clip, epsilon=math.inf, rounds=16, **options)
    assert run.metrics["accuracy"] >= 0.9 > 0.6 > run.metrics["zero_shot_accuracy"]
    assert ("patch_zero_shot_accuracy" in run.metrics) == (options == {"method": "fedotp"})
    own, other = run.metrics["sites"]
    right = own["local_accuracy"] * own["test_images"] + own["neighbor_accuracy"] * other["test_images"]
    predicted = hushtune.load(run.path, site=own["name"]).predict(pictures(colours))
    assert sum(np.array(predicted) == [path.parent.name for path in pictures(colours)]) == round(right)


def test_a_disk_too_small_for_the_patches_is_refused_before_the_charge(clip, colours, tmp_path, monkeypatch):
    sizes = []
    simulate(colours, tmp_path / "dry", model=clip, method="fedotp", rounds=1, dry_run=True)
    assert not list_entries()
    with monkeypatch.context() as patch:
        patch.setattr("os.posix_fallocate", lambda _, offset, size: sizes.append(size), raising=False)
        simulate(colours, tmp_path / "roomy", model=clip, method="fedotp", rounds=1)
        cold, *used = sizes
        simulate(colours, tmp_path / "again", model=clip, method="fedotp", rounds=1)
    tried = sizes[1 + len(used)]
    assert cold == 2 * sum(used) and tried == sum(used)  # The first run also fills the cache.
    monkeypatch.setenv("HUSHTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.delattr("os.posix_fallocate", raising=False)  # As on macOS.
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=tried - 1))
    with pytest.raises(hushtune.HushtuneError, match=r"scratch file .* No space left"):
        simulate(colours, tmp_path / "run", model=clip, method="fedotp")
    assert not Ledger().begun


def test_without_the_residual_the_published_local_prompt_has_the_rank(clip, colours, tmp_path):
    ranks = {}
    for residual in (True, False):
        out = tmp_path / str(residual)
        simulate(colours, out, model=clip, rounds=4, shared_rounds=0, rank=1, no_residual=not residual, lr=0.1)
        own, shared = (
            load_tensors(out / "release" / f"{n}.safetensors")[0]["prompt"][0] for n in ("site-00", "global")
        )
        ranks[residual] = int(torch.linalg.matrix_rank(own - shared, atol=1e-6))
    assert ranks[False] == 1 < ranks[True]


def test_a_bare_release_verifies_predicts_and_names_no_path(published, colours, cli):
    run, release = published
    assert not [path for path in release.rglob("*") if path.is_file() and b"secret-place" in path.read_bytes()]
    assert cli("verify", release).status == 0
    assert not any(party["trusts_server"] for party in run.statement["parties"])
    outcome = cli("predict", release, colours / "images" / "test", "--site", "site-01")
    rows = list(csv.DictReader(io.StringIO(outcome.out)))
    assert len(rows) == 24 and {row["label"] for row in rows} <= set(CLASSES)
    assert "global prompt" in cli("predict", release, pictures(colours)[0]).err


def test_new_class_names_go_through_the_same_prompt(published, colours):
    release, images = published[1], pictures(colours)[::8]
    trained = hushtune.load(release, site="site-00").predict_proba(images)
    renamed = hushtune.load(release, site="site-00", classes=["red", "purple", "blue"])
    assert renamed.classes == ["red", "purple", "blue"]
    fresh = renamed.predict_proba(images)
    np.testing.assert_allclose(fresh[:, 0] / fresh[:, 2], trained[:, 2] / trained[:, 0], rtol=1e-3)
    with pytest.raises(hushtune.HushtuneError, match="too long"):
        hushtune.load(release, site="site-00", classes=["red", "very " * 30])


def test_the_manuals_plain_transformers_recipe_gives_the_same_probabilities(published, colours, tmp_path, monkeypatch):
    release, picture = published[1], pictures(colours)[0]
    manual = (ROOT / "docs" / "prompts.md").read_text(encoding="utf-8")
    recipe = re.search(r"### With plain `transformers`.*?```python\n(.*?)```", manual, re.S)[1]
    shutil.copytree(release, tmp_path / "release")
    shutil.copy(picture, tmp_path / "picture.png")
    monkeypatch.chdir(tmp_path)
    exec(recipe, names := {})
    ours = hushtune.load(release, site="site-00", classes=names["classes"]).predict_proba(picture)
    np.testing.assert_allclose(names["probabilities"].numpy(), ours, atol=1e-4)


def test_other_frozen_weights_are_refused(published, tmp_path):
    with pytest.raises(hushtune.HushtuneError, match="aren't those"):
        hushtune.load(published[1], site="site-00", model=write_tiny_clip(tmp_path / "other", seed=1))


def test_a_release_of_the_first_format_still_predicts():
    folder = ROOT / "tests" / "fixtures" / "prompts-1"
    wanted = json.loads((folder / "expected.json").read_text())
    model = hushtune.load(folder / "release", site="site-01", classes=wanted["classes"])
    np.testing.assert_allclose(model.predict_proba(folder / "picture.png"), wanted["probabilities"], rtol=1e-3)


@pytest.mark.parametrize(("accuracy", "says_so"), [(0.49, True), (0.5, False)])
def test_a_run_below_zero_shot_says_so(published, tmp_path, capsys, accuracy, says_so):
    run = published[0]
    metrics = run.metrics | {"accuracy": accuracy, "zero_shot_accuracy": 0.5}
    metrics["diagnostics"] = metrics["diagnostics"] | {"template": "<script>{}"}
    write_report(tmp_path / "report.html", metrics, run.statement)
    page = (tmp_path / "report.html").read_text()
    assert ("below zero-shot" in page) == ("below zero-shot" in capsys.readouterr().err) == says_so
    assert "<script>" not in page


def test_a_run_without_test_images_has_a_report(clip, colours, tmp_path):
    options = {"method": "dp-fpl", "model": clip, "epsilon": 8, "sites": 1, "rounds": 1, "image_size": 24}
    run = hushtune.simulate(
        colours / "train.csv", unit="patient", template="an image of", out=tmp_path / "r", **options
    )
    assert run.metrics["accuracy"] is None
    assert "no test images" in (run.path / "private" / "report.html").read_text()
    assert hushtune.load(find_weights(run.path)).predict(pictures(colours)[0])[0] in CLASSES


def test_mistakes_are_refused_before_any_budget_is_spent(clip, colours, tmp_path, cli):
    numbered, images = tmp_path / "numbered.npz", colours / "images"
    np.savez(numbered, images=np.arange(8 * 64, dtype=np.uint8).reshape(8, 8, 8), labels=np.arange(8) % 2)
    (tmp_path / "long.txt").write_text("cat\n" + "very " * 12 + "long")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    shutil.copytree(clip, tmp_path / "mute", ignore=shutil.ignore_patterns("token*"))
    mistakes = [
        ((images, "--model", "cnn"), "no text tower"),
        ((images, "--model", tmp_path / "vit"), "no text tower"),
        ((images, "--model", tmp_path / "mute"), "tokenizer"),
        ((numbered, "--model", clip), "--classes"),
        ((numbered, "--model", clip, "--classes", tmp_path / "long.txt"), "'very very .* is too long"),
        ((images, "--model", clip, "--rank", 5, "--prompt-length", 4), "--rank 5 is above"),
        ((images, "--model", clip, "--prompt-length", 1000), "no room"),
        ((images, "--model", clip, "--template", "{} shown"), "no words before"),
        ((images, "--model", clip, "--template", "a {name}"), "hold {} once"),
        ((images, "--model", clip, "--shared-rounds", 3, "--rounds", 3), "leaves none"),
    ]
    for arguments, cause in mistakes:
        outcome = cli(
            "simulate", *arguments, "--method", "dp-fpl", "--sites", 2, "--epsilon", 3, "--out", tmp_path / "r"
        )
        assert outcome.status == 2 and re.search(cause, outcome.err), outcome.err
        assert not (tmp_path / "r").exists() and not Ledger(None).entries()
