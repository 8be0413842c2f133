"""The models that step.py times. Weights and data are random, since neither changes the work."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


class _Block(nn.Module):
    """Nothing here works in place, because Opacus can't follow that."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_conv(inputs, outputs, 3, stride), nn.ReLU(), *_conv(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*_conv(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (self.body(pixels) + self.shortcut(pixels)).relu()


def _conv(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.GroupNorm(32, outputs)]


def _resnet18() -> nn.Module:
    layers = [*_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [_Block(inputs, outputs, outputs // inputs), _Block(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def _cnn() -> nn.Module:
    from hushtune.models.cnn import SmallCNN

    return SmallCNN(10)


def _dinov2() -> nn.Module:
    from transformers import Dinov2Config, Dinov2ForImageClassification

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14, num_labels=10)
    model = Dinov2ForImageClassification(config)
    model.dinov2.embeddings.mask_token.requires_grad_(False)  # No image uses it, and Opacus stops at that.
    return model


def _dinov2_lora() -> nn.Module:
    from peft import LoraConfig, inject_adapter_in_model

    model = _dinov2()
    names = [name for name, _ in model.named_modules() if name.endswith(("query", "value", "q_proj", "v_proj"))]
    inject_adapter_in_model(LoraConfig(r=8, target_modules=names, init_lora_weights=False), model)
    model.classifier.requires_grad_(True)
    return model


@dataclass(frozen=True)
class Workload:
    title: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch: int
    examples: int
    rounds: int
    classes: int = 10

    def model(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        return self.make().to(device).train()

    def data(self, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(1)
        inputs, labels = torch.randn(self.examples, *self.shape), torch.randint(self.classes, (self.examples,))
        return inputs.to(device), labels.to(device)


WORKLOADS = {
    "cnn": Workload("`cnn`, 28 px, batch 32", _cnn, (1, 28, 28), 32, 3200, 300),
    "resnet": Workload("ResNet-18 with GroupNorm, 64 px, batch 64", _resnet18, (3, 64, 64), 64, 640, 5),
    "dinov2": Workload("DINOv2-small, all weights, 112 px, batch 32", _dinov2, (3, 112, 112), 32, 320, 3),
    "lora": Workload("DINOv2-small, LoRA rank 8, 112 px, batch 32", _dinov2_lora, (3, 112, 112), 32, 320, 3),
    "probe": Workload(
        "linear probe, 50,000 × 768 features, 100 classes", lambda: nn.Linear(768, 100), (768,), 50_000, 50_000, 7, 100
    ),
}
