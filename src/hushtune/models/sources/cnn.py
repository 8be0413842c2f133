"""``--model cnn``, whose weights start at random."""

from typing import Any

from torch import nn

from hushtune.models.backbone import Backbone
from hushtune.models.cnn import SmallCNN
from hushtune.models.preprocess import Preprocess
from hushtune.models.sources.source import ModelRequest, ModelSource


class CnnSource(ModelSource):
    def accepts(self, request: ModelRequest) -> bool:
        return request.model == "cnn"

    def load(self, request: ModelRequest) -> Backbone:
        preprocess = Preprocess.for_cnn(request.image_size)
        return Backbone(SmallCNN(2, preprocess.size), preprocess, self, "cnn")

    def from_scratch(self, parameters: int) -> bool:
        return True

    def skeleton(self, about: dict[str, Any], module: nn.Module | None) -> nn.Module:
        return SmallCNN(len(about["classes"]), about["preprocess"]["size"])
