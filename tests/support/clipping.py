"""The slow twin of the clipping engine, written without it."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional as F


class Custom(nn.Module):
    """Runs ``forward(self, *inputs)``. A part is a module, or the shape of a bare parameter."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def cross_entropy(output, targets):
    return F.cross_entropy(getattr(output, "logits", output), targets, reduction="none")


def _example(tree, index):
    if isinstance(tree, Mapping):
        return {key: _example(value, index) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_example(value, index) for value in tree)
    return tree[index : index + 1].clone()


def unit_gradients(model, loss_fn, inputs, targets, units=None):
    """Each unit's mean gradient, as a dict by parameter name, from one example at a time."""
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    units = list(range(len(targets)) if units is None else units)
    means = {unit: {name: torch.zeros_like(value) for name, value in trained.items()} for unit in units}
    for index, unit in enumerate(units):
        one = _example(inputs, index)
        output = model(**one) if isinstance(one, dict) else model(*one) if isinstance(one, tuple) else model(one)
        loss = loss_fn(output, _example(targets, index)).sum()
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        for name, gradient in zip(trained, gradients, strict=True):
            means[unit][name] += gradient.to_dense() / units.count(unit)
    return list(means.values())


def norm(gradients):
    return float(torch.cat([value.double().flatten() for value in gradients.values()]).norm())


def clip_and_sum(gradients, bound):
    total = {name: torch.zeros_like(value) for name, value in gradients[0].items()}
    for unit in gradients:
        if all(value.isfinite().all() for value in unit.values()):
            factor = min(1.0, bound / max(norm(unit), 1e-300))
            for name, value in unit.items():
                total[name] += value * factor
    return total


def assert_equal_sums(found, wanted, tolerance=1e-8):
    assert list(found) == list(wanted)
    size = norm(wanted)
    assert size > 0
    for name, value in wanted.items():
        assert found[name].shape == value.shape, name
        assert (found[name] - value).norm() <= tolerance * min(1.0, size), name
