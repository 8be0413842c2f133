"""The modes that damp a DINOv2's last blocks or train their norm layers, and how auto comes to choose them."""

import errno
import json
import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support.clinic import TASKS
from support.families import by_the_card
from support.federation import LocalFederation, site_run, write_world
from support.tiny import write_backbone, write_patients

import hushtune
from hushtune.auditing.datasets import whole
from hushtune.auditing.hooks import Hooks
from hushtune.auditing.subjects import LOCAL, Tuning
from hushtune.data import load_data
from hushtune.errors import OptionError
from hushtune.models.last_blocks import Pooling, damp, first_blocks, last_blocks
from hushtune.models.sources import load_backbone
from hushtune.options.data import DataOptions
from hushtune.options.finetune import FinetuneOptions
from hushtune.options.simulate import MethodOptions
from hushtune.privacy import mechanism
from hushtune.privacy.calibration import Request, make_plan
from hushtune.privacy.ledger import Ledger
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.randomness import Randomness
from hushtune.privacy.ranks import Ranks
from hushtune.single_site import tuning
from hushtune.tasks import make_task
from hushtune.training import recipe
from hushtune.training.learners.norms import NormLearner
from hushtune.training.likeness import LIKENESS, measure_likeness
from hushtune.training.model import TrainingModel
from hushtune.training.recipe import Recipe, choose_recipe
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex

pytestmark = pytest.mark.usefixtures("blank_figures")

PIXELS = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
FAMILIES = ["dinov2", "dinov2_with_registers"]
DAMPED = {f"encoder.layer.{block}.layer_scale{place}.lambda1" for block in (4, 5) for place in (1, 2)}
NORMS = {f"encoder.layer.{block}.norm{place}.weight" for block in (4, 5) for place in (1, 2)}


