import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.second_opinion import prv_epsilon
from support.tiny import FAMILIES, write_backbone, write_folders, write_patients
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

import hushtune
from hushtune.privacy import mechanism
from hushtune.privacy.ledger import Ledger

pytestmark = pytest.mark.usefixtures("blank_figures")

MODES = ("lp", "fft", "lp-fft", "lora", "lp-lora")
CASES = [("dinov2", mode) for mode in MODES] + [(f, m) for f in FAMILIES[1:] for m in ("lp-fft", "lp-lora")]


@pytest.mark.parametrize(("family", "tune"), CASES)
def test_a_release_gives_the_same_probabilities_in_plain_transformers(tmp_path, colours, family, tune):
    model = write_backbone(tmp_path / "secret-folder", family)
    run = hushtune.finetune(colours, model=model, epsilon=8, tune=tune, image_size=24, out=tmp_path / "run")
    release, paths = run.path / "release", sorted(colours.glob("test/*/*"))
    stock = AutoModelForImageClassification.from_pretrained(release)
    inputs = AutoImageProcessor.from_pretrained(release)([hushtune.read_image(p) for p in paths], return_tensors="pt")
    with torch.no_grad():
        expected = stock(**inputs).logits.softmax(1).numpy()
    predictor = hushtune.load(release)
    np.testing.assert_allclose(predictor.predict_proba(paths), expected, atol=1e-4)
    assert predictor.classes == list(stock.config.id2label.values()) == ["blue", "green", "red"]
    right = [label == path.parent.name for label, path in zip(predictor.predict(paths), paths, strict=True)]
    assert np.mean(right) == run.metrics["accuracy"]
    assert tune in ("fft", "lora") or run.metrics["accuracy"] > 0.9
    assert ("knn_accuracy" in run.metrics) == (tune != "lp")
    assert hushtune.verify(release)

    files = {path.relative_to(release).as_posix() for path in release.rglob("*") if path.is_file()}
    allowed = {"README.md", "privacy.json", "hushtune.json", "config.json", "preprocessor_config.json"}
    adapter = {"adapter/adapter_config.json", "adapter/adapter_model.safetensors"} if "lora" in tune else set()
    assert files == allowed | adapter | {"model.safetensors"}
    assert not any(b"secret-folder" in (release / name).read_bytes() for name in files)
    base = dict(AutoModelForImageClassification.from_pretrained(model).named_buffers())
    assert all(torch.equal(buffer, base[name]) for name, buffer in stock.named_buffers() if "running" in name)


def test_the_adapter_alone_gives_the_merged_model(tmp_path, colours, tiny_model):
    from peft import PeftModel

    run = hushtune.finetune(colours, model=tiny_model, epsilon=8, tune="lp-lora", lr=0.01, out=tmp_path / "run")
    base = AutoModelForImageClassification.from_pretrained(tiny_model, num_labels=3)
    adapted = PeftModel.from_pretrained(base, run.path / "release" / "adapter").eval()
    merged, pixels = AutoModelForImageClassification.from_pretrained(run.path / "release"), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(adapted(pixel_values=pixels).logits, merged(pixels).logits, atol=1e-3, rtol=1e-3)


def test_the_statement_is_what_ran_and_opacus_agrees(tmp_path, colours, tiny_model, monkeypatch):
    deviations, add_noise = [], mechanism.add_noise_
    monkeypatch.setattr(mechanism, "add_noise_", lambda v, d, *r: deviations.append(d) or add_noise(v, d, *r))
    run = hushtune.finetune(
        colours, model=tiny_model, epsilon=2, tune="lp-fft", lp_share=0.4, max_grad_norm=0.3, out=tmp_path / "run"
    )
    [party] = json.loads((run.path / "release" / "privacy.json").read_text())["parties"]
    assert 1.98 <= party["epsilon"] <= 2
    assert prv_epsilon(party, 0.01) == pytest.approx(party["epsilon"], abs=0.021)
    assert len(deviations) == sum(planned["count"] for planned in party["mechanisms"])
    assert deviations[-1] == pytest.approx(0.3 * party["mechanisms"][-1]["noise_multiplier"])
    weights = [m["count"] * (m["sample_rate"] / m["noise_multiplier"]) ** 2 for m in party["mechanisms"]]
    assert sum(weights[:-1]) / sum(weights) == pytest.approx(0.4)
    assert (run.path / "private").stat().st_mode & 0o777 == 0o700


def weights_of(run):
    folder = run.path / "release" if run.statement["guarantee"] else run.path / "private" / "model"
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])


def test_only_the_insecure_seed_repeats_a_run_and_the_monitor_steers_nothing(tmp_path, colours, tiny_model):
    def train(name, **keywords):
        torch.manual_seed(0)
        return hushtune.finetune(colours, model=tiny_model, epsilon=3, tune="lp-fft", out=tmp_path / name, **keywords)

    assert not torch.equal(weights_of(train("a", seed=1)), weights_of(train("b", seed=1)))
    watched, unwatched = train("c", insecure_noise_seed=7), train("d", insecure_noise_seed=7, monitor=False)
    assert torch.equal(weights_of(watched), weights_of(unwatched))
    assert watched.metrics["knn_accuracy"][0]["step"] == 0
    assert "knn_accuracy" not in unwatched.metrics
    assert watched.statement["parties"][0]["epsilon"] is None
    assert not (watched.path / "release").exists()


