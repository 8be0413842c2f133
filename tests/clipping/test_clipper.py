"""The bound holds, whatever the data and the caller's settings, and the model is left as it was."""

import copy
import math

import numpy as np
import pytest
import torch
from support.clipping import Custom, assert_equal_sums, clip_and_sum, cross_entropy, norm, unit_gradients
from torch import nn

from hushtune import Clipper, HushtuneError


def network():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 3)).double()


def examples(count=6):
    return torch.randn(count, 2, 4, 4).double(), torch.arange(count) % 3


def loop(model, batch, bound, units=None, loss_fn=cross_entropy):
    return clip_and_sum(unit_gradients(copy.deepcopy(model).eval(), loss_fn, *batch, units), bound)


@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_a_unit_is_clipped_once_however_micro_batches_fall(size):
    model, batch = network(), examples(20)
    units = [0, 1, 0, 2, 0, 3, 0, 0, 1, 0, 4, 0, 5, 0, 5, 0, 6, 0, 6, 7]
    clipper, loads = Clipper(model, cross_entropy, 0.1), []
    clipper.micro_batch_size = size

    def load(positions):
        loads.append(len(positions))
        return batch[0][positions], batch[1][positions]

    result = clipper.clipped_sum(load, torch.tensor(units))
    wanted = torch.cat([value.flatten() for value in loop(model, batch, 0.1, units).values()])
    assert torch.allclose(result.vector, wanted, rtol=0, atol=1e-12)
    assert result.bound == 0.1
    assert max(loads) <= size


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        np.array,
        lambda ids: list(torch.tensor(ids)),
        lambda ids: [("ward", str(n)) for n in ids],
    ],
)
def test_unit_ids_of_any_kind(convert):
    model, batch, units = network(), examples(), [7, -1, 7, 10**12, -1, 7]
    assert_equal_sums(Clipper(model, cross_entropy, 0.1)(*batch, convert(units)), loop(model, batch, 0.1, units))


@pytest.mark.parametrize("units", [[1, 2], [[1]] * 6, [math.nan] * 6, 6])
def test_bad_unit_ids_are_refused(units):
    with pytest.raises(HushtuneError, match="id"):
        Clipper(network(), cross_entropy)(*examples(), units)


@pytest.mark.parametrize("bound", [0, -1, math.nan, "1", None])
def test_bad_bound_is_refused(bound):
    with pytest.raises(HushtuneError, match="max_grad_norm"):
        Clipper(network(), cross_entropy, bound)


def test_unequal_lengths_are_refused():
    with pytest.raises(HushtuneError, match="one row for each example"):
        Clipper(network(), cross_entropy)(examples(6)[0], examples(5)[1])


@pytest.mark.parametrize("units", [None, []])
def test_empty_batch_gives_zeros(units):
    model = network()
    sums = Clipper(model, cross_entropy)(*examples(0), units)
    assert {name: value.shape for name, value in sums.items()} == {n: p.shape for n, p in model.named_parameters()}
    assert norm(sums) == 0


@pytest.mark.parametrize("bound", [0.1, math.inf])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_non_finite_unit_counts_as_zero(bound, poison):
    model, (images, targets) = network(), examples()
    images[0, 0, 0, 0] = poison
    found = Clipper(model, cross_entropy, bound)(images, targets, [0, 0, 1, 1, 2, 2])
    assert_equal_sums(found, loop(model, (images[2:], targets[2:]), bound, [1, 1, 2, 2]))


def test_infinite_bound_gives_the_plain_gradient():
    model, batch, units = network(), examples(), [0, 1, 2, 2, 3, 3]
    assert_equal_sums(Clipper(model, cross_entropy, math.inf)(*batch, units), loop(model, batch, math.inf, units))


def test_batch_norm_in_train_mode_is_a_fixed_affine_map():
    model, batch = network().train(), examples()
    model[1].running_mean.normal_()
    before = copy.deepcopy(model.state_dict())
    assert_equal_sums(Clipper(model, cross_entropy, 0.1)(*batch), loop(model, batch, 0.1))
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(module.training for module in model.modules())


