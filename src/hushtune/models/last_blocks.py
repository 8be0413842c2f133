"""The last third of a DINOv2's blocks, which are the most specific to the images that it was pretrained on."""

from typing import Any

import torch
from torch import Tensor, nn

from hushtune.errors import OptionError
from hushtune.models.backbone import Backbone
from hushtune.support.digests import tensor_digests

_FAMILIES = ("dinov2", "dinov2_with_registers")
_DAMPING = 0.5
_MARK = "last_blocks_damped_by"  # In the model's config, so that a release isn't damped a second time.


def has_last_blocks(backbone: Backbone) -> bool:
    """A user's own module may do anything between its blocks, so it has none that can run apart."""
    if backbone.own_code or not backbone.source.stock:
        return False
    return backbone.network.config.model_type in _FAMILIES and backbone.network.config.num_hidden_layers >= 3


def last_blocks(backbone: Backbone) -> nn.ModuleList:
    if not has_last_blocks(backbone):
        raise OptionError(
            f"This --tune changes the last blocks of a DINOv2 that has three or more, and '{backbone.name}' is no such "
            "model. Give a DINOv2 by its id or folder, or use --tune lp or lp-lora."
        )
    blocks = backbone.network.base_model.encoder.layer
    return blocks[-(len(blocks) // 3) :]


def first_blocks(backbone: Backbone) -> nn.Module:
    """Maps pixels to the tokens that the last blocks take. It shares the backbone's weights."""
    network = backbone.network.base_model
    return nn.Sequential(network.embeddings, *network.encoder.layer[: -len(last_blocks(backbone))])


class Pooling(nn.Module):
    """Maps the last block's tokens to the backbone's features: the class token, and the mean of the patches."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.norm = backbone.network.base_model.layernorm
        self.first_patch = 1 + getattr(backbone.network.config, "num_register_tokens", 0)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(tokens)
        return torch.cat([tokens[:, 0], tokens[:, self.first_patch :].mean(1)], 1)


def is_damped(backbone: Backbone) -> bool:
    return has_last_blocks(backbone) and hasattr(backbone.network.config, _MARK)


def damp(backbone: Backbone) -> None:
    """Halve what each of the last blocks adds to the tokens, so that more of the earlier features comes through."""
    if is_damped(backbone):
        return
    blocks: Any = last_blocks(backbone)
    scales = [scale.lambda1.detach() for block in blocks for scale in (block.layer_scale1, block.layer_scale2)]
    for scale in scales:
        scale.mul_(_DAMPING)
    setattr(backbone.network.config, _MARK, _DAMPING)
    backbone.inherited |= tensor_digests(scales)  # Every damped model has these, so they tell of no one run.
