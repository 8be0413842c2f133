import copy
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from hushtune.errors import BudgetError
from hushtune.privacy.mechanism import Contributor, Curator, aggregate
from hushtune.privacy.plan import Channel, Mechanism, Plan
from hushtune.privacy.randomness import Randomness
from hushtune.privacy.ranks import Ranks
from hushtune.privacy.sums import ClippedSum, NormedRows, clip_rows


def empty(size=1, bound=1.0):
    return ClippedSum(bound, [size], torch.zeros(0))


def curator(rate=1.0, count=1, channels=(), seed=0, **keywords):
    plan = Plan(200, 1.0, 1e-5, (Mechanism("m", rate, 3.0, count, channels),))
    return Curator(plan, Randomness(seed), **keywords)


def test_noise_is_gaussian_of_the_bound_times_the_multiplier_over_the_expected_size():
    noise = curator(rate=0.1).sample("m").release(empty(200_000, bound=0.5))
    assert stats.kstest(noise.numpy() / (3.0 * 0.5 / 20), "norm").pvalue > 0.01
    assert float(noise.std()) == pytest.approx(3.0 * 0.5 / 20, rel=0.01)


def test_no_global_seed_reaches_samples_or_noise():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        sample = curator(rate=0.5, seed=None).sample("m")
        draws.append((sample.units.tolist(), sample.release(empty(4)).tolist()))
    assert draws[0][0] != draws[1][0]
    assert draws[0][1] != draws[1][1]


def test_the_secret_generator_cannot_be_copied():
    with pytest.raises(TypeError):
        copy.deepcopy(Randomness())


def test_sampling_is_poisson():
    source = curator(rate=0.1, count=3000)
    drawn = torch.zeros(3000, 200)
    for row in drawn:
        row[source.sample("m").units] = 1
    assert float(drawn.sum(1).var()) == pytest.approx(200 * 0.1 * 0.9, rel=0.1)  # A fixed size would give 0.
    assert float((drawn.mean(0) - 0.1).abs().max()) < 0.025
    assert float((drawn[1:] * drawn[:-1]).mean()) == pytest.approx(0.01, rel=0.05)  # Shuffling would give less.


def test_ranks_hold_each_unit_once():
    units = [curator(ranks=Ranks(rank, 3)).sample("m").units for rank in range(3)]
    assert sorted(torch.cat(units).tolist()) == list(range(200))


def test_uses_past_the_plan_raise_also_after_a_restart():
    first = curator(count=2)
    sample = first.sample("m")
    sample.release(empty())
    with pytest.raises(BudgetError, match="already"):
        sample.release(empty())
    restarted = curator(count=2, used=first.used)
    restarted.sample("m")
    for name in ("m", "unplanned"):
        with pytest.raises(BudgetError):
            restarted.sample(name)


@pytest.mark.parametrize("bound", [math.inf, math.nan, 1e-30])
def test_sums_that_the_bound_may_not_hold_for_are_refused(bound):
    with pytest.raises(BudgetError):
        curator().sample("m").release(empty(2, bound))


def test_only_a_trusted_channel_leaves_without_noise():
    channels = (Channel("local", 3 * 2**0.5), Channel("global", 3 * 2**0.5, trusted=True))
    sample = curator(channels=channels).sample("m")
    assert sample.entrust(clip_rows(torch.ones(1, 2), 2.0), "global").tolist() == [1, 1]
    with pytest.raises(BudgetError, match="trusts no server"):
        sample.entrust(empty(), "local")


def test_server_noise_satisfies_the_most_exposed_site_even_when_it_drops_out():
    roster = {"large": Contributor(1 / 2000, 1.0, 5.0), "small": Contributor(1 / 20, 2.0, 4.0)}
    zeros = torch.zeros(100_000)
    assert float(aggregate({"large": zeros}, roster, zeros, Randomness(0)).std()) == pytest.approx(0.4, rel=0.02)


@given(st.integers(0, 1000), st.floats(0.01, 10), st.sampled_from([1.0, 1e6, 1e30, math.inf, math.nan]))
def test_one_row_moves_a_clipped_sum_by_the_bound_at_most(seed, bound, scale):
    rows = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(seed))
    rows[0] *= scale
    assert float((clip_rows(rows, bound).vector - clip_rows(rows[1:], bound).vector).norm()) <= bound * 1.00001
    assert clip_rows(rows[:0], bound).vector.tolist() == torch.zeros(3, 2).tolist()


@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0]), st.integers(-44, 38), st.integers(-44, 38))
@example(0, 1e-6, 19, 19)
@example(0, 1e-6, 18, 18)
def test_the_bound_holds_at_any_scale_however_a_term_is_added(seed, bound, left_power, right_power):
    generator = torch.Generator().manual_seed(seed)
    left, right = (torch.rand(3, 4, generator=generator) * 10.0**power for power in (left_power, right_power))
    sums = [empty(16, bound) for _ in range(4)]
    sums[0].add_rows((left.T @ right)[None])
    sums[1].add_vector((left.T @ right).flatten())
    sums[2].add_outer_products(left[:1].clone(), NormedRows(right[:1].clone()))
    sums[3].add_outer_products(left, NormedRows(right), size=3)
    assert all(float(clipped.vector.double().norm()) <= bound * 1.0001 for clipped in sums)


def test_a_sum_cannot_be_given_a_vector_or_another_bound():
    for name, value in (("vector", torch.ones(1)), ("bound", 0.1)):
        with pytest.raises(AttributeError):
            setattr(empty(), name, value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("trusted", [False, True])
def test_with_or_without_a_unit_a_noisy_sum_lies_on_one_public_grid(dtype, trusted):
    """Each point of the grid has one pattern of bits, so the bits tell no more than the point does."""
    patterns = {}
    for seed, present in enumerate((0.0, 1.0)):
        clipped = clip_rows(present * torch.rand(1, 50_000, dtype=dtype), 0.7)
        if trusted:
            roster = {"a": Contributor(1 / 200, 0.7, 3.0)}
            noisy = aggregate({"a": clipped.vector}, roster, clipped.vector, Randomness(seed))
        else:
            noisy = curator(seed=seed).sample("m").release(clipped)
        steps = noisy.double() * 200 / (3.0 * 0.7 / 1024)
        assert float((steps - steps.round()).abs().max()) < 1e-3
        for step, value in zip(steps.round().int().tolist(), noisy.tolist(), strict=True):
            assert patterns.setdefault(step, value.hex()) == value.hex()
    assert set(range(-1024, 1024)) <= set(patterns)