def test_nothing_is_left_behind():
    model, (images, targets) = network().float(), examples()
    model[0].weight.grad = kept = torch.ones_like(model[0].weight)

    def looks():
        tensors = [
            (id(t), t.data_ptr(), t.dtype, t._version, dict(vars(t))) for t in model.state_dict(keep_vars=True).values()
        ]
        modules = [{key: repr(value) for key, value in vars(module).items()} for module in model.modules()]
        return tensors, modules, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    before, clipper = looks(), Clipper(model, cross_entropy)
    first = clipper(images.float(), targets)
    saved = copy.deepcopy(first)
    clipper(-images.float(), targets)
    assert looks() == before
    assert model[0].weight.grad is kept and kept.eq(1).all() and model[4].weight.grad is None
    assert all(torch.equal(first[name], saved[name]) and not first[name].requires_grad for name in first)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_works_with_gradients_off(context):
    model, batch = network(), examples()
    with context():
        found = Clipper(model, cross_entropy, 0.1)(batch[0].clone(), batch[1].clone())
    assert_equal_sums(found, loop(model, batch, 0.1))


def test_tuples_and_mappings():
    model = Custom(lambda m, image, age: m.f(image) + m.g(age), f=network(), g=nn.Linear(1, 3)).double()
    (images, targets), ages = examples(), torch.randn(6, 1).double()
    wanted = loop(model, ((images, ages), targets), 0.1)
    for inputs in [(images, ages), {"age": ages, "image": images}]:
        assert_equal_sums(Clipper(model, cross_entropy, 0.1)(inputs, targets), wanted)


@pytest.mark.parametrize("half_weights", [False, True])
def test_half_precision_never_reaches_the_clipping(half_weights):
    dtype = torch.bfloat16 if half_weights else torch.float32
    model, (images, _) = network().to(dtype), examples(1)
    clipper = Clipper(model, cross_entropy, 1e-3)
    with torch.autocast("cpu", torch.bfloat16, enabled=not half_weights):
        sums = clipper(images.to(dtype).repeat(4, 1, 1, 1), torch.zeros(4, dtype=torch.int64))
    assert clipper.slow_reason is None
    assert {value.dtype for value in sums.values()} == {torch.float32}
    assert norm(sums) == pytest.approx(4e-3, rel=1e-5)


@pytest.mark.parametrize("scale", [1e2, 1e4, 1e6, 1e8])
@pytest.mark.parametrize("layer", [nn.Linear, lambda *sizes, bias: nn.Conv1d(*sizes, 1, bias=bias)])
def test_bound_holds_where_gram_matrices_cancel(scale, layer):
    """Two huge, nearly equal tokens with opposite gradients leave a norm that float32 Gram matrices can't see."""
    turn = (lambda x: x) if layer is nn.Linear else (lambda x: x.mT)
    model = Custom(lambda m, x: turn(m.f(turn(x))), f=layer(64, 64, bias=False))
    clipper = Clipper(model, lambda output, targets: (output[:, 0] - output[:, 1]).sum(1))
    for _ in range(10):
        tokens = torch.zeros(2, 2, 64)
        tokens[0] = scale * torch.randn(64) + max(1, scale * 1e-6) * torch.randn(2, 64)
        assert 0.999 < norm(clipper(tokens, None)) < 1 + 1e-6


def test_huge_finite_gradient_is_clipped():
    clipper = Clipper(nn.Linear(4, 1, bias=False), lambda output, targets: output)
    assert norm(clipper(torch.tensor([[1e25] * 4, [0.0] * 4]), None)) == pytest.approx(1)


def test_bound_holds_over_millions_of_weights():
    model = Custom(lambda m, x: x * m.a, a=(1_200_000,))
    clipper = Clipper(model, lambda output, targets: output.sum(1))
    for count in (1, 2):
        assert norm(clipper(torch.full((count, 1), 0.7), None)) == pytest.approx(count, rel=1e-5)


