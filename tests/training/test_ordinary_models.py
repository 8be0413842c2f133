"""PrivateTrainer trains an ordinary model rightly, or says on the console that it doesn't."""

import copy
import math

import pytest
import torch
from support.clipping import Custom, assert_equal_sums, clip_and_sum, cross_entropy, unit_gradients
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from hushtune import Clipper, HushtuneError, PrivateTrainer


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(*first):
    return nn.Sequential(*first, nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def examples(first_label=0):
    return TensorDataset(torch.randn(30, 4), torch.arange(30) % 3 + first_label)


def trainer_for(model, data, loss_fn=cross_entropy, parameters=None, **options):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=1.0)
    options = {"epsilon": 8, "steps": 2, "batch_size": len(data), "insecure_noise_seed": 0} | options
    return PrivateTrainer(model, data, loss_fn, optimizer, **options)


def finish(trainer):
    while trainer.steps_left:
        trainer.step()
    return trainer


@pytest.mark.parametrize("first_checkpointed", [0, 1])
@pytest.mark.parametrize("epsilon", [50, math.inf])
def test_checkpointing_repeats_the_dropout_mask(first_checkpointed, epsilon):
    """A kept output is 2 and so is its derivative: the mean gradient is 2 with one mask, and 1 with two."""

    def forward(model, x):
        return checkpoint(model.f[first_checkpointed:], model.f[:first_checkpointed](x), use_reentrant=False)

    model = Custom(forward, f=nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.5)))
    nn.init.ones_(model.f[0].bias)
    data = TensorDataset(torch.zeros(200, 1), torch.zeros(200))
    trainer_for(model, data, lambda y, _: y.square().sum(1) / 2, epsilon=epsilon, max_grad_norm=12).step()
    assert 1 - model.f[0].bias.mean().item() == pytest.approx(2, abs=0.25)


def test_packed_sequences_give_what_a_loop_gives():
    def forward(model, sequences, lengths):
        packed = pack_padded_sequence(sequences, lengths, batch_first=True, enforce_sorted=False)
        return model.head(model.lstm(packed)[1][0][-1])

    model = Custom(forward, lstm=nn.LSTM(4, 5, batch_first=True), head=nn.Linear(5, 3)).double()
    inputs, labels = (torch.randn(3, 6, 4).double(), torch.tensor([2, 6, 4])), torch.arange(3)
    wanted = clip_and_sum(unit_gradients(model, cross_entropy, inputs, labels), 0.5)
    assert_equal_sums(Clipper(model, cross_entropy, 0.5)(inputs, labels), wanted)


class TakesKeywords(nn.Sequential):
    def forward(self, pixel_values, labels=None):
        return super().forward(pixel_values)


@pytest.mark.parametrize("keys", [("pixel_values", "labels"), ("image", "label")])
def test_dict_items_train_as_pairs_do(keys):
    model, data = TakesKeywords(nn.Linear(4, 3)), examples()
    twin, items = copy.deepcopy(model), [dict(zip(keys, item, strict=True), name="a.png") for item in data]
    finish(trainer_for(model, data, epsilon=math.inf))
    finish(trainer_for(twin, items, epsilon=math.inf))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_dict_items_with_two_readings_are_refused():
    with pytest.raises(HushtuneError, match="which entries"):
        trainer_for(mlp(), [{"left": torch.ones(4), "right": torch.ones(4), "label": 1}] * 4)


def test_inputs_of_unlike_length_give_what_a_loop_gives():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3))
    data, twin = [(torch.randn(2, 5 + index % 3), index % 3) for index in range(9)], copy.deepcopy(model)
    trainer_for(model, data, epsilon=math.inf).step()
    sum(cross_entropy(twin(x[None]), torch.tensor([label])) for x, label in data).div(9).backward()
    torch.testing.assert_close(model[0].weight, twin[0].weight - twin[0].weight.grad)


def misses_a_layer():
    model = mlp()
    return trainer_for(model, examples(), parameters=model[2].parameters())


def unfreezes_a_layer():
    model = mlp()
    model[0].requires_grad_(False)
    trainer = trainer_for(model, examples())
    trainer.step()
    model[0].requires_grad_(True)
    return trainer


def has_no_finite_target():
    data = TensorDataset(torch.randn(30, 4), torch.full((30, 3), math.nan))
    return trainer_for(mlp(), data, lambda y, target: (y - target).square().mean(1))


