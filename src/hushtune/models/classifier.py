"""A backbone with a head, and the choice of what in it trains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hushtune.errors import ModelError
from hushtune.models.backbone import Backbone

_ATTENTION_LAYERS = ("q_proj", "v_proj", "query", "value", "qkv")


class Classifier(nn.Module):
    """Logits are head(transform(backbone(pixels))). The head starts Gaussian, and all stays in eval mode."""

    def __init__(self, backbone: Backbone, classes: int, seed: int = 0) -> None:
        super().__init__()
        self.backbone = backbone
        self.transform: Callable[[torch.Tensor], torch.Tensor] = lambda features: features
        self.head = nn.utils.skip_init(nn.Linear, backbone.width, classes)
        generator = torch.Generator().manual_seed(seed)
        nn.init.normal_(self.head.weight, std=0.02, generator=generator)
        nn.init.zeros_(self.head.bias)
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(self.transform(self.backbone(pixels)))

    def unfreeze(self, lora_rank: int | None = None, seed: int = 0) -> None:
        """Let the whole backbone train or, with a rank, new low-rank adapters in it."""
        if lora_rank is None:
            for name, parameter in self.backbone.named_parameters():
                parameter.requires_grad_(not name.endswith("mask_token"))  # Classification never uses it.
            return
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=lora_targets(self.backbone))
        self.backbone.adapters_are_ours = not adapted_layers(self.backbone.network)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                inject_adapter_in_model(config, self.backbone.network)
        except ValueError as error:
            raise ModelError(
                f"Can't add adapters to '{self.backbone.name}': {error} "
                "If it has adapters already, merge them first, as PEFT's merge_and_unload does. Or use --tune lp."
            ) from error
        self.eval()

    def trained(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in self.named_parameters() if parameter.requires_grad}


def lora_targets(backbone: Backbone) -> list[str]:
    """Attention's query and value layers; where there are none, all linear and ungrouped convolution layers."""
    layers = [
        name
        for name, module in backbone.network.named_modules()
        if type(module) is nn.Linear or (type(module) is nn.Conv2d and module.groups == 1)
    ]
    if not layers:
        raise ModelError(f"'{backbone.name}' has no linear or convolution layer for LoRA. Use --tune lp or fft.")
    return [name for name in layers if name.rpartition(".")[2] in _ATTENTION_LAYERS] or layers


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    """The layers with an adapter of the kind that ``unfreeze`` adds. A user's own kinds are ordinary parameters."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(outputs := getattr(layer, "lora_B", None), nn.ModuleDict) and "default" in outputs
    }


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits, labels, reduction="none")


def trainable_size(backbone: Backbone, lora_rank: int | None) -> int:
    """How many numbers below the head would train."""
    if lora_rank is None:
        return sum(parameter.numel() for parameter in backbone.parameters())
    weights = (backbone.network.get_submodule(name).weight for name in lora_targets(backbone))
    return sum(lora_rank * (len(weight) + weight[0].numel()) for weight in weights)
