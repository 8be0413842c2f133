"""Checkpoints that aren't plain classifiers of colour images, and the trial export that comes before a charge."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from support.clinic import TASKS
from support.families import by_the_card, write_checkpoint
from support.tiny import write_backbone
from torch import nn

import hushtune
from hushtune.errors import ModelError, RunError
from hushtune.models import export
from hushtune.models.hub import from_pretrained
from hushtune.models.processors import made_up_pictures
from hushtune.models.sources import load_backbone, source_named
from hushtune.privacy.ledger import Ledger
from hushtune.runs.origin import stamp
from hushtune.tasks import make_task

pytestmark = pytest.mark.usefixtures("blank_figures")

PIXELS = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def probe(data, model, out, **options):
    return hushtune.finetune(data, model=model, out=out, **{"tune": "lp", "epsilon": 8, "epochs": 5} | options)


def assert_the_card_agrees(run, image):
    expected = hushtune.load(run.path).predict_proba([image])
    np.testing.assert_allclose(by_the_card(run.path / "release", image).softmax(1), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "features"),
    [
        ("vit_mae", lambda path: hf.ViTMAEModel.from_pretrained(path, mask_ratio=0.0)(PIXELS).last_hidden_state[:, 0]),
        ("dinov3_vit", lambda path: hf.AutoModel.from_pretrained(path)(PIXELS).pooler_output),
        ("siglip_vision_model", lambda path: hf.AutoModel.from_pretrained(path)(PIXELS).last_hidden_state.mean(1)),
        ("chinese_clip", lambda path: hf.AutoModel.from_pretrained(path).vision_model(PIXELS).pooler_output),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_features_are_those_of_the_checkpoint_s_own_weights(family, features, tmp_path):
    path = write_checkpoint(family, tmp_path)
    torch.testing.assert_close(load_backbone(path)(PIXELS), features(path).detach(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["efficientnet", "mobilevit"])
@pytest.mark.parametrize("fit", ["model", "whole", "crop"])
def test_colours_are_treated_as_the_model_s_own_processor_does(family, fit, tmp_path):
    """The first normalises twice, and the second takes blue first."""
    path, picture = write_checkpoint(family, tmp_path), Image.new("RGB", (50, 40), (200, 90, 10))
    backbone, stock = load_backbone(path, fit=fit), hf.AutoImageProcessor.from_pretrained(path, backend="pil")
    torch.testing.assert_close(backbone.preprocess([picture]), stock(picture, return_tensors="pt").pixel_values)
    released = backbone.processor(made_up_pictures(), return_tensors="pt").pixel_values
    torch.testing.assert_close(backbone.preprocess(made_up_pictures()), released, atol=1e-5, rtol=0)


def test_a_processor_that_needs_torchvision_is_replaced(colours, tmp_path):
    path = write_checkpoint("dinov3_vit", tmp_path / "model")
    settings = {"image_processor_type": "DINOv3ViTImageProcessorFast", "do_center_crop": None, "crop_size": None}
    settings |= {"size": {"height": 32, "width": 32}, "resample": 2, "image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(settings))
    assert load_backbone(path).preprocess.mean == pytest.approx([0.4] * 3)
    assert_the_card_agrees(probe(colours, path, tmp_path / "run"), next(colours.rglob("*.png")))


@pytest.mark.parametrize(("family", "means"), [("vit", 1), ("vit", 3), ("resnet", 3), ("dinov3_vit", 3)])
def test_a_one_channel_model_gets_grey_images(family, means, colours, tmp_path, cli):
    path = write_checkpoint(family, tmp_path / "model", num_channels=1)
    file = tmp_path / "model" / "preprocessor_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"image_mean": [0.5] * means, "image_std": [0.5] * means})
    )
    assert cli("inspect", colours, "--model", path).status == 0
    assert_the_card_agrees(probe(colours, path, tmp_path / "run"), next(colours.rglob("*.png")))


@pytest.mark.parametrize(
    ("family", "changes"), [("beit", {"use_relative_position_bias": True}), ("swinv2", {"window_size": 8})], ids=str
)
def test_a_model_with_fixed_windows_trains_at_another_size(family, changes, colours, tmp_path):
    run = probe(colours, write_checkpoint(family, tmp_path / "model", **changes), tmp_path / "run", image_size=16)
    assert_the_card_agrees(run, next(colours.rglob("*.png")))


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_an_encoder_does_every_task_in_plain_transformers(task, clinic, tmp_path):
    run = probe(clinic, write_checkpoint("dinov3_vit", tmp_path / "model"), tmp_path / "run", **TASKS[task])
    image, model = clinic.parent / "0-0.png", hushtune.load(run.path)
    logits = by_the_card(run.path / "release", image)
    expected, found = (
        (model.predict([image]), logits[0])
        if task == "regression"
        else (model.predict_proba([image]), logits.sigmoid())
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_an_encoder_s_release_serves_a_federation_and_counts_as_a_parent(colours, tmp_path):
    first = probe(
        colours, write_checkpoint("dinov3_vit", tmp_path / "model"), tmp_path / "first", tune="lp-lora", epochs=1
    )
    options = {"method": "local", "sites": 2, "epsilon": 2, "rounds": 2}
    second = hushtune.simulate(colours, model=first.path / "release", out=tmp_path / "second", **options)
    assert hushtune.verify(second.path) and second.statement["composed"]["epsilon"] > 9.8
    images = list(colours.glob("test/*/*"))[:3]
    one, other = (hushtune.load(second.path, site).predict_proba(images) for site in ("site-00", "site-01"))
    assert not np.allclose(one, other)


def test_a_timm_model_without_timm_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    with pytest.raises(ModelError, match=r"hushtune\[timm\]"):
        load_backbone(str(tmp_path))


@pytest.mark.parametrize("fault", ["differs", "raises"])
@pytest.mark.parametrize("command", ["finetune", "simulate", "sweep", "site"])
def test_a_model_that_would_give_no_release_is_refused_uncharged(command, fault, colours, tmp_path, monkeypatch):
    from support.federation import CLUSTERED, SITES, LocalFederation, charges, write_world

    from hushtune.models.sources.cnn import CnnSource

    def restore(self, *arguments, real=CnnSource.restore):
        network, preprocess = real(self, *arguments)
        next(network.parameters()).data.mul_(2 if fault == "differs" else "a layer that can't be loaded")
        return network, preprocess

    monkeypatch.setattr(CnnSource, "restore", restore)
    options = {"model": "cnn", "image_size": 8, "epsilon": 2, "out": tmp_path / "out"}
    if command == "site":
        federation = LocalFederation(write_world(tmp_path / "world"), tmp_path / "federation")
        with pytest.raises(RunError, match="No site was charged"):
            federation.submit(CLUSTERED)
        assert not any(charges(federation.root / site) for site in SITES)
        return
    (tmp_path / "grid.toml").write_text(
        'command = "finetune"\n[options]\nmodel = "cnn"\nimage_size = 8\n[grid]\nepsilon = [1, 2]\n'
    )
    with pytest.raises(ModelError, match="would give no release"):
        if command == "sweep":
            hushtune.sweep(tmp_path / "grid.toml", colours, out=tmp_path / "out")
        else:
            getattr(hushtune, command)(colours, **options | ({"sites": 2} if command == "simulate" else {}))
    assert not Ledger().entries() and not (tmp_path / "out").exists()


def test_the_trial_export_is_made_once_for_a_model_and_leaves_no_trace(colours, tmp_path, monkeypatch):
    path, exports, real = write_checkpoint("vit", tmp_path / "model", initializer_range=0.123), [], export.export_model
    monkeypatch.setattr(export, "export_model", lambda *arguments: exports.append(arguments[-1]) or real(*arguments))
    for name in "ab":
        assert not probe(colours, path, tmp_path / name).statement["parents"]
    assert len(exports) == 1 and not exports[0].exists()


class RandomProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.head = torch.randn(3, 8), nn.Linear(8, 3)

    def forward(self, pixels):
        return self.head(pixels.mean((2, 3)) @ self.projection)


def test_a_module_whose_unsaved_tensor_was_drawn_anew_is_refused(colours, tmp_path):
    module = RandomProjection()
    run = probe(colours, module, tmp_path / "run", image_size=8)
    assert hushtune.load(run.path, model=module).predict([next(colours.glob("test/red/*"))]) == ["red"]
    with pytest.raises(RunError, match="register_buffer"):
        hushtune.load(run.path, model=RandomProjection())


class ReadsItsWeight(nn.Module):
    """As timm's SwinV2 does, it uses a layer's weight without calling the layer."""

    def __init__(self):
        super().__init__()
        self.qkv, self.query, self.head = nn.Linear(192, 16), nn.Linear(192, 16), nn.Linear(16, 2)

    def forward(self, pixels):
        rows = pixels.flatten(1)
        return self.head(torch.tanh(nn.functional.linear(rows, self.qkv.weight) + self.query(rows)))


def test_a_model_that_goes_around_its_adapters_is_refused_uncharged(colours, tmp_path):
    with pytest.raises(ModelError, match="Adapters may not suit it"):
        probe(colours, ReadsItsWeight(), tmp_path / "adapters", tune="lp-lora", image_size=8)
    assert not Ledger().entries()
    assert hushtune.verify(probe(colours, ReadsItsWeight(), tmp_path / "all", tune="lp-fft", image_size=8).path)


def test_finite_weights_whose_outputs_overflow_are_not_released(tmp_path):
    backbone = load_backbone("cnn", image_size=8)
    for weight in backbone.parameters():
        weight.data.fill_(1e30)
    with pytest.raises(ModelError, match="outputs are not finite"):
        export.export_model(
            backbone, torch.ones(2, backbone.width), torch.zeros(2), make_task("single", "ab"), tmp_path
        )


def test_a_module_s_release_is_restored_on_the_cpu_wherever_the_module_is():
    class Elsewhere(nn.Sequential):
        place = "a GPU"

        def cpu(self):
            self.place = "the CPU"
            return self

    module, about = Elsewhere(nn.Linear(4, 2)), {"width": 4, "classes": "ab", "head": "0"}
    assert source_named("module").skeleton(about, module).place == "the CPU" and module.place == "a GPU"


def test_outputs_do_not_depend_on_the_length_of_the_statement_in_a_weights_file(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    hf.Dinov2ForImageClassification(hf.Dinov2Config(**shape, num_labels=1)).save_pretrained(tmp_path)
    pixels, outputs = torch.rand(50, 3, 32, 32), []
    for length in range(0, 64, 8):
        stamp(tmp_path / "model.safetensors", {"guarantee": True, "notes": "x" * length})
        outputs.append(from_pretrained(hf.Dinov2ForImageClassification, str(tmp_path))(pixels).logits)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_a_loaded_model_does_not_change_with_its_file(tmp_path):
    backbone = load_backbone(write_backbone(tmp_path))
    before = backbone(PIXELS)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    assert torch.equal(backbone(PIXELS), before)
