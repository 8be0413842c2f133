"""Ledgers, and a trainer's state, that version 0.1.0 wrote."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.stored import MADE_IN, STORED, assert_holds, own_trainer, read

import hushtune

EXPECTED = read("expected.json")
PROBE = {"model": "data/models/tiny/backbone", "tune": "lp", "out": "new"}


@pytest.mark.parametrize("ledger", ["home/ledger.sqlite", "ledger.sqlite", "federation/north/ledger.sqlite"])
def test_a_ledgers_own_bytes_show_the_same_runs_and_spending(tmp_path, accounts, ledger):
    assert_holds(accounts(shutil.copy(STORED / ledger, tmp_path)), EXPECTED["ledgers"][ledger])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("data/images/train", {"epsilon": 1.5}),
        ("data/images", {"epsilon": 1.5}),
        ("data/all.csv", {"epsilon": 1.5, "dataset": "data/images/train"}),
        ("data/images/train", {"epsilon": 0.1, "insecure_noise_seed": 0}),
    ],
    ids=["its path", "a path around it", "its alias", "no guarantee"],
)
def test_a_cap_still_refuses(stored, accounts, data, options):
    """Two runs of epsilon 2 have been charged to a cap of 5."""
    with pytest.raises(hushtune.HushtuneError, match=r"\bcap\b"):
        hushtune.finetune(data, **PROBE, **options)
    assert not (stored / "new").exists()
    expected = json.dumps(EXPECTED["ledgers"]["home/ledger.sqlite"]).replace(MADE_IN, str(stored))
    assert_holds(accounts("home/ledger.sqlite"), json.loads(expected))


def test_a_cap_still_admits_what_is_left(stored, accounts):
    assert hushtune.verify(hushtune.finetune("data/images/train", epsilon=0.5, **PROBE).path)
    [before], [after] = EXPECTED["ledgers"]["home/ledger.sqlite"], accounts("home/ledger.sqlite")
    assert len(after["runs"]) == 3 and before["spent"]["epsilon"] + 0.49 < after["spent"]["epsilon"] <= 5


def test_a_ledger_still_keeps_one_unit(stored):
    with pytest.raises(hushtune.HushtuneError, match="unit"):
        hushtune.finetune("data/all.csv", epsilon=1, dataset="patients", ledger="ledger.sqlite", **PROBE)


def test_a_charge_that_bought_a_release_buys_no_second(stored):
    shutil.rmtree("finished/probe/release")
    (stored / "finished/probe/private/checkpoint.safetensors").unlink()
    with pytest.raises(hushtune.HushtuneError, match="paid"):
        hushtune.finetune("data/images/train", epsilon=2, resume=True, **PROBE | {"out": "finished/probe"})
    assert not (stored / "finished/probe/release").exists()


def test_a_trainer_goes_on_from_its_state():
    model, optimizer, trainer = own_trainer()
    trainer.load_state_dict(torch.load(STORED / "trainer.pt", weights_only=True))
    torch.testing.assert_close(dict(model.state_dict()), load_file(STORED / "trainer-weights.safetensors"))
    assert trainer.steps_left == 2
    trainer.step()
    trainer.step()
    assert [int(state["step"]) for state in optimizer.state.values()] == [5] * 4
    assert_holds(trainer.statement()["parties"], EXPECTED["trainer"]["parties"])
    with pytest.raises(hushtune.HushtuneError):
        trainer.step()
