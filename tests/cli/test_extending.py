"""Each example of docs/architecture.md is one new file and one line in the registry, and it works."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from safetensors.torch import load_file

import hushtune
from hushtune.options import registry

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
EXAMPLES = re.findall(r'```python\n(.*?)```\s+In `(\w+)`: `"(.*?)": "(.*?):(.*?)"`', PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def _examples_are_installed(monkeypatch):
    assert len(EXAMPLES) == 4
    for code, table, name, module, attribute in EXAMPLES:
        monkeypatch.setitem(sys.modules, f"hushtune.{module}", ModuleType(f"hushtune.{module}"))
        exec(code, vars(sys.modules[f"hushtune.{module}"]))
        monkeypatch.setitem(getattr(registry, table), name, f"{module}:{attribute}")


@pytest.fixture(params=[{}, {"method": "fedavg", "sites": 2}], ids=["finetune", "simulate"])
def train(request, tmp_path, colours, tiny_model):
    def run(**options):
        command = hushtune.simulate if request.param else hushtune.finetune
        run = command(colours, **{"model": tiny_model, "epsilon": 8, "out": tmp_path / "run"} | request.param | options)
        assert hushtune.verify(run.path) and run.metrics["accuracy"] > 0.8
        return run

    return run


def test_a_task(train):
    assert hushtune.load(train(task="smoothed", tune="lp-fft").path).task == "smoothed"


def test_a_backbone(train, colours):
    assert hushtune.load(train(model="colours", tune="lp").path).predict(colours / "test/red/0.png") == ["red"]


def test_a_learner(train, tiny_model):
    start = load_file(Path(tiny_model, "model.safetensors"))
    trained = load_file(next(train(tune="lp-biases").path.rglob("model.safetensors")))
    changed = [name for name, tensor in start.items() if not trained[f"dinov2.{name}"].equal(tensor)]
    assert changed and all(name.endswith("bias") for name in changed)


def test_a_federated_method(tmp_path, colours, tiny_model):
    run = hushtune.simulate(colours, model=tiny_model, epsilon=8, method="pairs", sites=4, out=tmp_path / "run")
    assert [site["cluster"] for site in run.metrics["sites"]] == [0, 0, 1, 1]
