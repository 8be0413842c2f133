"""What version 0.1.0 stored, and the user's own code that goes with it. Don't change that code."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

import hushtune

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "version-0.1.0"
MADE_IN = "/tmp/hushtune-fixture"
PICTURES = [f"data/images/test/{name}/north-{n}.png" for n, name in enumerate(("blue", "green", "red"))]


def read(name):
    return json.loads((STORED / name).read_text())


def own_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 4), nn.Tanh(), nn.Linear(4, 3))


def own_trainer():
    model, generator = own_module(), torch.Generator().manual_seed(0)
    dataset = torch.utils.data.TensorDataset(torch.rand(24, 48, generator=generator), torch.arange(24) % 3)
    optimizer, loss = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss(reduction="none")
    budget = {"epsilon": 4, "steps": 5, "batch_size": 4, "units": [number // 2 for number in range(24)]}
    return model, optimizer, hushtune.PrivateTrainer(model, dataset, loss, optimizer, **budget)


def unpack(folder):
    """A copy that is as if it had been made in ``folder``, since runs and ledgers hold absolute paths."""
    shutil.copytree(STORED, folder)
    for place in ("data/models/tiny/clip", "finished/prompts/release/base"):
        shutil.copytree(FIXTURES / "prompts-1/release/base", folder / place)
    for name in ("run.json", "sweep.json", "policy.toml"):
        for path in folder.rglob(name):
            path.write_text(path.read_text().replace(MADE_IN, str(folder)))
    for path in list(folder.rglob("*.sqlite")):
        _move_ledger(path, folder)
    return folder


def _move_ledger(path, folder):
    """Its triggers forbid an update, so it is written anew."""
    with closing(sqlite3.connect(path)) as old:
        script = "\n".join(old.iterdump()).replace(MADE_IN, str(folder))
        for pragma in ("application_id", "user_version"):
            script += f"PRAGMA {pragma} = {old.execute(f'PRAGMA {pragma}').fetchone()[0]};"
    path.unlink()
    with closing(sqlite3.connect(path)) as new:
        new.executescript(f"PRAGMA synchronous = OFF; {script}")


def assert_holds(found, expected, path=""):
    """All of ``expected`` is in ``found``, whose dicts may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{path}/{key} is missing"
            assert_holds(found[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for place, value in enumerate(expected):
            assert_holds(found[place], value, f"{path}/{place}")
    else:
        assert found == (pytest.approx(expected, rel=1e-6) if isinstance(expected, float) else expected), path
