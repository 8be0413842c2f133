"""The float32 kernels, which the float64 tests never reach, agree with a float64 loop."""

import copy

import pytest
import torch
from support.clipping import clip_and_sum, cross_entropy, unit_gradients
from torch import nn

from hushtune.clipping import Clipper, gradients
from hushtune.support import products


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("cost", [0, 1e9])
@pytest.mark.parametrize("units", [None, [0, 1, 0, 1, 2, 2]])
def test_float32_equals_the_loop(cost, units, monkeypatch):
    products_run, onednn = [], products._onednn
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "_onednn", lambda *args: products_run.append(1) or onednn(*args))
    monkeypatch.setattr(gradients, "_COST_OF_STORING", cost)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 40, 1), nn.Tanh()),
        *(nn.Conv2d(40, 64, 3), nn.Flatten(2), nn.Linear(16, 20), nn.ReLU(True)),
        *(nn.Linear(20, 7).requires_grad_(False), nn.ReLU(True), nn.Linear(7, 2), nn.Flatten(), nn.Linear(128, 3)),
    )
    images, targets = torch.randn(6, 3, 10, 10), torch.arange(6) % 3
    loop = unit_gradients(copy.deepcopy(model).double(), cross_entropy, images.double(), targets, units)
    found = Clipper(model, cross_entropy, 0.1)(images, targets, units)
    for name, wanted in clip_and_sum(loop, 0.1).items():
        assert (found[name] - wanted).norm() < 1e-4 * wanted.norm(), name
    assert products_run
