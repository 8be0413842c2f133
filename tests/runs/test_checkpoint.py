import math

import torch

from hushtune.runs.checkpoint import load_state, save_state


def test_a_checkpoint_keeps_nested_state(tmp_path):
    shared = torch.arange(6.0)
    state = {"a": [shared, shared, shared[2:]], 3: (None, -math.inf, "text"), "tensor": {"dict": 1}}
    save_state(tmp_path / "state", state)
    loaded = load_state(tmp_path / "state")
    torch.testing.assert_close(loaded.pop("a"), state.pop("a"))
    assert loaded == state
