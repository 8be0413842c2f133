"""Two real ranks under torchrun, over gloo on loopback."""

import os
import socket
import subprocess
import sys

from support.tiny import write_backbone, write_patients

import hushtune
from hushtune.privacy.ledger import Ledger

SCRIPT = """
import os, sys
import pytest
import torch
import hushtune
from hushtune.cli.main import main
from hushtune.privacy import mechanism
from hushtune.privacy.calibration import Request, make_plan
from hushtune.privacy.randomness import Randomness
from hushtune.privacy.ranks import Ranks

rank, noised, add_noise = int(os.environ["RANK"]), [], mechanism.add_noise_
mechanism.add_noise_ = lambda vector, *rest: noised.append(vector.clone()) or add_noise(vector, *rest)

generator = torch.Generator().manual_seed(0)
x, y = torch.randn(15, 4, generator=generator).double(), torch.arange(15) % 2
units = torch.arange(15) % 7
loss = torch.nn.CrossEntropyLoss(reduction="none")
torch.manual_seed(rank)  # The ranks start unlike, and must end alike.
model = torch.nn.Linear(4, 2).double()
trainer = hushtune.PrivateTrainer(
    model, torch.utils.data.TensorDataset(x, y), loss, torch.optim.SGD(model.parameters(), 0.1),
    epsilon=1, steps=2, batch_size=7, units=units, max_grad_norm=0.1,
)
sample = Randomness.poisson_sample
for rows in (torch.arange(15), torch.arange(15)[units % 2 == 0]):
    alone = hushtune.Clipper(model, loss, 0.1)(x[rows], y[rows], units[rows])
    trainer.step()
    if rank == 0:
        torch.testing.assert_close(noised[-1], torch.cat([part.flatten() for part in alone.values()]))
    if rank == 1:  # Next, this rank draws an empty batch.
        Randomness.poisson_sample = lambda *arguments: torch.arange(0)
Randomness.poisson_sample = sample
assert len(noised) == (2 if rank == 0 else 0)
copies = [torch.zeros_like(model.weight) for _ in range(2)]
torch.distributed.all_gather(copies, model.weight.detach())
assert torch.equal(*copies)

deviations, ranks = [], Ranks(rank, 2)
mechanism.add_noise_ = lambda vector, deviation, *_: deviations.append(deviation)
plan = make_plan([Request("m")], 10, 1.0)
curator = mechanism.Curator(plan, Randomness(), ranks=ranks)
curator.sample("m").release(mechanism.ClippedSum(100.0**rank, [1], torch.zeros(0)))
assert deviations == ([100 * plan["m"].channel(None).noise_multiplier] if rank == 0 else [])
mechanism.add_noise_ = add_noise

data = torch.utils.data.TensorDataset(x, y)
for name, value in {"epsilon": 2, "insecure_noise_seed": 0, "units": units.flip(0).sort().values}.items():
    keywords = {"epsilon": 1, "steps": 2, "batch_size": 7, "units": units} | ({name: value} if rank else {})
    with pytest.raises(hushtune.HushtuneError, match=f"differ in {name}"):
        hushtune.PrivateTrainer(model, data, loss, torch.optim.SGD(model.parameters(), 0.1), **keywords)
if rank:
    trainer.load_state_dict(trainer.state_dict() | {"secret": False})
with pytest.raises(hushtune.HushtuneError, match="differ in the state"):
    trainer.step()
torch.manual_seed(0)
module = torch.nn.Conv2d(3, 2, 4)
for name, value in {"epsilon": float("inf"), "insecure_noise_seed": 0, "max_grad_norm": 100, "seed": 1}.items():
    keywords = {"epsilon": 1, "tune": "fft", "out": sys.argv[2] + ".run"} | ({name: value} if rank else {})
    with pytest.raises(hushtune.HushtuneError, match=f"differ in {name}"):
        hushtune.finetune(sys.argv[2], model=module, image_size=4, **keywords)

hushtune.training.recipe._last_blocks_may_gain, hushtune.training.recipe._SIGNAL_FOR_NORMS = lambda *_: True, 0
deep = {"model": sys.argv[2] + ".deep", "out": sys.argv[2] + ".norms", "ledger": sys.argv[2] + ".ledger"}
run = hushtune.finetune(sys.argv[2], test=sys.argv[2], unit="patient", epsilon=20, **deep)
assert run.metrics["tune"].endswith("-norms") and run.metrics["accuracy"] > 0.9

main(sys.argv[1:])
"""


def test_two_ranks_sum_as_one_add_noise_once_charge_once_and_refuse_unlike_options(tmp_path, tiny_model):
    manifest, script = write_patients(tmp_path / "data", [3, 1] * 30), tmp_path / "ranks.py"
    script.write_text(SCRIPT)
    write_backbone(f"{manifest}.deep", blocks=3)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options = ["--model", tiny_model, "--epsilon", "20", "--tune", "lp-lora", "--unit", "patient", "--batch-size", "20"]
    result = subprocess.run(
        [
            sys.executable,
            *launch,
            script,
            "finetune",
            manifest,
            "--test",
            manifest,
            "--out",
            tmp_path / "run",
            *options,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Test accuracy: 100.0%") == 1
    [entry] = Ledger().entries()
    assert entry.runs[0][0]["backbone"].sample_rate == 20 / 60
    assert hushtune.verify(tmp_path / "run")
