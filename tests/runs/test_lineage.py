"""However trained weights reach a new run, its statement adds what they cost, or it is refused."""

import copy
import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, load_model, save_file
from support.clipping import cross_entropy
from support.tiny_clip import write_tiny_clip
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForImageClassification, Dinov2Config, Dinov2Model

import hushtune
from hushtune import HushtuneError
from hushtune.privacy.accounts import Cap
from hushtune.privacy.ledger import Ledger
from hushtune.runs import recent

pytestmark = pytest.mark.usefixtures("blank_figures")

FEDERATION = {"method": "fedavg", "sites": 2, "rounds": 1}
load = AutoModelForImageClassification.from_pretrained


@pytest.fixture
def train(tmp_path, colours, tiny_model):
    def run(model=tiny_model, **options):
        command, out = hushtune.simulate if "method" in options else hushtune.finetune, len(list(tmp_path.iterdir()))
        return command(colours, model=model, **{"tune": "lp", "epsilon": 1, "out": tmp_path / f"run-{out}"} | options)

    return run


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Goes on as if on another machine, which knows nothing of the runs so far."""
    return lambda: monkeypatch.setenv("HUSHTUNE_HOME", str(tmp_path / "another home"))


def trainer_for(model, **options):
    side = getattr(getattr(model, "config", None), "image_size", 4)
    data = TensorDataset(torch.rand(12, 3, side, side), torch.arange(12) % 3)
    optimizer = torch.optim.SGD([value for value in model.parameters() if value.requires_grad], 0.1)
    options = {"epsilon": 1, "steps": 2, "batch_size": 12} | options
    return hushtune.PrivateTrainer(model, data, cross_entropy, optimizer, **options)


def plain_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3))


def quoted(statement):
    return round((statement.get("composed") or statement["parties"][0])["epsilon"], 1)


def test_generations_add_up_and_each_counts_once(train):
    first = train(tune="fft", epochs=1)
    second = train(first.path / "release", epsilon=2)
    third = train(load(second.path / "release"))
    assert second.statement["parents"] == [first.statement]
    assert third.statement["parents"] == [second.statement]
    assert third.statement["composed"] == pytest.approx({"epsilon": 4, "delta": 3e-5}, rel=0.01)
    assert "Epsilon 3.9" in (third.path / "release" / "README.md").read_text()
    assert hushtune.verify(third.path)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("as_module", [False, True])
def test_a_federations_model_is_a_parent_on_any_machine(train, elsewhere, tmp_path, copied, as_module):
    folder = train(epsilon=2, **FEDERATION).path / "release" / "model"
    folder = shutil.copytree(folder, tmp_path / "copy") if copied else folder
    elsewhere()
    child = train(load(folder) if as_module else folder, **FEDERATION if copied else {})
    assert quoted(child.statement) == 3
    assert hushtune.verify(child.path)


def test_a_parent_without_a_guarantee_gives_a_child_without_one(train, elsewhere, tmp_path, colours, capsys):
    folder = shutil.copytree(train(epsilon=math.inf, **FEDERATION).path / "private/model/model", tmp_path / "copy")
    elsewhere()
    child = train(folder)
    assert not child.statement["guarantee"] and not (child.path / "release").exists()
    assert "--public-model" in capsys.readouterr().err
    assert not trainer_for(load(child.path / "private" / "model")).statement()["guarantee"]
    Ledger().set_cap(str(colours), Cap(100, 1e-5))
    with pytest.raises(HushtuneError, match="without a guarantee"):
        train(folder)
    declared = train(folder, public_model=True)
    assert quoted(declared.statement) == 1
    for run in (declared, train(declared.path / "release")):
        assert "declared public" in (run.path / "release" / "README.md").read_text()
    assert "takes that over" in capsys.readouterr().err


@pytest.mark.parametrize("with_statement", [False, True])
def test_a_statement_is_believed_only_for_its_own_weights(train, with_statement):
    release = train().path / "release"
    weights = load_file(release / "model.safetensors")
    weights["classifier.bias"] += 1
    save_file(weights, release / "model.safetensors", {"format": "pt"})
    if not with_statement:
        (release / "privacy.json").unlink()
    for model in (release, load(release)):
        with pytest.raises(HushtuneError, match="aren't those"):
            train(model)


def test_a_module_may_gain_and_lose_layers_but_not_change_them(train, elsewhere):
    release = train().path / "release"
    elsewhere()
    other_head, adapted, zeroed, changed = (load(release) for _ in range(4))
    other_head.classifier = nn.Linear(other_head.classifier.in_features, 5)
    nn.init.zeros_(zeroed.classifier.weight)
    for model in (other_head, get_peft_model(adapted, LoraConfig(r=2, target_modules=["classifier"])), zeroed):
        assert quoted(trainer_for(model).statement()) == 2
    changed.classifier.weight.data += 1e-3
    with pytest.raises(HushtuneError, match="aren't those"):
        trainer_for(changed)
    assert quoted(trainer_for(changed, public_model=True).statement()) == 1


def test_a_model_that_was_saved_again_is_recognised_here_and_refused_elsewhere(train, elsewhere, tmp_path):
    load(train().path / "release").save_pretrained(tmp_path / "saved")
    assert quoted(trainer_for(load(tmp_path / "saved")).statement()) == 2
    elsewhere()
    with pytest.raises(HushtuneError, match="can't be found"):
        trainer_for(load(tmp_path / "saved"))


def test_weights_are_recognised_in_a_module_that_bears_no_mark(train, tiny_model):
    release = train(tune="lp-lora", epochs=1).path / "release"
    assert (
        quoted(
            trainer_for(
                PeftModel.from_pretrained(load(tiny_model, num_labels=3), release / "adapter", is_trainable=True)
            ).statement()
        )
        == 2
    )
    module = plain_module()
    load_model(module, train(module, epsilon=2).path / "release" / "model.safetensors")
    assert quoted(train(module).statement) == 3
    assert not train().statement["parents"] and not train(plain_module()).statement["parents"]


def test_the_frozen_model_in_a_release_of_prompts_is_no_parent(train, tmp_path):
    options = {"method": "promptfl", "sites": 2, "rounds": 1, "tune": None}
    first = train(write_tiny_clip(tmp_path / "clip"), **options)
    assert not train(first.path / "release" / "base", **options).statement["parents"]


def test_a_trainer_counts_the_trainers_before_it_but_not_itself():
    model = plain_module()
    start, first = copy.deepcopy(model.state_dict()), trainer_for(model)
    first.step()
    second = trainer_for(copy.deepcopy(model), epsilon=2)
    second.step()
    assert quoted(second.statement()) == 3
    for trainer, epsilon, total in ((first, 1, 1), (second, 2, 3)):
        state = copy.deepcopy(trainer.state_dict())
        model.load_state_dict(state["model"])
        resumed = trainer_for(model, epsilon=epsilon)
        resumed.load_state_dict(state)
        assert quoted(resumed.statement()) == total
    resumed.step()
    model.load_state_dict(start)
    assert quoted(trainer_for(model).statement()) == 1


def built_first(model):
    first, second = trainer_for(model, epsilon=2), trainer_for(model)
    first.step()
    second.step()
    return second


def loaded_afterwards(model):
    trainer, other = trainer_for(model), plain_module()
    trainer_for(other, epsilon=2).step()
    model.load_state_dict(other.state_dict())
    return trainer


def rewound(model):
    first = trainer_for(model, epsilon=2)
    first.step()
    best = copy.deepcopy(model.state_dict())
    first.step()
    del first
    model.load_state_dict(best)
    return trainer_for(model)


def a_frozen_part_loaded_midway(model):
    model[2].requires_grad_(False)
    trainer, other = trainer_for(model), plain_module()
    trainer.step()
    trainer_for(other, epsilon=2).step()
    model[2].load_state_dict(other[2].state_dict())
    return trainer


def one_layer_reused(model):
    other = nn.Sequential(*plain_module()[:4], *(nn.Linear(8, 8) for _ in range(20)), nn.Linear(8, 3))
    trainer_for(other, epsilon=2).step()
    return trainer_for(model.insert(3, other[9]))


def three_alike(model):
    trainer_for(model).step()
    second, third = trainer_for(model), trainer_for(model)
    third.step()
    second.step()
    return second


def taking_turns(model):
    first, second = trainer_for(model), trainer_for(model, epsilon=2)
    for trainer in (first, second, first, second):
        trainer.step()
    return first


@pytest.mark.parametrize(
    "route",
    [built_first, loaded_afterwards, rewound, a_frozen_part_loaded_midway, one_layer_reused, three_alike, taking_turns],
)
def test_any_step_of_another_trainer_counts(route):
    assert quoted(route(plain_module()).statement()) == 3


def test_a_trainer_vouches_only_for_the_release_that_it_started_from(train):
    release = train().path / "release"
    trainer_for(continued := load(release)).step()
    assert quoted(trainer_for(continued).statement()) == 3
    changed = load(release).half().float()
    trainer_for(other := plain_module()).step()
    changed.spare = other
    with pytest.raises(HushtuneError, match="aren't those"):
        trainer_for(changed)


def test_another_process_recognises_weights_of_which_the_user_changed_one():
    trainer = trainer_for(model := plain_module())
    trainer.step()
    model[4].bias.data.zero_()
    trainer.state_dict()
    recent.STEPS.clear()
    assert quoted(trainer_for(model).statement()) == 2


def test_finetune_counts_a_trainer_that_stopped_early(train):
    trainer_for(model := plain_module(), epsilon=math.inf).step()
    assert not train(model).statement["guarantee"]


def test_a_trainer_whose_user_edits_the_weights_is_not_its_own_parent():
    trainer = trainer_for(model := plain_module())
    trainer.step()
    trainer.statement()
    model[2].weight.data.clamp_(-0.01, 0.01)
    trainer.step()
    assert quoted(trainer.statement()) == 1


def test_a_public_model_whose_tensors_are_fused_on_saving_stays_public(train, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "swiglu")
    Dinov2Model(Dinov2Config.from_pretrained(folder, use_swiglu_ffn=True)).save_pretrained(folder)
    train(folder, epsilon=math.inf)
    assert quoted(train(folder).statement) == 1


def test_epsilons_of_different_units_are_not_added(train):
    with pytest.raises(HushtuneError, match="privacy unit 'image'"):
        trainer_for(load(train().path / "release"), units=[n // 2 for n in range(12)], batch_size=6)


def test_a_resumed_run_cannot_shed_its_parent(train, tmp_path, monkeypatch):
    module = plain_module()
    load_model(module, train(module, tune="fft", epochs=1).path / "release" / "model.safetensors")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("hushtune.runs.folder.RunFolder.publish", None)
        train(module, out=tmp_path / "child")
    next(Ledger().path.parent.glob("origins*")).unlink()
    with pytest.raises(HushtuneError, match="origin of the model"):
        train(module, out=tmp_path / "child", resume=True)


def test_a_release_from_the_hub_is_a_parent_too(train, elsewhere, tmp_path, monkeypatch):
    first, commit = train(), "0" * 40
    repository = tmp_path / "hub" / "models--clinic--release"
    snapshot = shutil.copytree(first.path / "release", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    elsewhere()
    assert train("clinic/release").statement["parents"] == [first.statement]
    (snapshot / "privacy.json").unlink()
    assert quoted(train("clinic/release").statement) == 2


def test_a_parent_whose_statement_was_edited_is_refused(train):
    release = train(epsilon=2).path / "release"
    statement = json.loads((release / "privacy.json").read_text())
    statement["parties"][0]["epsilon"] = 0.5
    (release / "privacy.json").write_text(json.dumps(statement))
    with pytest.raises(HushtuneError, match="doesn't verify"):
        train(release)


def test_a_sweep_of_runs_with_unlike_parents_is_refused(train, tmp_path, colours, tiny_model):
    models = [tiny_model, str(train().path / "release")]
    grid = {"command": "finetune", "options": {"epsilon": 1}, "grid": {"model": models}}
    with pytest.raises(HushtuneError, match="one --model"):
        hushtune.sweep(grid, colours, out=tmp_path / "sweep")
