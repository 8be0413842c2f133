"""What format 1 stored must open in every later version. Never regenerate these fixtures: add new ones."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import hushtune
from hushtune.privacy.ledger import Cap, Ledger
from hushtune.runs.checkpoint import load_state, save_state


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "finetune-1", tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


def test_a_release_verifies_and_predicts_as_it_did(stored):
    assert hushtune.verify("release")
    expected = json.loads(Path("expected.json").read_text())
    assert hushtune.load("release").predict_proba(["picture.png"])[0] == pytest.approx(expected, abs=1e-4)


def test_an_interrupted_run_resumes_on_its_ledger(stored):
    ledger, record = Ledger("ledger.sqlite"), Path("interrupted/private/run.json")
    record.write_text(record.read_text().replace('"LEDGER"', json.dumps(str(ledger.path))))
    options = {"model": "model", "epsilon": 8, "tune": "lp-lora", "lora_rank": 1, "batch_size": 15}
    run = hushtune.finetune(
        "data.npz", out="interrupted", dataset="colours", ledger=ledger.path, resume=True, **options
    )
    assert hushtune.verify(run.path)
    assert ledger.caps() == {"colours": Cap(30, 1e-5)}
    assert [entry.epsilon for entry in ledger.entries()] == pytest.approx([8, 8], rel=0.01)


def test_a_checkpoint_keeps_nested_state(tmp_path):
    shared = torch.arange(6.0)
    state = {"a": [shared, shared, shared[2:]], 3: (None, -math.inf, "text"), "tensor": {"dict": 1}}
    save_state(tmp_path / "state", state)
    loaded = load_state(tmp_path / "state")
    torch.testing.assert_close(loaded.pop("a"), state.pop("a"))
    assert loaded == state
