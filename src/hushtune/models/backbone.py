"""A backbone: a network with its head taken off, so that it maps pixels to features."""

import copy
import hashlib
import json
from typing import Any, Literal

import torch
from torch import nn

from hushtune.errors import ModelError
from hushtune.models.cnn import SmallCNN
from hushtune.models.hub import from_pretrained
from hushtune.models.positions import fit_positions
from hushtune.models.preprocess import Preprocess, load_processor
from hushtune.options.training import DEFAULT_MODEL
from hushtune.support.digests import module_digests

Kind = Literal["transformers", "cnn", "module"]
_USUAL_SIZES = (224, 28, 32, 64, 96, 128, 256)
_INCIDENTAL_SETTINGS = {"id2label", "label2id", "_name_or_path", "architectures", "transformers_version"}


def logits_of(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    named = (getattr(output, name, None) for name in ("logits", "pooler_output"))
    return next((part for part in named if part is not None), output[0])


class Backbone(nn.Module):
    """Features are the input of the network's own last linear layer, whose place is ``head_name``.

    A user's module that doesn't end in a linear layer has no such place, and its output is the features.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocess: Preprocess,
        kind: Kind,
        name: str,
        processor: Any = None,
        input_shape: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        self.network: Any = network.eval()
        self.preprocess, self.kind, self.name, self.processor = preprocess, kind, name, processor
        self.input_shape = input_shape or preprocess.shape
        self.inherited = module_digests(network)  # What the model knew before it saw this run's data.
        self.adapters_are_ours = False  # Then they and the head are all that differs from the given model.
        self.own_code = False  # A user's module, even one of a stock kind, may do anything with its batch.
        for block in network.modules():
            if isinstance(block, nn.TransformerEncoderLayer):  # Its fused path skips adapters, unless it sees a hook.
                block.register_forward_pre_hook(lambda *_: None)
        try:
            self.head_name, self.width = _find_head(network, torch.rand(2, *self.input_shape))
        except (RuntimeError, ValueError, TypeError) as error:
            raise ModelError(
                f"The model '{name}' can't take images of shape {self.input_shape}: {error}. "
                "Give the --image-size that it expects."
            ) from error
        if self.head_name is not None:
            network.set_submodule(self.head_name, nn.Identity())
        self.eval().requires_grad_(False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return logits_of(self.network(pixels)).flatten(1)

    def identity(self) -> str:
        """A hash of the weights, the architecture and the preprocessing."""
        config = self.network.config.to_diff_dict() if self.kind == "transformers" else {}
        settings = {key: value for key, value in config.items() if key not in _INCIDENTAL_SETTINGS}
        return hash_weights(self, json.dumps([self.kind, settings, repr(self.preprocess)], sort_keys=True, default=str))


def hash_weights(module: nn.Module, context: str = "") -> str:
    summary = hashlib.sha256(context.encode())
    for name, tensor in module.state_dict().items():
        summary.update(name.encode())
        summary.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return summary.hexdigest()


def _find_head(network: nn.Module, pixels: torch.Tensor) -> tuple[str | None, int]:
    calls: list[tuple[str, torch.Tensor, torch.Tensor]] = []
    hooks = [
        module.register_forward_hook(lambda _, x, y, name=name: calls.append((name, x[0], y)))
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and name
    ]
    try:
        with torch.no_grad():
            output = logits_of(network(pixels))
    finally:
        for hook in hooks:
            hook.remove()
    if calls and calls[-1][1].dim() == 2:
        name, features, result = calls[-1]
        once = sum(call[0] == name for call in calls) == 1
        if once and torch.equal(result, output):
            return name, features.shape[1]
    return None, output[0].numel()


def load_backbone(
    model: str | nn.Module | None,
    revision: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
    input_shape: tuple[int, ...] | None = None,
) -> Backbone:
    """Load a hub id, a folder, ``cnn`` or a copy of a module. ``input_shape`` is for a module fed tensors."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if isinstance(model, nn.Module):
            backbone = _from_module(copy.deepcopy(model).cpu().float().eval(), image_size, input_shape)
            backbone.own_code = True
            return backbone
        if model == "cnn":
            preprocess = Preprocess.for_cnn(image_size)
            return Backbone(SmallCNN(2, preprocess.size), preprocess, "cnn", "cnn")
        return _from_transformers(model or DEFAULT_MODEL, revision, image_size)


def _from_transformers(model: str, revision: str | None, image_size: int | None) -> Backbone:
    from transformers import AutoModelForImageClassification

    network, report = from_pretrained(
        AutoModelForImageClassification, model, revision, dtype=torch.float32, output_loading_info=True
    )
    missing = sorted(key for key in report["missing_keys"] if "classifier" not in key)
    if missing:
        raise ModelError(
            f"The weights of '{model}' lack {len(missing)} tensors, such as {missing[0]}. "
            "Download the model again, or check that its config.json belongs to these weights."
        )
    return _stock_backbone(network, load_processor(model, revision, image_size), model)


def _stock_backbone(network: nn.Module, processor: Any, name: str) -> Backbone:
    preprocess = Preprocess.from_processor(processor)
    fit_positions(network, preprocess.size)
    backbone = Backbone(network, preprocess, "transformers", name, processor)
    if backbone.head_name is None:
        raise ModelError(
            f"The model '{name}' doesn't end in one linear classifier, so a release couldn't be exported. "
            "Use a model such as DINOv2, ViT, ResNet or SigLIP."
        )
    return backbone


def _from_module(network: nn.Module, image_size: int | None, input_shape: tuple[int, ...] | None) -> Backbone:
    name = type(network).__name__
    if input_shape is not None:
        side, channels = input_shape[-1], 1 if len(input_shape) < 3 else input_shape[0]
        preprocess = Preprocess(side, side, mean=(0.0,) * channels, std=(1.0,) * channels)
        return Backbone(network, preprocess, "module", name, input_shape=input_shape)
    if getattr(network, "name_or_path", None) and name.endswith("ForImageClassification"):
        source = str(network.name_or_path)
        return _stock_backbone(network, load_processor(source, None, image_size), source)
    # The module is asked which input it takes, because nothing may depend on the sizes of private images.
    configured = getattr(getattr(network, "config", None), "image_size", None)
    known = image_size or configured
    errors = []
    for side in (known,) if known else _USUAL_SIZES:
        for channels in (3, 1):
            preprocess = Preprocess(side, side, mean=(0.0,) * channels, std=(1.0,) * channels)
            try:
                return Backbone(network, preprocess, "module", name)
            except ModelError as error:
                errors.append(error)
    raise errors[0]
