"""What can't be guaranteed is refused, before any real example is used."""

import copy
import random

import pytest
import torch
from support.clipping import Custom, assert_equal_sums, clip_and_sum, cross_entropy, norm, unit_gradients
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hushtune import Clipper, HushtuneError
from hushtune.clipping.gradients import Outer


def batch():
    return torch.randn(6, 4), torch.arange(6) % 3


def around_linear(forward, **parts):
    return Custom(forward, f=nn.Linear(4, 3), **parts)


MIXERS = {
    "centred": lambda m, x: m.f(x - x.mean(0)),
    "detached statistic": lambda m, x: m.f(x / x.max().item()),
    "functional batch norm": lambda m, x: m.f(F.batch_norm(x, None, None, training=True) if len(x) > 1 else x),
    "rolled": lambda m, x: m.f(x + x.roll(1, 0)),
    "mixup": lambda m, x: m.f(x + x[torch.randperm(len(x))].roll(1, 0)),
    "behind dropout": lambda m, x: m.f(F.dropout(x - x.mean(0), 0.5)),
    "batch size": lambda m, x: m.f(x / len(x)),
    "faint": lambda m, x: m.f(x + 1e-4 * x.mean(0)),
}


@pytest.mark.parametrize("zero_head", [False, True])
@pytest.mark.parametrize("case", MIXERS)
def test_examples_that_influence_each_other(case, zero_head):
    model = around_linear(MIXERS[case])
    if zero_head:
        nn.init.zeros_(model.f.weight)
    with pytest.raises(HushtuneError, match="influence each other"):
        Clipper(model, cross_entropy)(*batch())


def test_attention_across_the_batch():
    model = around_linear(lambda m, x: m.f(m.g(x[:, None])[:, 0]), g=nn.TransformerEncoderLayer(4, 2, 8))
    with pytest.raises(HushtuneError, match="influence each other"):
        Clipper(model, cross_entropy)(*batch())


def test_loss_that_mixes_examples():
    with pytest.raises(HushtuneError, match="influence each other"):
        Clipper(nn.Linear(4, 3), lambda output, targets: output.log_softmax(0)[:, 0])(*batch())


@pytest.mark.parametrize("loss_fn", [F.cross_entropy, lambda output, _: output, lambda *_: 1.0])
def test_loss_that_is_not_one_for_each_example(loss_fn):
    with pytest.raises(HushtuneError, match="one loss per example"):
        Clipper(nn.Linear(4, 3), loss_fn)(*batch())


def test_batch_norm_without_statistics_is_named():
    model = around_linear(lambda m, x: m.f(m.bn(x)), bn=nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(HushtuneError, match="'bn' has no running statistics"):
        Clipper(model, cross_entropy)


UPDATES = {
    "in place": lambda m, x: m.seen.add_(x.sum()),
    "through data": lambda m, x: m.seen.data.add_(x.sum()),
    "replaced": lambda m, x: setattr(m, "seen", m.seen + x.sum()),
}


@pytest.mark.parametrize("case", UPDATES)
def test_changing_buffer_is_named_and_restored(case):
    model = around_linear(lambda m, x: (UPDATES[case](m, x), m.f(x))[1])
    model.register_buffer("seen", torch.zeros(()))
    with pytest.raises(HushtuneError, match="changes seen"):
        Clipper(model, cross_entropy)(*batch())
    assert model.seen == 0


def test_embedding_that_renormalises_itself():
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.Flatten())
    before = copy.deepcopy(model[0].weight)
    with pytest.raises(HushtuneError, match=r"changes 0\.weight"):
        Clipper(model, cross_entropy)(torch.randint(4, (6, 1)), batch()[1])
    assert torch.equal(model[0].weight, before)


def test_replaced_parameter_is_named_and_restored():
    def forward(model, x):
        model.last = nn.Parameter(x.detach().mean(), requires_grad=False)
        return model.f(x)

    last = nn.Parameter(torch.zeros(()), requires_grad=False)
    model = around_linear(forward, last=last)
    with pytest.raises(HushtuneError, match="changes last"):
        Clipper(model, cross_entropy).preflight(*batch())
    assert model.last is last


def test_state_carried_between_calls():
    def forward(model, x):
        model.memory = model.memory / 2 + x.detach().mean()
        return model.f(x + model.memory)

    with pytest.raises(HushtuneError, match="state between calls"):
        Clipper(around_linear(forward, memory=0.0), cross_entropy)(*batch())


