"""A user's own ``nn.Module``. A release holds its weights, and no code."""

import copy
from typing import Any

from torch import nn

from hushtune.errors import ModelError, RunError
from hushtune.models.adapters import merge_adapters
from hushtune.models.backbone import Backbone, with_head
from hushtune.models.preprocess import Preprocess
from hushtune.models.sources.source import ModelRequest, ModelSource

_USUAL_SIZES = (224, 28, 32, 64, 96, 128, 256)
_SMALL_NETWORK = 1_000_000  # Parameters.


class ModuleSource(ModelSource):
    takes_tensors = True

    def accepts(self, request: ModelRequest) -> bool:
        return isinstance(request.model, nn.Module)

    def load(self, request: ModelRequest) -> Backbone:
        network, shape = request.model, request.input_shape

        def taking(side: int, channels: int) -> Backbone:
            preprocess = Preprocess(side, side, mean=(0.0,) * channels, std=(1.0,) * channels)
            return Backbone(network, preprocess, self, type(network).__name__, input_shape=shape)

        if shape is not None:
            return taking(shape[-1], 1 if len(shape) < 3 else shape[0])
        # The module is asked which input it takes, because nothing may depend on the sizes of private images.
        known, errors = request.image_size or getattr(getattr(network, "config", None), "image_size", None), []
        for side in (known,) if known else _USUAL_SIZES:
            for channels in (3, 1):
                try:
                    return taking(side, channels)
                except ModelError as error:
                    errors.append(error)
        raise errors[0]

    def from_scratch(self, parameters: int) -> bool:
        return 0 < parameters < _SMALL_NETWORK

    def skeleton(self, about: dict[str, Any], module: nn.Module | None) -> nn.Module:
        if module is None:
            raise RunError(
                f"These weights belong to the module {about['base_model']}, and a release holds no code. "
                "Build that module, and call hushtune.load(path, model=module)."
            )
        head = nn.Linear(about["width"], len(about["classes"]))
        # The module may come with adapters of its own, which the release holds merged.
        return merge_adapters(with_head(copy.deepcopy(module).float(), about["head"], head))