def write_deep(folder, family="dinov2"):
    """Six blocks, whose scales and biases aren't constant."""
    model = hf.AutoModel.from_pretrained(write_backbone(folder, family, blocks=6))
    for name, weight in model.named_parameters():
        if "norm" in name or "lambda" in name:
            weight.detach().add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_deep(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    table = write_patients(tmp_path_factory.mktemp("patients"), [1, 2, 3, 1] * 6)
    return load_data(table, DataOptions.build(unit="patient")).train


@pytest.fixture
def auto_takes_norms(monkeypatch):
    """At a test's size, the rule wouldn't."""
    monkeypatch.setattr(recipe, "_last_blocks_may_gain", lambda *_: True)
    monkeypatch.setattr(recipe, "_SIGNAL_FOR_NORMS", 0)


def weights_of(run):
    return next(run.path.rglob("model.safetensors"))


def changed(start, release):
    before, after = load_file(f"{start}/model.safetensors"), load_file(release / "model.safetensors")
    after = {name.partition(".")[2]: tensor for name, tensor in after.items()}
    return {name for name, tensor in before.items() if not tensor.equal(after[name])}


def learner_of(folder, classes):
    """After a made-up probe."""
    model = TrainingModel(load_backbone(folder), make_task("single", classes), torch.device("cpu"), "float32", 0)
    learner, generator = NormLearner(model, None), torch.Generator().manual_seed(0)
    model.classifier.transform = FeatureTransform(torch.ones(32), 0.3, torch.randn(32, 32, generator=generator) / 6)
    model.classifier.head.weight.detach().normal_(generator=generator)
    return learner


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_make_up_the_backbone(family, tmp_path):
    backbone = load_backbone(write_deep(tmp_path, family))
    parts = torch.nn.Sequential(first_blocks(backbone), *last_blocks(backbone), Pooling(backbone))
    torch.testing.assert_close(parts(PIXELS), backbone(PIXELS))


def test_damping_halves_the_last_blocks_once(deep):
    start, backbone = load_backbone(deep), load_backbone(deep)
    damp(backbone)
    damp(backbone)
    for (name, before), after in zip(start.network.dinov2.named_parameters(), backbone.parameters(), strict=True):
        assert after.equal(before / 2 if name in DAMPED else before)


@pytest.mark.parametrize("bound", [0.01, 0.5, math.inf])
def test_the_sum_on_stored_tokens_equals_a_loop_through_the_whole_model(bound, deep, patients, monkeypatch):
    learner, units = learner_of(deep, patients.classes), UnitIndex(patients.units)
    plan = make_plan([Request("backbone")], units.count, 1.0 if bound < math.inf else math.inf)
    examples, model = learner.examples(patients, units, Curator(plan, Randomness())), learner.model
    learner.load(learner.vector() * 1.3)
    monkeypatch.setattr(mechanism, "add_noise_", lambda total, deviation, randomness, scale: total.mul_(scale))
    pixels, expected = model.encoder.inputs(patients, range(len(patients))), 0
    losses = model.losses(model.classifier(pixels), torch.from_numpy(patients.labels))
    for loss in units.means(losses):
        parts = torch.autograd.grad(loss, learner.weights, retain_graph=True)
        term = torch.cat([(a * b).flatten() for a, b in zip(parts, learner.units(learner.weights), strict=True)])
        expected += term * min(1, bound / term.norm()) / units.count
    assert (examples.gradient("backbone", bound) - expected).norm() < 3e-3 * expected.norm()  # Tokens are float16.
    torch.testing.assert_close(examples.losses(), losses.detach(), atol=3e-3, rtol=3e-3)


def test_units_depend_on_the_head_and_the_transform_alone(deep):
    """A server and a resumed run meet the scales first when they have moved already."""
    fresh, moved = (learner_of(deep, "abc") for _ in range(2))
    for scale in moved.weights[:-2]:
        scale.detach().mul_(2)
    torch.testing.assert_close(moved.units(moved.weights), first := fresh.units(fresh.weights))
    fresh.weights[-2].detach().mul_(4)
    transform = fresh.model.classifier.transform
    fresh.model.classifier.transform = replace(transform, gain=2 * transform.gain)
    torch.testing.assert_close(fresh.units(fresh.weights)[0], first[0] / 8)


def test_units_follow_a_transform_that_changes_only_in_its_directions(deep):
    fresh, used = (learner_of(deep, "abc") for _ in range(2))
    before, transform = used.units(used.weights), used.model.classifier.transform
    for learner in (fresh, used):
        learner.model.classifier.transform = replace(transform, basis=transform.basis.flip(0))
    torch.testing.assert_close(after := used.units(used.weights), fresh.units(fresh.weights))
    assert not after[0].allclose(before[0])


def test_steps_on_the_scales_alone_lower_the_loss(deep, patients):
    learner, units, state = learner_of(deep, patients.classes), UnitIndex(patients.units), {}
    plan = make_plan([Request("backbone", 10)], units.count, math.inf)
    examples = learner.examples(patients, units, Curator(plan, Randomness()))
    learner.configure(recipe.NormSettings(10, units.count, 1.0, 0.3), True, False)
    before, scales = examples.losses().mean(), NormLearner.size(learner.model.backbone, 0)
    for _ in range(10):
        gradient = examples.gradient("backbone", math.inf)
        gradient[scales:] = 0
        learner.update_rule().step(learner.weights, gradient, state)
    assert examples.losses().mean() < 0.8 * before


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("tune", "changes"), [("damped", DAMPED), ("lp-norms", NORMS), ("damped-norms", DAMPED | NORMS)]
)
def test_a_release_is_a_stock_model_with_just_these_changes(family, tune, changes, colours, tmp_path):
    model, image = write_deep(tmp_path / "model", family), colours / "test/red/0.png"
    run = hushtune.finetune(colours, model=model, tune=tune, epsilon=8, out=tmp_path / "run")
    assert changed(model, run.path / "release") == changes and hushtune.verify(run.path)
    expected = hushtune.load(run.path).predict_proba([image])
    np.testing.assert_allclose(by_the_card(run.path / "release", image).softmax(1), expected, atol=1e-4)


def test_a_damped_release_is_not_damped_again_and_has_no_parent_but_itself(deep, colours, tmp_path):
    options = {"tune": "damped", "epsilon": 8}
    first, _ = (hushtune.finetune(colours, model=deep, out=tmp_path / name, **options) for name in "ab")
    hushtune.finetune(colours, model=deep, out=tmp_path / "without", tune="damped", epsilon=math.inf)
    child = hushtune.finetune(colours, model=str(first.path / "release"), out=tmp_path / "child", **options)
    scales = [load_file(run.path / "release/model.safetensors")[f"dinov2.{min(DAMPED)}"] for run in (first, child)]
    assert torch.equal(*scales) and child.statement["guarantee"] and len(child.statement["parents"]) == 1


@pytest.mark.parametrize("tune", ["damped", "lp-norms"])
@pytest.mark.parametrize("model", ["vit", "dinov2", "cnn", "module"])
def test_another_model_is_refused_before_the_charge(model, tune, deep, colours, tmp_path):
    if model == "module":
        model = hf.AutoModelForImageClassification.from_pretrained(deep)
    elif model != "cnn":
        model = write_backbone(tmp_path / "model", model, blocks=2 if model == "dinov2" else 3)
    with pytest.raises(OptionError, match=r"last blocks of a DINOv2.*--tune lp"):
        hushtune.finetune(colours, model=model, tune=tune, epsilon=8, out=tmp_path / "run")
    assert not Ledger().begun and not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["finetune", "simulate", "audit"])
