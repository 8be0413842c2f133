"""The small network that ``--model cnn`` trains from scratch."""

import torch
from torch import nn


class SmallCNN(nn.Module):
    """Two 5×5 convolutions and a linear layer: 28,938 parameters for ten classes of 28 px grey images."""

    def __init__(self, classes: int, image_size: int = 28) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 5, padding=2)
        self.conv2 = nn.Conv2d(16, 32, 5, padding=2)
        self.classifier = nn.Linear(32 * (image_size // 4) ** 2, classes)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        for convolution in (self.conv1, self.conv2):
            # ReLU and max-pooling commute, and this order leaves ReLU a quarter of the work.
            pixels = nn.functional.max_pool2d(convolution(pixels), 2).relu()
        return self.classifier(pixels.flatten(1))
