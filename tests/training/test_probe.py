import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import hushtune
from hushtune.tasks import make_task
from hushtune.training import transform as stages
from hushtune.training.probe import ProbeData
from hushtune.training.transform import FeatureTransform
from hushtune.training.units import UnitIndex

TASK = make_task("single", ())


def loop(head, rows, labels, ids, chosen, bound):
    total = torch.zeros_like(head)
    for unit in chosen:
        weight = head.clone().requires_grad_()
        torch.nn.functional.cross_entropy(rows[ids == unit] @ weight.T, labels[ids == unit]).backward()
        if weight.grad.isfinite().all():
            total += weight.grad * min(1.0, bound / max(float(weight.grad.norm()), 1e-300))
    return total


@given(st.integers(0, 999), st.sampled_from([1, 3, 9]), st.sampled_from([0.05, 1.0, math.inf]), st.booleans())
def test_the_closed_form_equals_a_loop(seed, largest, bound, poisoned):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.repeat_interleave(torch.randint(1, largest + 1, (12,), generator=generator))
    ids = ids[torch.randperm(len(ids), generator=generator)]
    rows = torch.randn(len(ids), 6, dtype=torch.float64, generator=generator)
    labels = torch.randint(4, (len(ids),), generator=generator)
    head = torch.randn(4, 6, dtype=torch.float64, generator=generator)
    if poisoned:
        rows[0, 0], rows[1, 1] = math.nan, math.inf
    for chosen in (torch.arange(12), torch.arange(0, 12, 3), torch.arange(0)):
        found = ProbeData(rows.clone(), labels, UnitIndex(ids), TASK).clipped_sum(head, chosen, bound)
        assert found.bound == bound
        torch.testing.assert_close(found.vector, loop(head, rows, labels, ids, chosen, bound), atol=1e-8, rtol=0)


@pytest.mark.parametrize("scale", [1.0, 1e3, 1e5, 1e18])
def test_the_bound_holds_in_float32_when_a_units_gradients_cancel(scale):
    generator = torch.Generator().manual_seed(0)
    head = torch.zeros(3, 50)
    for _ in range(20):
        row = torch.randn(50, generator=generator)
        rows = scale * torch.stack([row, -row + 1e-4 * torch.randn(50, generator=generator)])
        data = ProbeData(rows, torch.tensor([0, 0]), UnitIndex([0, 0]), TASK)
        assert float(data.clipped_sum(head, torch.tensor([0]), 0.25).vector.norm()) <= 0.25 * 1.0001


@pytest.mark.parametrize("stage", list(stages.BOUNDS))
@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e10, math.nan])
def test_each_stage_has_its_stated_sensitivity(stage, scale):
    rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    rows[0] *= scale
    transform = FeatureTransform(torch.zeros(8), 0.4)
    with_row, without = (stages.stage_sum(stage, transform, part) for part in (rows, rows[1:]))
    assert float((with_row.vector - without.vector).norm()) <= with_row.bound * 1.0001


def blobs(count):
    generator = np.random.default_rng(0)
    labels = generator.integers(5, size=count)
    mixing = generator.normal(size=(32, 32)) * np.geomspace(1, 0.05, 32)[:, None]
    features = (0.5 * generator.normal(size=(5, 32))[labels] + generator.normal(size=(count, 32))) @ mixing + 3
    return torch.tensor(features, dtype=torch.float32), torch.tensor(labels)


class Scaled(torch.nn.Flatten):
    """A backbone without weights, whose features are its input at some scale."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, pixels):
        return super().forward(pixels) * self.scale


@pytest.fixture
def accuracy(tmp_path_factory, blank_figures):
    def train(epsilon, scale=1.0):
        features, labels = blobs(6000)
        parts = zip(features.view(-1, 1, 4, 8).split(3000), labels.split(3000), strict=True)
        data, test = (torch.utils.data.TensorDataset(*part) for part in parts)
        keywords = {"model": Scaled(scale), "out": tmp_path_factory.mktemp("run"), "insecure_noise_seed": 0}
        return hushtune.finetune(data, test=test, epsilon=epsilon, **keywords).metrics["accuracy"]

    return train


def test_without_privacy_the_probe_matches_logistic_regression(accuracy):
    features, labels = blobs(6000)
    reference = LogisticRegression(max_iter=500).fit(features[:3000], labels[:3000])
    assert accuracy(math.inf) >= reference.score(features[3000:], labels[3000:]) - 0.01


def test_the_scale_of_the_features_does_not_matter(accuracy):
    assert accuracy(3, 1e-3) == pytest.approx(accuracy(3, 1e3), abs=0.005)
    assert accuracy(3) > accuracy(math.inf) - 0.06


@pytest.mark.parametrize("size", [1, 2])
def test_the_bound_holds_when_a_residual_underflows_beside_a_huge_row(size):
    rows, head = torch.zeros(size, 2), torch.zeros(100, 2)
    rows[:, 0], rows[:, 1], head[1:, 1] = 1e18, 1.0, -53.0
    data = ProbeData(rows, torch.zeros(size, dtype=torch.int64), UnitIndex([0] * size), TASK)
    assert float(data.clipped_sum(head, torch.tensor([0]), 1e-6).vector.double().norm()) <= 1.0001e-6
