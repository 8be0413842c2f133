import pytest
import torch

from hushtune import Clipper


@pytest.mark.parametrize("positions", [1, 2])
def test_the_bound_holds_when_tiny_gradients_meet_huge_inputs(positions):
    """In float32 the gradients' squares are zero, and their products with the inputs are not."""
    model = torch.nn.Linear(64, 64, bias=False)
    clipper = Clipper(model, lambda output, weights: output.sum((1, 2)) * weights, max_grad_norm=1e-6)
    sums = clipper(torch.full((3, positions, 64), 1e17), torch.tensor([1e-23, 0.0, 0.0]))
    assert float(sums["weight"].double().norm()) <= 1.0001e-6


@pytest.mark.parametrize("examples", [1, 3])
def test_the_bound_holds_where_the_clip_factor_would_be_subnormal(examples):
    clipper = Clipper(torch.nn.Linear(64, 1, bias=False), lambda output, scale: output[:, 0] * scale, 1e-6)
    sums = clipper(torch.full((examples, 64), 1.7e19), torch.tensor([1e19, 0.0, 0.0])[:examples])
    assert float(sums["weight"].double().norm()) == pytest.approx(1e-6, rel=1e-4)
