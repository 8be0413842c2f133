import math
import statistics

import pytest
import torch
from support.clipping import assert_equal_sums, clip_and_sum, cross_entropy, norm, unit_gradients

from hushtune.clipping import Clipper


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def check_against_loop():
    """Compares on eight examples: alone, in units, and with a NaN. The bound clips about half of the units."""

    def check(model, inputs, fast=True, loss_fn=cross_entropy):
        model, targets = model.double().eval(), torch.arange(8) % 3
        with torch.no_grad():
            for value in model.parameters():
                value.add_(torch.randn_like(value) / 20)
        cases = [(inputs, None), (inputs, list("abcabdce"))]
        if inputs.is_floating_point():
            spoiled = inputs.double().clone()
            spoiled[1] = math.nan
            cases = [(inputs.double(), None), (spoiled, None), (spoiled, list("abcabdce"))]
        clipper = None
        for examples, units in cases:
            gradients = unit_gradients(model, loss_fn, examples, targets, units)
            clipper = clipper or Clipper(model, loss_fn, statistics.median(map(norm, gradients)))
            passes = []
            with model.register_forward_pre_hook(lambda *_, passes=passes: passes.append(1)):
                clipper.preflight(examples, targets)
                passes.clear()
                found = clipper(examples, targets, units)
            assert_equal_sums(found, clip_and_sum(gradients, clipper.max_grad_norm))
            assert (clipper.slow_reason is None) == fast, clipper.slow_reason
            if fast and examples is cases[0][0] and units is None:
                assert len(passes) == 1
        return clipper

    return check
