import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hushtune
from hushtune.models.backbone import load_backbone
from hushtune.models.classifier import Classifier
from hushtune.options.finetune import FinetuneOptions
from hushtune.single_site import recipe
from hushtune.single_site.optimizer import BackboneAdam
from hushtune.single_site.recipe import BackboneSettings
from hushtune.single_site.tuning import FineTuning

ROW_SCALES = torch.tensor([1e-4, 0.2, 1.0, 1.0])


def first_step(lora_rank=None, lr=None, by_row=True):
    """How far each row of a convolution, or of its adapter's output, moves. Adam's first step is its step size."""
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    with torch.no_grad():
        network[0].weight.copy_(ROW_SCALES.view(4, 1, 1, 1))
    model = Classifier(load_backbone(network, image_size=8), 2)
    model.unfreeze(lora_rank)
    optimizer = BackboneAdam(model, BackboneSettings(1, 1, 1.0, lora_rank, 0.01, 0.01, lr, by_row), 1.0)
    layer = model.backbone.network[0]
    weight = layer.lora_B["default"].weight if lora_rank else layer.weight
    before = weight.detach().clone()
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    return (before - weight.detach()).flatten(1).mean(1)


def test_a_faint_filter_moves_in_proportion_to_itself():
    whole = ROW_SCALES.square().mean().sqrt()
    torch.testing.assert_close(first_step(), 0.01 * ROW_SCALES.clamp(max=whole), rtol=1e-3, atol=0)


def test_an_adapter_spares_the_faint_filters_of_its_layer():
    moves = first_step(lora_rank=2)
    shares = (ROW_SCALES / ROW_SCALES.square().mean().sqrt()).clamp(max=1)
    torch.testing.assert_close(moves / moves.max(), shares, rtol=1e-3, atol=0)


def test_a_given_step_size_applies_to_every_row():
    assert first_step(lr=0.003).tolist() == pytest.approx([0.003] * 4, rel=1e-3)


def test_stored_settings_without_the_row_rule_keep_one_step_size_a_tensor():
    assert not BackboneSettings(1, 1, 1.0, None, 0.01, 0.01, None).by_row
    torch.testing.assert_close(first_step(by_row=False), 0.01 * ROW_SCALES.square().mean().sqrt().expand(4))


def test_every_tensor_moves_by_plain_adams_step_times_its_rows_shares():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten(), nn.Linear(4, 5), nn.Linear(5, 2))
    model = Classifier(load_backbone(network, image_size=8), 2)
    model.unfreeze(None)
    plain, settings = copy.deepcopy(model), BackboneSettings(3, 1, 1.0, None, 0.01, 0.01, None)
    optimizers = BackboneAdam(model, replace(settings, by_row=True), 1.0), BackboneAdam(plain, settings, 1.0)
    starts = {name: tensor.clone() for name, tensor in model.trained().items()}
    for _ in range(settings.steps):
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    for name, start in starts.items():
        move = plain.trained()[name] - start
        if name.startswith("backbone") and start.dim() > 1:
            for row, weights in zip(move, start, strict=True):
                row *= min(1, (weights.square().mean() / start.square().mean()).sqrt())
        torch.testing.assert_close(model.trained()[name] - start, move, rtol=1e-3, atol=1e-7)
    assert optimizers[0].state_dict()["param_groups"] == optimizers[1].state_dict()["param_groups"]


class OwnAdapter(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)
        self.lora_A, self.lora_B = nn.Parameter(torch.ones(1, 3)), nn.Parameter(torch.zeros(4, 1))

    def forward(self, inputs):
        return super().forward(inputs) + inputs @ (self.lora_B @ self.lora_A).T


def test_a_users_own_adapter_trains_as_ordinary_weights(tmp_path, colours, monkeypatch):
    monkeypatch.setattr(recipe, "_SMALL_NETWORK", 0)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), OwnAdapter(), nn.Linear(4, 3))
    run = hushtune.finetune(colours, model=network, image_size=8, epsilon=8, tune="lp-fft", out=tmp_path / "run")
    assert run.metrics["settings"]["backbone"]["by_row"]
    assert load_file(run.path / "release" / "model.safetensors")["2.lora_B"].any()


def test_a_fresh_head_gets_the_larger_part_of_the_gradient_and_keeps_its_logits(monkeypatch):
    monkeypatch.setattr(recipe, "_SMALL_NETWORK", 0)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 256), nn.Linear(256, 3))
    network[1].weight.detach().mul_(0.01)  # Faint features, so the head's gradient is small.
    network[1].bias.detach().zero_()
    pixels, label = torch.rand(1, 3, 8, 8), torch.tensor([1])

    def logits_and_lead(**changes):
        backbone = load_backbone(network, image_size=8)
        chosen = recipe.choose_recipe(FinetuneOptions.build(out="unused", epsilon=1, tune="fft"), backbone, 1000, 3)
        chosen = replace(chosen, backbone=replace(chosen.backbone, **changes))
        tuning = FineTuning(backbone, chosen, 3, torch.device("cpu"), private=True)
        norms = {name: float(part.norm()) for name, part in tuning.clipper(pixels, label).items()}
        logits = nn.functional.linear(backbone(pixels), *tuning.raw_head())
        torch.testing.assert_close(tuning.model(pixels), logits)
        return logits, norms["head.weight"] / norms["backbone.network.1.weight"]

    (plain, without), (boosted, lead) = logits_and_lead(head_lead=0.0), logits_and_lead()
    torch.testing.assert_close(boosted, plain)
    assert without < 0.1
    assert 2 < lead < 8