@pytest.mark.parametrize("method", ["squares", "add_to"])
def test_faulty_rule_is_caught(method, monkeypatch):
    honest = getattr(Outer, method)
    faults = {
        "squares": lambda self: honest(self) * 0.999,
        "add_to": lambda self, total, factors: honest(self, total, factors * 1.001),
    }
    monkeypatch.setattr(Outer, method, faults[method])
    model, (inputs, targets) = nn.Linear(4, 3).double(), batch()
    clipper = Clipper(model, cross_entropy, 0.1)
    wanted = clip_and_sum(unit_gradients(model, cross_entropy, inputs.double(), targets), 0.1)
    assert_equal_sums(clipper(inputs.double(), targets), wanted)
    assert "differ" in clipper.slow_reason


def test_runs_once_and_sees_no_real_value():
    def trials(value):
        seen = []
        clipper = Clipper(around_linear(lambda m, x: m.f(seen.append(x) or x)), cross_entropy)
        clipper.preflight(torch.full((6, 4), value), batch()[1])
        calls = len(seen)
        clipper.preflight(*batch())
        assert len(seen) == calls and seen[-1].dtype == torch.float64
        return seen

    torch.testing.assert_close(trials(77.0), trials(-3.0), rtol=0, atol=0)


RANDOM = {
    "dropout": lambda m, x: m.f(m.drop(x)),
    "stochastic depth": lambda m, x: m.f(x + x * (0.5 + torch.rand(len(x), 1)).floor()),
    "attention": lambda m, x: m.f(m.g(x[:, None])[:, 0]),
}


@pytest.mark.parametrize("case", RANDOM)
def test_dropout_stays_on_and_fast(case):
    model = around_linear(RANDOM[case], drop=nn.Dropout(), g=nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True))
    clipper, examples = Clipper(model, cross_entropy, 0.01), batch()
    first, second = clipper(*examples), clipper(*examples)
    assert clipper.slow_reason is None
    assert not torch.equal(first["f.weight"], second["f.weight"])
    assert 0 < norm(first) <= 0.06


def test_other_randomness_is_not_taken_for_influence():
    model = around_linear(lambda m, x: m.f(x + torch.randint(100, x.shape)))
    assert 0 < norm(Clipper(model, cross_entropy, 0.01)(*batch())) <= 0.06


def test_rare_turn_is_never_taken_on_a_batch():
    model = around_linear(lambda m, x: m.f(x - x.mean(0) if random.random() < 1e-3 else x))
    clipper = Clipper(model, cross_entropy)
    clipper(*batch())
    assert "draws from random" in clipper.slow_reason


def test_float32_constants_and_casts():
    weights = torch.tensor([1.0, 2.0, 3.0])
    clipper = Clipper(
        around_linear(lambda m, x: m.f(x.float() / 255)),
        lambda output, targets: F.cross_entropy(output, targets, weights, reduction="none"),
    )
    assert norm(clipper(torch.randint(256, (6, 4), dtype=torch.uint8), batch()[1])) > 0
    assert clipper.slow_reason is None


def test_model_that_fails_on_a_batch_of_one():
    model, (inputs, targets) = around_linear(lambda m, x: m.f(x).squeeze()).double(), batch()
    found = Clipper(model, cross_entropy, 0.1)(inputs.double(), targets, [0, 1, 1, 2, 2, 2])
    gradients = unit_gradients(model.f, cross_entropy, inputs.double(), targets, [0, 1, 1, 2, 2, 2])
    assert_equal_sums(found, {f"f.{name}": value for name, value in clip_and_sum(gradients, 0.1).items()})


def test_model_that_cannot_run_is_explained():
    with pytest.raises(HushtuneError, match=r"made-up examples of shapes \(4,\)"):
        Clipper(nn.Linear(5, 3), cross_entropy)(*batch())


def test_model_with_nothing_to_train():
    with pytest.raises(HushtuneError, match="no trainable parameters"):
        Clipper(nn.Linear(4, 3).requires_grad_(False), cross_entropy)


def test_model_without_a_usable_gradient_is_explained():
    model = around_linear(lambda m, x: checkpoint(m.g, m.f(x), use_reentrant=True), g=nn.Linear(3, 3))
    with pytest.raises(HushtuneError, match="use_reentrant"):
        Clipper(model, cross_entropy)(*batch())


def test_wrapped_model_is_refused():
    with pytest.raises(HushtuneError, match="DataParallel"):
        Clipper(nn.DataParallel(nn.Linear(4, 3)), cross_entropy)