@pytest.mark.parametrize(
    ("mistake", "warning"),
    [
        (misses_a_layer, "optimizer lacks 2"),
        (unfreezes_a_layer, "0.bias was unfrozen"),
        (has_no_finite_target, "isn't finite"),
        (lambda: trainer_for(mlp(), examples(first_label=1)), "count from 0"),
    ],
)
def test_a_mistake_is_told_once_and_every_step_is_taken(mistake, warning, capsys):
    finish(mistake())
    assert " ".join(capsys.readouterr().err.split()).count(warning) == 1


def test_a_unit_on_which_the_loss_fails_counts_as_zero_and_moves_no_other():
    model, (inputs, labels) = mlp().double(), examples(first_label=1).tensors
    inputs, valid = inputs.double(), labels < 3
    wanted = clip_and_sum(unit_gradients(model, cross_entropy, inputs[valid], labels[valid]), 1.0)
    assert_equal_sums(Clipper(model, cross_entropy)(inputs, labels), wanted)


@pytest.mark.parametrize("then", ["step", "statement", "state_dict"])
def test_a_pass_between_steps_leaves_no_statistics(then, capsys):
    model, data = mlp(nn.BatchNorm1d(4)), examples()
    trainer = trainer_for(model, data)
    trainer.step()
    model(data.tensors[0])
    getattr(trainer, then)()
    assert not model[0].running_mean.any()
    assert "model.eval()" in capsys.readouterr().err


def test_a_buffer_that_the_user_sets_stays():
    model = Custom(lambda m, x: m.f(x) / m.temperature, f=nn.Linear(4, 3))
    model.register_buffer("temperature", torch.ones(()))
    trainer = trainer_for(model, examples())
    model.temperature.fill_(2)
    assert finish(trainer).state_dict()["model"]["temperature"] == 2


def test_a_checkpoint_that_is_loaded_after_the_trainer_keeps_its_statistics():
    model, pretrained = mlp(nn.BatchNorm1d(4)), mlp(nn.BatchNorm1d(4))
    pretrained(torch.randn(9, 4))
    trainer = trainer_for(model, examples())
    model.load_state_dict(pretrained.state_dict())
    assert torch.equal(finish(trainer).state_dict()["model"]["0.running_var"], pretrained[0].running_var)


def test_a_pass_between_two_trainers_leaves_no_statistics():
    model, data = mlp(nn.BatchNorm1d(4)), examples()
    finish(trainer_for(model, data))
    model(data.tensors[0])
    assert not finish(trainer_for(model, data)).state_dict()["model"]["0.running_mean"].any()


def test_nor_does_one_that_fills_an_empty_buffer_or_moves_a_frozen_parameter():
    def forward(model, x):
        if model.training:
            model.mean = x.mean(0)
            model.average.data.lerp_(x.mean(0), 0.1)
        return model.f(x)

    model, data = Custom(forward, f=nn.Linear(4, 3), average=nn.Parameter(torch.zeros(4), False)).eval(), examples()
    model.register_buffer("mean", None)
    trainer = trainer_for(model, data)
    model.train()(data.tensors[0])
    model.eval()
    state = finish(trainer).state_dict()["model"]
    assert "mean" not in state and not state["average"].any()


def test_an_item_of_a_shape_that_the_model_cannot_take_counts_as_zero(capsys):
    data = [(torch.randn(3 if index == 5 else 4), index % 3) for index in range(9)]
    finish(trainer_for(mlp(), data))
    assert "counts as zero" in capsys.readouterr().err


def test_a_part_of_a_checkpoint_keeps_its_statistics_and_a_pass_after_loading_does_not():
    model, data = mlp(nn.BatchNorm1d(4)), examples()
    trainer = trainer_for(model, data)
    model[0].load_state_dict(model[0].state_dict() | {"running_mean": torch.full((4,), 0.5)})
    assert (trainer.state_dict()["model"]["0.running_mean"] == 0.5).all()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model(data.tensors[0])
    assert (trainer.state_dict()["model"]["0.running_mean"] == 0.5).all()


@pytest.mark.parametrize("as_parameter", [False, True])
def test_a_layer_of_nothing_but_statistics_is_put_back(as_parameter):
    def centre(layer, x):
        if layer.training and as_parameter:
            layer.mean.lerp_(x.mean(0), 0.5)
        elif layer.training:
            layer.mean = layer.mean.lerp(x.mean(0), 0.5)
        return x - layer.mean

    layer, data = Custom(centre), examples()
    if as_parameter:
        layer.mean = nn.Parameter(torch.zeros(4), False)
    else:
        layer.register_buffer("mean", torch.zeros(4))
    trainer = trainer_for(model := mlp(layer).eval(), data)
    with torch.no_grad() if as_parameter else torch.inference_mode():
        model.train()(data.tensors[0])
    model.eval()
    assert not finish(trainer).state_dict()["model"]["0.mean"].any()
