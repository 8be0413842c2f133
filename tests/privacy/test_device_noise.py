"""The accelerator's generator. It is made of tensor operations, so it runs on a CPU as well."""

import numpy as np
import pytest
import torch
from scipy import stats

from hushtune.privacy import device_noise, randomness
from hushtune.privacy.noise import add_noise_
from hushtune.privacy.randomness import Randomness

DEVICES = [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]
PIECE = 8 * 2**14


@pytest.fixture(params=DEVICES, ids=str)
def device(request, monkeypatch):
    """A device that draws its own numbers, in several pieces, and never by the CPU's sampler."""
    monkeypatch.setattr(randomness, "_DRAW_THEIR_OWN", (request.param.type,))
    monkeypatch.setattr(randomness, "_normal", None)
    monkeypatch.setattr(device_noise, "_BLOCKS_AT_ONCE", PIECE // 8)
    device_noise.works_on.cache_clear()
    yield request.param
    device_noise.works_on.cache_clear()


def test_the_stream_is_that_of_the_standard(device):
    """The first two test vectors of RFC 8439, appendix A.1."""
    first, second = device_noise.key_stream(bytes(32), 2, device).T.cpu().contiguous().numpy()
    assert first.tobytes().hex().startswith("76b8e0ada0f13d90405d6ae55386bd28")
    assert second.tobytes().hex().startswith("9f07e7be5551387a98ba977c732d080d")
    assert device_noise.works_on(device)


def test_noise_is_normal_and_independent(device):
    source, like = Randomness(0), torch.empty(3, 2**19 + 1, device=device)
    drawn = source.normal_like(like)
    assert (drawn.shape, drawn.device) == (like.shape, like.device)
    noise, again = (part.cpu().double().flatten().numpy() for part in (drawn, source.normal_like(like)))
    edges = np.array([-np.inf, *np.linspace(-4, 4, 65), np.inf])
    assert stats.chisquare(np.histogram(noise, edges)[0], np.diff(stats.norm.cdf(edges)) * len(noise)).pvalue > 0.001
    assert noise.std() == pytest.approx(1, abs=0.002)
    pairs = [(noise, again), *((noise[lag:], noise[:-lag]) for lag in (1, PIECE // 8, PIECE // 2, PIECE))]
    for one, other in pairs:
        assert max(abs(np.corrcoef(one**power, other**power)[0, 1]) for power in (1, 2)) < 0.004


def test_a_noisy_sum_is_rounded_to_the_grid_on_the_device_too(device):
    vector = torch.rand(2**20 + 1, device=device)
    exact = vector.double() + 3 * Randomness(0).normal_like(vector).double()
    add_noise_(vector, 3.0, Randomness(0), scale=0.5)
    torch.testing.assert_close(vector, ((exact * 1024 / 3).round() * 1.5 / 1024).float(), rtol=0, atol=0)


def test_extreme_words_give_far_tails_and_no_nan(device):
    words = torch.tensor([[0, -1]], dtype=torch.int32, device=device).repeat(4, 1)
    noise = device_noise._box_muller(words)
    assert 11 < noise[0] < 12
    assert noise.isfinite().all()


def test_every_word_of_the_radius_counts_in_the_tails(device):
    digits = np.array([[1, 2**30, 0], [0, 2**30, 0], [0, 1, 2**30], [0, 0, 2**20], [0, 0, 1]])
    words = torch.tensor(np.c_[digits, np.zeros(5)].T.copy(), dtype=torch.int32, device=device)
    uniform = digits @ 2.0 ** np.array([-31, -62, -93]) + 2.0**-94
    np.testing.assert_allclose(device_noise._box_muller(words)[:5].cpu(), np.sqrt(-2 * np.log(uniform)), rtol=1e-5)


def test_masks_are_uniform_fresh_and_made_on_the_device(device):
    source = Randomness(0)
    drawn, again = (source.uniform((3, 2**19 + 1), device).cpu() for _ in range(2))
    assert torch.equal(
        drawn.flatten(), device_noise.uniform(Randomness(0).generator.bytes, drawn.numel(), device).cpu()
    )
    assert (drawn == again).float().mean() < 1e-5
    assert drawn.shape == (3, 2**19 + 1)
    assert 0 <= drawn.min() <= drawn.max() < 1
    assert stats.kstest(drawn.flatten(), "uniform").pvalue > 0.001


def test_a_device_that_miscomputes_the_cipher_is_not_used(device, monkeypatch):
    wanted = np.random.Generator(Randomness(0).generator.bit_generator).random(2**20 + 1, np.float32)
    monkeypatch.setattr(device_noise, "_mix_", lambda total, term, turned, bits: total.add_(term))
    assert np.array_equal(Randomness(0).uniform(wanted.shape, device).cpu(), wanted)