def test_a_disk_too_small_for_the_tokens_is_refused_before_the_charge(command, deep, colours, tmp_path, monkeypatch):
    def allocate(_, offset, size):
        if size > 120 * 17 * 16 * 2:  # The tokens would fit, but not beside the probe's features.
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", allocate, raising=False)
    own = {"method": "fedavg", "sites": 2} if command == "simulate" else {}
    with pytest.raises(hushtune.HushtuneError, match=r"scratch file .* quota exceeded.* HUSHTUNE_CACHE"):
        getattr(hushtune, command)(colours, model=deep, tune="lp-norms", epsilon=8, out=tmp_path / "run", **own)
    assert not Ledger().begun and not (tmp_path / "run").exists()


def test_stored_tokens_hold_no_file_open_and_leave_none_behind(deep, patients, tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTUNE_CACHE", str(tmp_path))
    front = learner_of(deep, patients.classes).front
    before, kept = len(os.listdir("/dev/fd")), [front.extract_to_disk(patients) for _ in range(5)]
    assert len(os.listdir("/dev/fd")) <= before and not list(tmp_path.iterdir())
    assert kept[0].equal(front.extract(patients).half())


def test_a_rank_keeps_its_own_units_and_sums_what_one_process_would(deep, patients, monkeypatch):
    learner, units = learner_of(deep, patients.classes), UnitIndex(patients.units)
    plan = make_plan([Request("backbone")], units.count, math.inf)
    monkeypatch.setattr(Ranks, "_exchange", lambda *_: None)
    alone, *ranks, idle = (
        learner.examples(patients, units, Curator(plan, Randomness(), ranks=Ranks(*place)))
        for place in ((0, 1), (0, 2), (1, 2), (units.count, units.count + 1))
    )
    assert sum(len(rank._tokens) for rank in ranks) == len(patients) + 1  # Every rank has the first image.
    sums = [rank.gradient("backbone", 0.1) for rank in (*ranks, idle)]
    torch.testing.assert_close(sum(sums), alone.gradient("backbone", 0.1))


def test_one_site_trains_the_norms_as_finetune_does(deep, colours, tmp_path):
    options = {"model": deep, "tune": "damped-norms", "epsilon": math.inf, "precision": "float32"}
    options |= {"batch_size": 120, "epochs": 4}
    runs = [
        hushtune.finetune(colours, out=tmp_path / "one", **options),
        hushtune.simulate(colours, out=tmp_path / "site", method="fedavg", sites=1, **options),
    ]
    start = load_file(f"{deep}/model.safetensors")[min(NORMS)]
    one, site = (load_file(weights_of(r))[f"dinov2.{min(NORMS)}"] - start for r in runs)
    assert (one - site).norm() < 0.02 * one.norm()


@pytest.mark.parametrize("epsilon", [50, math.inf])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_learns(task, epsilon, deep, clinic, tmp_path):
    options = {"model": deep, "unit": "patient", "test_share": 0.25, "epsilon": epsilon, **TASKS[task]}
    scores = hushtune.finetune(clinic, tune="damped-norms", out=tmp_path / "run", **options).metrics
    assert scores["mae"] < 0.6 * scores["baseline_mae"] if "mae" in scores else scores["auroc"] > 0.85


@pytest.mark.parametrize("own", [{"method": "rc-dpfl"}, {"method": "fedavg", "secure_sum": True}, {"method": "ifca"}])
def test_a_federation_trains_the_norms(own, deep, colours, tmp_path):
    options = {"model": deep, "tune": "damped-norms", "epsilon": 50, "sites": 3}
    run = hushtune.simulate(colours, out=tmp_path / "run", **options, **own)
    assert run.metrics["accuracy"] > 0.8 and hushtune.verify(run.path)
    assert changed(deep, next((run.path / "release").rglob("model.safetensors")).parent) == DAMPED | NORMS


def test_a_federation_trains_a_damped_probe_by_local_steps(deep, colours, tmp_path):
    run = hushtune.simulate(colours, model=deep, tune="damped", epsilon=50, sites=3, rounds=5, out=tmp_path / "run")
    assert run.metrics["accuracy"] > 0.8 and changed(deep, run.path / "release/model") == DAMPED


def test_deployed_sites_train_the_norms(deep, tmp_path):
    world = write_world(tmp_path / "world")
    (world / "models/deep").symlink_to(deep)
    federation = LocalFederation(world, tmp_path / "federation", models=["deep"], cap=100)
    out = federation.submit({"method": "fedavg", "model": "deep", "tune": "damped-norms", "epsilon": 50})
    federation.close()
    assert changed(deep, out / "release/model") == DAMPED | NORMS and hushtune.verify(out)
    own = site_run(tmp_path / "federation/north", out)
    assert json.loads((own / "private/metrics.json").read_text())["accuracy"] > 0.6


def test_the_likeness_is_the_mean_cosine_even_under_noise(deep, patients):
    encoder, units = learner_of(deep, patients.classes).model.encoder, UnitIndex(patients.units)
    directions = units.means(torch.nn.functional.normalize(encoder.extract(patients)))

    def measured(epsilon, seed=0):
        plan = make_plan([Request(LIKENESS)], units.count, epsilon)
        return measure_likeness(encoder, patients, units, Curator(plan, Randomness(seed)))

    assert measured(math.inf) == pytest.approx(exact := float((directions @ directions.T).mean()), abs=1e-5)
    assert np.mean([measured(5, seed) for seed in range(60)]) == pytest.approx(exact, abs=0.04)


def test_the_likeness_of_a_sample_leaves_no_trace_of_it_in_the_cache(deep, patients, tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTUNE_CACHE", str(tmp_path))
    encoder, units = learner_of(deep, patients.classes).model.encoder, UnitIndex(patients.units)
    for batch in (12, 0.01):  # The second sample is empty.
        curator = Curator(make_plan([Request(LIKENESS, 1, batch)], units.count, 1.0), Randomness(0))
        assert math.isfinite(measure_likeness(encoder, patients, units, curator))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("likeness", "tune"), [(0.6, "damped-norms"), (0.4, "lp-norms")])
@pytest.mark.parametrize("stop_at", [("feature-scale", 0), ("backbone", 3)])
@pytest.mark.usefixtures("auto_takes_norms")
def test_auto_damps_alike_images_and_resumes_with_that_answer(
    likeness, tune, stop_at, deep, colours, tmp_path, monkeypatch, capsys
):
    answers, sample = [likeness] * 2, Curator.sample
    monkeypatch.setattr(tuning, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(
        "hushtune.training.noisy_sums.measure_likeness", lambda *given: (measure_likeness(*given), answers.pop())[1]
    )
    options = {"model": deep, "epsilon": 8, "insecure_noise_seed": 1}
    whole = hushtune.finetune(colours, out=tmp_path / "whole", **options)
    assert "Roughly, on this machine" in capsys.readouterr().err
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Curator, "sample", lambda c, name: 1 / 0 if (name, c.used[name]) == stop_at else sample(c, name))
        hushtune.finetune(colours, out=tmp_path / "run", **options)
    run = hushtune.finetune(colours, out=tmp_path / "run", resume=True, **options)
    weights = [weights_of(own) for own in (whole, run)]
    torch.testing.assert_close(*map(load_file, weights))
    assert run.metrics["tune"] == tune and run.metrics["knn_accuracy"] == whole.metrics["knn_accuracy"]
    assert changed(deep, weights[1].parent) == NORMS | (DAMPED if likeness > 0.5 else set())


def test_a_probe_alone_resumes_with_that_answer_too(deep, colours, tmp_path, monkeypatch):
    answers, sample = [0.6] * 2, Curator.sample
    monkeypatch.setattr(recipe, "_last_blocks_may_gain", lambda *_: True)
    monkeypatch.setattr(
        "hushtune.training.noisy_sums.measure_likeness", lambda *given: (measure_likeness(*given), answers.pop())[1]
    )
    options = {"model": deep, "epsilon": 8, "insecure_noise_seed": 1}
    whole = hushtune.finetune(colours, out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Curator, "sample", lambda c, name: 1 / 0 if c.used[name] == 3 else sample(c, name))
        hushtune.finetune(colours, out=tmp_path / "run", **options)
    run = hushtune.finetune(colours, out=tmp_path / "run", resume=True, **options)
    torch.testing.assert_close(*(load_file(weights_of(own)) for own in (whole, run)))
    assert run.metrics["tune"] == "damped"


@pytest.mark.usefixtures("auto_takes_norms")
def test_the_likeness_is_paid_for_within_epsilon(deep, colours, tmp_path):
    run = hushtune.finetune(colours, model=deep, epsilon=3, out=tmp_path / "run")
    (party,) = run.statement["parties"]
    assert LIKENESS in [use["name"] for use in party["mechanisms"]]
    assert 2.97 <= party["epsilon"] <= 3 and hushtune.verify(run.path)


@pytest.mark.usefixtures("auto_takes_norms")
def test_an_audit_finds_no_fault(deep, colours, tmp_path):
    results = hushtune.audit(colours, model=deep, epsilon=3, gradient_canaries=50, out=tmp_path / "audit")
    assert not results.refuted


@pytest.mark.parametrize(("likeness", "tune", "changes"), [(0.6, "damped", DAMPED), (0.4, "lp", set())])
def test_with_less_signal_auto_trains_a_probe_alone(likeness, tune, changes, deep, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "_last_blocks_may_gain", lambda *_: True)
    monkeypatch.setattr("hushtune.training.noisy_sums.measure_likeness", lambda *_: likeness)
    options = {"model": deep, "epsilon": 8, "insecure_noise_seed": 0}
    # These fill the cache with features of both kinds.
    runs = {mode: hushtune.finetune(colours, tune=mode, out=tmp_path / mode, **options) for mode in ("lp", "damped")}
    run = hushtune.finetune(colours, out=tmp_path / "run", **options)
    own, *heads = (load_file(weights_of(r))["classifier.weight"] for r in (run, *runs.values()))
    gaps = {mode: (own - head).norm() for mode, head in zip(runs, heads, strict=True)}
    assert gaps.pop(tune) < 0.2 * min(gaps.values())
    assert run.metrics["tune"] == tune and changed(deep, weights_of(run).parent) == changes


def test_each_training_of_an_audit_starts_undamped_and_measures_the_likeness(deep, patients, monkeypatch):
    answers = [0.1, 0.9]
    monkeypatch.setattr(recipe, "_last_blocks_may_gain", lambda *_: True)
    monkeypatch.setattr("hushtune.training.noisy_sums.measure_likeness", lambda *_: answers[-1])
    options, task = FinetuneOptions.build(out="unused", epsilon=3), make_task("single", patients.classes)

    def outputs(subject):
        return subject.train({LOCAL: whole(patients)}, Hooks(), 0)(LOCAL, patients)

    first, second = (Tuning(options, load_backbone(deep), 50, task).resized({LOCAL: 24}) for _ in range(2))
    assert first.quick  # So it gets a probe's shadow models.
    damped, _ = outputs(first), answers.pop()
    assert outputs(first).equal(plain := outputs(second)) and not plain.allclose(damped)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has the sizes of DINOv2-small that the rule reads."""
    folder = write_backbone(tmp_path_factory.mktemp("small"))
    config = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, mlp_ratio=1, image_size=32, patch_size=16)
    hf.Dinov2Model(config).save_pretrained(folder)
    return load_backbone(folder)


@pytest.mark.parametrize(
    ("units", "classes", "given", "tune"),
    [
        (5500, 7, {}, "lp-norms, perhaps damped"),
        (2500, 8, {}, "lp, perhaps damped"),
        (5500, 7, {"epsilon": 3}, "lp, perhaps damped"),
        (5500, 7, {"epsilon": 1}, "lp"),
        (1200, 4, {}, "lp"),  # Too little signal.
        (2500, 20, {}, "lp"),  # The probe needs it all.
        (2500, 2, {}, "lp"),  # The head is far smaller than the norm layers.
        (2500, 8, {"epochs": 40}, "lp"),
        (2500, 8, {"epsilon": math.inf}, "lp"),
        (30000, 8, {}, "lp-lora"),
    ],
)
def test_the_rule_of_auto(units, classes, given, tune, small):
    options, task = {"epsilon": 8} | given, make_task("single", list(map(str, range(classes))))
    chosen = choose_recipe(FinetuneOptions.build(out="unused", **options), "auto", small, units, task)
    assert chosen.tune + ", perhaps damped" * bool(chosen.likeness_batch) == tune
    assert Recipe.from_json(chosen.to_json()) == chosen
    federated = choose_recipe(MethodOptions.build(**options), "auto", small, units, task)
    assert federated.tune != "lp-norms" and not federated.likeness_batch


@pytest.mark.usefixtures("auto_takes_norms")
def test_a_damped_model_pays_for_no_likeness(deep):
    damp(backbone := load_backbone(deep))
    chosen = choose_recipe(
        FinetuneOptions.build(out="unused", epsilon=3), "auto", backbone, 100, make_task("single", "ab")
    )
    assert chosen.tune == "lp-norms" and not chosen.likeness_batch