def test_no_privacy_writes_no_release_and_cannot_seed_one(tmp_path, colours, tiny_model):
    run = hushtune.finetune(colours, model=tiny_model, epsilon=math.inf, out=tmp_path / "run")
    assert [path.name for path in run.path.iterdir()] == ["private"]
    assert run.metrics["accuracy"] == 1
    assert hushtune.load(run.path).predict(colours / "test" / "red" / "0.png") == ["red"]
    assert [entry.guarantee for entry in Ledger().entries()] == [False]
    child = hushtune.finetune(colours, model=run.path / "private" / "model", epsilon=1, out=tmp_path / "next")
    assert [path.name for path in child.path.iterdir()] == ["private"]


def test_the_plan_depends_on_the_number_of_units_alone(tmp_path, tiny_model):
    statements = []
    for name, images_each in (("even", [1] * 30), ("uneven", [25] + [2] * 29)):
        manifest = write_patients(tmp_path / name, images_each)
        run = hushtune.finetune(
            manifest, model=tiny_model, epsilon=4, tune="lp-lora", unit="patient", out=tmp_path / f"run-{name}"
        )
        del run.statement["weights_sha256"], run.statement["files_sha256"]["hushtune.json"]  # They hold noisy numbers.
        statements.append(run.statement)
    assert statements[0] == statements[1]
    assert (statements[0]["unit_column"], statements[0]["parties"][0]["units"]) == ("patient", 30)


def test_a_patient_with_many_images_moves_every_sum_by_the_bound_at_most(tmp_path, tiny_model, monkeypatch):
    """One patient is drawn alone, so each sum is that patient's whole contribution."""
    ratios, sample, release = [], mechanism.Curator.sample, mechanism.Sample.release

    def only_the_first(curator, name):
        drawn = sample(curator, name)
        drawn.units = torch.tensor([0])
        return drawn

    def measured(drawn, clipped, channel=None):
        ratios.append(float(clipped.vector.norm()) / clipped.bound)
        return release(drawn, clipped, channel)

    monkeypatch.setattr(mechanism.Curator, "sample", only_the_first)
    monkeypatch.setattr(mechanism.Sample, "release", measured)
    manifest = write_patients(tmp_path / "data", [60] + [1] * 20)
    hushtune.finetune(manifest, model=tiny_model, epsilon=1, tune="lp-fft", unit="patient", out=tmp_path / "run")
    assert 0.99 < max(ratios) < 1.0001


def test_a_users_module_and_dataset(tmp_path):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 2
    pixels = torch.randn(400, 1, 6, 6, generator=generator) + 2 * labels[:, None, None, None] - 1
    data = torch.utils.data.TensorDataset(pixels, labels)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    run = hushtune.finetune(data, model=module, test=data, epsilon=5, epochs=5, out=tmp_path / "run")
    assert run.metrics["accuracy"] > 0.9
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    guesses = hushtune.load(run.path, model=module).predict(pixels)
    assert np.mean(np.array(guesses) == labels.numpy().astype(str)) == run.metrics["accuracy"]
    with pytest.raises(hushtune.HushtuneError, match="model=module"):
        hushtune.load(run.path)


def test_the_small_network_trains_from_scratch(tmp_path, colours):
    run = hushtune.finetune(colours, model="cnn", epsilon=math.inf, out=tmp_path / "run")
    assert (run.metrics["tune"], run.metrics["accuracy"]) == ("lp-fft", 1)
    assert hushtune.load(run.path).predict([colours / "test" / "green" / "1.png"]) == ["green"]


def test_public_data_stops_a_run_that_gets_worse_and_private_data_may_not(tmp_path, colours, tiny_model):
    public = write_folders(tmp_path / "public", train=0, test=10, seed=5) / "test"
    keywords = {"model": tiny_model, "epsilon": 8, "tune": "lp-fft", "lr": 3.0, "batch_size": 12, "patience": 2}
    run = hushtune.finetune(colours, public_data=public, out=tmp_path / "run", **keywords)
    assert (run.metrics["chosen_step"], len(run.metrics["public_accuracy"])) == (0, 3)
    assert run.metrics["accuracy"] > 0.9
    shutil.copy(colours / "train" / "red" / "0.png", public / "red" / "private.png")
    with pytest.raises(hushtune.HushtuneError, match="also private"):
        hushtune.finetune(colours, public_data=public, out=tmp_path / "other", **keywords)


def test_public_data_may_not_hold_a_private_patient(tmp_path, tiny_model):
    private, public = (write_patients(tmp_path / name, [1] * 9, seed) for seed, name in enumerate("ab"))
    with pytest.raises(hushtune.HushtuneError, match="9 units"):
        hushtune.finetune(private, model=tiny_model, epsilon=1, unit="patient", public_data=public, out=tmp_path / "r")


def test_tensors_of_unequal_shape_are_refused_before_the_charge(tmp_path):
    data = [(torch.rand(1, 6, 6 + number % 3), number % 2) for number in range(10)]
    with pytest.raises(hushtune.HushtuneError, match="differ in shape"):
        hushtune.finetune(data, model=nn.Sequential(nn.Flatten(), nn.Linear(36, 2)), epsilon=1, out=tmp_path / "run")
    assert not Ledger().entries()


@pytest.mark.parametrize("memory", [True, False])
def test_auto_tells_the_time_that_adapters_take_and_goes_on_if_it_cannot(
    memory, colours, tiny_model, tmp_path, monkeypatch, capsys
):
    def without_memory(work):
        raise torch.OutOfMemoryError

    if not memory:
        monkeypatch.setattr("hushtune.api.preview.timed", without_memory)
    run = hushtune.finetune(colours, model=tiny_model, epsilon=8, lp_share=0.5, out=tmp_path / "run")
    assert run.metrics["tune"] == "lp-lora" and ("Roughly, on this machine" in capsys.readouterr().err) == memory
