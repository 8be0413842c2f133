"""Adam for the backbone's phase, with steps in proportion to the weights that they move."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hushtune.models.classifier import Classifier, adapted_layers
from hushtune.single_site.recipe import BackboneSettings

_USUAL_SCALE = 0.02


class BackboneAdam(torch.optim.Adam):
    """Unless ``settings.lr`` is given, a tensor's step follows its starting scale, and a faint row's follows its own.

    A pretrained network has filters that are nearly zero, whose output the next BatchNorm magnifies. Noise at the
    scale of their neighbours would swamp the features. ``gain`` is one over the norm of the head's input.
    """

    def __init__(self, model: Classifier, settings: BackboneSettings, gain: float) -> None:
        groups = [
            {"params": [tensor], "lr": settings.lr or settings.relative_lr * scale}
            for tensor, scale in _scales(model.backbone)
        ]
        groups.append({"params": list(model.head.parameters()), "lr": settings.lr or settings.head_lr * gain})
        super().__init__(groups, betas=(0.8, 0.999), fused=model.head.weight.device.type != "mps")
        self._row_shares = dict(_row_shares(model.backbone)) if settings.by_row and not settings.lr else {}

    def step(self, closure: Any = None) -> Any:
        if not self._row_shares:
            return super().step(closure)
        loss, groups = closure() if closure else None, self.param_groups
        try:
            for group in groups:  # One at a time, so that there is never a second copy of the model.
                self.param_groups = [group]
                starts = {tensor: tensor.detach().clone() for tensor in group["params"] if tensor in self._row_shares}
                super().step()
                for tensor, start in starts.items():
                    torch.lerp(start, tensor.detach(), self._row_shares[tensor], out=tensor.detach())
        finally:
            self.param_groups = groups
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint's tensors are contiguous, and fused Adam pairs moments with weights by their place in memory."""
        super().load_state_dict(state_dict)
        for tensor, state in self.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.empty_like(tensor).copy_(state[name])


def _scale(tensor: Tensor) -> float:
    return float(tensor.detach().square().mean().sqrt())


def _scales(backbone: nn.Module) -> Iterator[tuple[Tensor, float]]:
    """A tensor that starts at zero, and any vector, takes the usual scale at most."""
    scales = {tensor: _scale(tensor) for tensor in backbone.parameters() if tensor.requires_grad}
    usual = float(torch.tensor([scale for scale in scales.values() if scale > 0] or [_USUAL_SCALE]).median())
    for tensor, scale in scales.items():
        yield tensor, scale if tensor.dim() > 1 and scale > 0 else min(scale, usual) or usual


def _row_shares(backbone: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each row's scale over its matrix's, up to 1. An adapter's output takes the shares of the layer it adds to."""
    adapted = {layer.lora_B["default"].weight: layer.weight for layer in adapted_layers(backbone).values()}
    for tensor in backbone.parameters():
        weight = adapted.get(tensor, tensor).detach()
        if tensor.requires_grad and weight.dim() > 1 and (scale := _scale(weight)) > 0:
            rows = weight.square().mean(tuple(range(1, weight.dim())), keepdim=True).sqrt()
            yield tensor, (rows / scale).clamp(max=1)
