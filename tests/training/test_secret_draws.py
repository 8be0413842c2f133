"""The fast samplers have the distributions of the ones they stand in for."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional as F

from hushtune.privacy import randomness
from hushtune.privacy.randomness import Randomness
from hushtune.training.dropout import SecretDraws, rekeyed_generators


@pytest.fixture(scope="module")
def noise():
    return Randomness(0).normal_like(torch.empty(3 * 2**20 + 1)).double().numpy()


def test_noise_is_normal_out_to_its_tails(noise):
    edges = np.array([-np.inf, *np.linspace(-4.25, 4.25, 69), np.inf])
    assert stats.chisquare(np.histogram(noise, edges)[0], np.diff(stats.norm.cdf(edges)) * len(noise)).pvalue > 0.001
    assert noise.std() == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("lag", [1, randomness._CACHED // 2, randomness._CACHED, randomness._BLOCK])
def test_noise_is_independent_across_pairs_and_blocks(noise, lag):
    for values in (noise, noise**2):
        assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.003


def test_noise_reaches_past_ten_deviations():
    zeros = SimpleNamespace(random_raw=lambda size: np.zeros(size, np.uint64))
    extreme = SimpleNamespace(bit_generator=zeros, random=lambda size: np.full(size, 1 - 2.0**-53))
    assert 10 < randomness._normal(2, extreme)[0] < 11


def test_threads_change_nothing(noise, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert np.array_equal(Randomness(0).normal_like(torch.empty(len(noise))).numpy(), noise)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_of_any_shape(shape, dtype):
    drawn = Randomness().normal_like(torch.empty(shape, dtype=dtype))
    assert (drawn.shape, drawn.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 0.3),
        lambda x: F.dropout(x.clone(), 0.3, inplace=True),
        lambda x: F.dropout1d(x[..., 0], 0.3),
        lambda x: F.dropout2d(x, 0.3),
        lambda x: F.dropout3d(x[..., None], 0.3),
        lambda x: torch.bernoulli(x * 0.3),
        lambda x: x.clone().bernoulli_(0.3),
        lambda x: torch.rand(x.shape),
        torch.randn_like,
    ],
)
def test_secret_draws_match_those_of_torch(draw):
    ones, results = torch.ones(100, 100, 2, 2), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        with SecretDraws(Randomness(0)):
            results.append(draw(ones))
    found, wanted = results[0], draw(ones)
    assert torch.equal(*results)  # torch's generator plays no part.
    assert (
        stats.ks_2samp(*(values.flatten(2)[..., 0].flatten() for values in (found, wanted)), method="asymp").pvalue
        > 0.001
    )
    assert float(found.diff(dim=2).eq(0).float().mean()) == pytest.approx(
        float(wanted.diff(dim=2).eq(0).float().mean()), abs=0.03
    )


def test_a_seed_does_not_give_away_the_rekeyed_generator():
    with rekeyed_generators(Randomness(0)):
        drawn = torch.rand(5000)
        torch.manual_seed(torch.initial_seed())
        assert not torch.equal(drawn, torch.rand(5000))
    assert stats.kstest(drawn, "uniform").pvalue > 0.001
