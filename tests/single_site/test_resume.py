import errno
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import write_folders
from torch import nn

import hushtune
from hushtune.data import ImageSet
from hushtune.privacy.accounts import Cap
from hushtune.privacy.ledger import Ledger
from hushtune.privacy.mechanism import Curator
from hushtune.runs import checkpoint
from hushtune.single_site import tuning

KILLED_AT_THE_THIRD_STEP = """
import os, signal, sys
import hushtune
from hushtune.privacy.mechanism import Curator
from hushtune.single_site import tuning

tuning._SECONDS_BETWEEN_CHECKPOINTS, sample = 0, Curator.sample
Curator.sample = lambda self, name: (
    os.kill(os.getpid(), signal.SIGKILL) if self.used["backbone"] == 2 else sample(self, name)
)
hushtune.finetune(sys.argv[1], model=sys.argv[2], out=sys.argv[3], epsilon=3, tune="lp-fft")
"""


@pytest.fixture
def train(tmp_path, colours, tiny_model, monkeypatch, blank_figures):
    monkeypatch.setattr(tuning, "_SECONDS_BETWEEN_CHECKPOINTS", 0)

    def run(name="run", data=colours, stop_at=None, **keywords):
        """``stop_at`` is a mechanism and how many of its uses go through."""
        keywords = {"model": tiny_model, "epsilon": 3, "tune": "lp-fft", "out": tmp_path / name} | keywords
        if stop_at is None:
            return hushtune.finetune(data, **keywords)
        sample = Curator.sample

        def interrupted(curator, mechanism):
            if (mechanism, curator.used[mechanism]) == stop_at:
                raise KeyboardInterrupt
            return sample(curator, mechanism)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Curator, "sample", interrupted)
            hushtune.finetune(data, **keywords)

    return run


def test_a_run_killed_with_sigkill_resumes_on_one_charge(train, tmp_path, colours, tiny_model, monkeypatch):
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_THIRD_STEP, colours, tiny_model, tmp_path / "run"])
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "run" / "release").exists()
    uses, sample = [], Curator.sample
    monkeypatch.setattr(Curator, "sample", lambda curator, name: uses.append(name) or sample(curator, name))
    run = train(resume=True)
    assert uses == ["backbone"] * (run.statement["parties"][0]["mechanisms"][-1]["count"] - 2)
    assert len(Ledger().entries()) == 1
    assert hushtune.verify(run.path)
    assert train(resume=True).statement == run.statement


@pytest.mark.parametrize("stop_at", [("feature-scale", 0), ("backbone", 0), ("backbone", 3)])
def test_a_resumed_run_equals_an_unbroken_one(train, stop_at):
    whole = train("whole", insecure_noise_seed=1, tune="lp-lora")
    train(stop_at=stop_at, insecure_noise_seed=1, tune="lp-lora")
    resumed = train(resume=True, insecure_noise_seed=1, tune="lp-lora")
    torch.testing.assert_close(*(load_file(r.path / "private/model/model.safetensors") for r in (whole, resumed)))
    assert resumed.metrics["knn_accuracy"] == whole.metrics["knn_accuracy"]


def test_a_channels_last_module_resumes_exactly(train):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    keywords = {"model": model, "image_size": 8, "tune": "fft", "epochs": 3, "insecure_noise_seed": 1}
    whole = train("whole", **keywords)
    train(stop_at=("backbone", 2), **keywords)
    resumed = train(resume=True, **keywords)
    torch.testing.assert_close(*(load_file(r.path / "private/model/model.safetensors") for r in (whole, resumed)))


@pytest.mark.parametrize("before", ["no monitor", "other images"])
def test_a_monitor_that_is_new_on_resume_starts_from_the_pretrained_weights(train, tmp_path, before):
    keywords = {"insecure_noise_seed": 1, "tune": "fft", "lr": 0.01}
    whole = train("whole", **keywords).metrics
    others = write_folders(tmp_path / "others", train=whole["knn_images"] // 3, test=0) / "train"
    train(stop_at=("backbone", 2), **keywords, **({"monitor": False} if before == "no monitor" else {"test": others}))
    resumed = train(resume=True, **keywords).metrics
    for name in ("knn_accuracy", "drift"):
        assert resumed[name] == [point for point in whole[name] if point["step"] != 1]


def test_resume_refuses_what_has_changed(train, tmp_path):
    data = write_folders(tmp_path / "data", train=10, test=0)
    train(data=data, stop_at=("backbone", 1))
    with pytest.raises(hushtune.HushtuneError, match="--resume"):
        train(data=data)
    for change in ({"epsilon": 4}, {"epochs": 9}, {"insecure_noise_seed": 0}, {"dataset": "other"}):
        with pytest.raises(hushtune.HushtuneError, match=next(iter(change))):
            train(data=data, resume=True, **change)
    (data / "train" / "red" / "0.png").rename(data / "train" / "blue" / "moved.png")
    with pytest.raises(hushtune.HushtuneError, match="changed: the data"):
        train(data=data, resume=True)
    assert len(Ledger().entries()) == 1


def test_a_copy_of_an_unfinished_run_cannot_release_a_second_model(train, tmp_path):
    train(stop_at=("backbone", 1))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    train(resume=True)
    with pytest.raises(hushtune.HushtuneError, match="already paid"):
        train("copy", resume=True)
    assert not (tmp_path / "copy" / "release").exists()


def test_a_full_disk_in_mid_checkpoint_leaves_a_run_that_resumes(train, tmp_path, monkeypatch):
    calls, save_file = [], checkpoint.save_file

    def fill_up(tensors, path, metadata):
        calls.append(path)
        if len(calls) == 3:
            path.write_bytes(b"half a checkpoint")
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path, metadata)

    monkeypatch.setattr(checkpoint, "save_file", fill_up)
    with pytest.raises(hushtune.HushtuneError, match="No space left"):
        train()
    assert checkpoint.load_state(tmp_path / "run" / "private" / "checkpoint.safetensors")["used"]["backbone"] == 1
    assert hushtune.verify(train(resume=True).path)
    assert len(Ledger().entries()) == 1


def test_a_run_over_the_cap_is_refused_before_it_reads_a_pixel(train, tmp_path, monkeypatch):
    Ledger().set_cap("scans", Cap(2, 1e-5))
    monkeypatch.setattr(ImageSet, "image", lambda *arguments: pytest.fail("an image was read for training"))
    with pytest.raises(hushtune.HushtuneError, match="pass the cap"):
        train(dataset="scans")
    assert not (tmp_path / "run").exists()
    assert not Ledger().entries()


def test_a_sweeps_run_resumes_through_its_sweep_alone(train, tmp_path, colours, tiny_model, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    options = {"model": tiny_model, "epsilon": 3, "tune": "lp-fft"}
    grid = {"command": "finetune", "options": options, "grid": {"seed": [0, 1]}}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Curator, "sample", interrupt)
        hushtune.sweep(grid, colours, out=tmp_path / "sweep")
    with pytest.raises(hushtune.HushtuneError, match="belongs to a sweep"):
        train(next((tmp_path / "sweep" / "runs").iterdir()), resume=True)