def test_use_that_only_real_data_sets_off_is_clipped():
    def forward(model, x):
        return model.f(x) + (x > 5).any(1, keepdim=True) * model.g(x) if x.max() > 5 else model.f(x)

    model, batch = (
        Custom(forward, f=nn.Linear(4, 3), g=nn.Linear(4, 3)).double(),
        (torch.randn(6, 4).double(), examples()[1]),
    )
    batch[0][2] = 100
    found = Clipper(model, cross_entropy, 0.1)(*batch)
    assert_equal_sums(found, loop(model, batch, 0.1))


def test_use_that_begins_after_the_preflight_is_clipped():
    def forward(model, x):
        return model.f(x) + nn.functional.linear(x, model.f.weight) if model.late else model.f(x)

    model, batch = (
        Custom(forward, f=nn.Linear(4, 3), late=False).double(),
        (torch.randn(6, 4).double(), examples()[1]),
    )
    clipper = Clipper(model, cross_entropy, 0.1)
    clipper(*batch)
    model.late = True
    assert_equal_sums(clipper(*batch), loop(model, batch, 0.1))


def test_another_image_size_gets_its_own_preflight():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    clipper = Clipper(model, cross_entropy, 0.1)
    for side in (4, 6, 4):
        batch = torch.randn(6, 2, side, side).double(), examples()[1]
        assert_equal_sums(clipper(*batch), loop(model, batch, 0.1))


def test_batch_statistic_that_only_real_data_sets_off():
    model = Custom(lambda m, x: m.f(x / x.abs().max().clamp(min=1)), f=nn.Linear(4, 3)).double()
    batch = 10 * torch.randn(6, 4).double(), examples()[1]
    assert_equal_sums(Clipper(model, cross_entropy, 0.1)(*batch), loop(model, batch, 0.1))


def test_view_that_minds_the_layout_only_in_large_batches():
    model = Custom(lambda m, x: m.f(x).view(len(x), -1), f=nn.Conv2d(2, 16, 3)).double()
    batch = examples(12)
    assert_equal_sums(Clipper(model, cross_entropy, 0.1)(*batch), loop(model, batch, 0.1))


def test_compiled_model_runs_eagerly():
    model, batch = network(), examples()
    clipper = Clipper(torch.compile(model, backend="eager"), cross_entropy, 0.1)
    found = {name.removeprefix("_orig_mod."): value for name, value in clipper(*batch).items()}
    assert_equal_sums(found, loop(model, batch, 0.1))
    assert clipper.slow_reason is None


@pytest.mark.parametrize("interface", ["old", "new"])
def test_reduced_matmul_precision_never_reaches_the_clipping(interface):
    clipper = Clipper(nn.Linear(256, 256, bias=False), lambda output, targets: output.square().sum((1, 2)))
    tokens = torch.zeros(2, 32, 256)
    tokens[0] = 1.003
    try:
        if interface == "old":
            torch.set_float32_matmul_precision("medium")
        elif hasattr(torch.backends.mkldnn, "matmul"):
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        assert norm(clipper(tokens, None)) == pytest.approx(1, rel=1e-5)
        assert interface == "new" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_layer_that_made_up_examples_never_wake():
    def forward(model, x):
        rows = model.f(x.transpose(0, 1).flatten(0, 1))
        return (rows.unflatten(0, (2, -1)).transpose(0, 1) * (x[..., :3] > 1)).sum(1)

    model, batch = Custom(forward, f=nn.Linear(4, 3)).double(), (3 * torch.randn(6, 2, 4).double(), examples()[1])
    assert_equal_sums(Clipper(model, cross_entropy, 0.1)(*batch), loop(model, batch, 0.1))


@pytest.mark.parametrize("bound", [1e30, 1e300])
def test_vast_bound_clips_nothing(bound):
    model, (images, targets) = network().float(), examples()
    batch = images.float(), targets
    assert_equal_sums(Clipper(model, cross_entropy, bound)(*batch), loop(model, batch, math.inf), 1e-5)
