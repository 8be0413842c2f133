import pytest
import torch

from hushtune import Clipper


class Jittered(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + torch.randint(1000, inputs.shape))


@pytest.mark.parametrize("seed", range(20))
def test_a_model_that_draws_is_not_taken_for_one_that_mixes_where_a_loss_is_flat(seed):
    torch.manual_seed(seed)
    sums = Clipper(Jittered(4, 3), torch.nn.CrossEntropyLoss(reduction="none"))(torch.rand(3, 4), torch.arange(3))
    assert 0 < float(sums["weight"].norm()) <= 3.0001
