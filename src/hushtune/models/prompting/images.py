"""The image side: pixels to unit-length features in the space that it shares with the text side."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear, normalize


class ImageTower(nn.Module):
    """One feature an image, or with ``patches`` one for each of its patches."""

    def __init__(self, network: Any, patches: bool = False) -> None:
        super().__init__()
        self.vision = network.vision_model
        self.projection = getattr(network, "visual_projection", None)  # CLIP has one, and SigLIP a pooling head.
        self.patches = patches

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output = self.vision(pixel_values=pixels)
        if self.patches:
            features = self._each_patch(output.last_hidden_state)
        else:
            features = output.pooler_output if self.projection is None else self.projection(output.pooler_output)
        return normalize(features.float(), dim=-1)

    def _each_patch(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.projection is not None:
            return self.projection(self.vision.post_layernorm(tokens[:, 1:]))
        # SigLIP's pooling head on each token alone. Attention to a single token returns that token's value.
        head, width = self.vision.head, tokens.shape[-1]
        values = linear(tokens, head.attention.in_proj_weight[-width:], head.attention.in_proj_bias[-width:])
        pooled = head.attention.out_proj(values).float()
        return pooled + head.mlp(head.layernorm(pooled))
