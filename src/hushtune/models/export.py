"""Write a trained classifier as its stock model, and read it back."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import nn

from hushtune.errors import ModelError, RunError
from hushtune.models.backbone import Backbone, logits_of
from hushtune.models.classifier import adapted_layers
from hushtune.models.cnn import SmallCNN
from hushtune.models.hub import from_pretrained, quietly
from hushtune.models.preprocess import Preprocess, load_processor

WEIGHTS = "model.safetensors"
_TOLERANCE = 1e-4
_USAGE = """
With hushtune: `hushtune predict FOLDER IMAGE...`. Without it:

```python
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("FOLDER")
processor = AutoImageProcessor.from_pretrained("FOLDER", backend="pil")
image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
logits = model(**processor(image, return_tensors="pt")).logits
print(model.config.id2label[int(logits.argmax())])
```

Read 16-bit and DICOM files with `hushtune.read_image`, as training did.
"""


def public_name(backbone: Backbone) -> str:
    """A hub id is public. A local path is not."""
    return (
        "a local model"
        if backbone.kind == "transformers" and Path(backbone.name).expanduser().exists()
        else backbone.name
    )


def export_model(
    backbone: Backbone, weight: torch.Tensor, bias: torch.Tensor, classes: Sequence[str], folder: Path
) -> dict[str, Any]:
    """Write the backbone under a head on its raw features, with LoRA merged, and return its description.

    The files are loaded again, as a recipient would load them, and compared with the model in memory.
    """
    head = nn.utils.skip_init(nn.Linear, backbone.width, len(classes))
    head.load_state_dict({"weight": weight, "bias": bias})
    network = _with_head(copy.deepcopy(backbone.network).cpu(), backbone.head_name, head)
    description: dict[str, Any] = {"kind": backbone.kind, "classes": list(classes), "base_model": public_name(backbone)}
    description |= {"head": backbone.head_name, "width": backbone.width, "inherited": backbone.inherited}
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ModelError("Training diverged: the weights are not finite. Start a new run with a lower --lr.")
    try:
        with quietly():
            if backbone.adapters_are_ours:
                _save_adapter(network, backbone, folder / "adapter")
            _merge_adapters(network)
            if backbone.kind == "transformers":
                _save_stock(network, backbone.processor, classes, folder)
                description["usage"] = _USAGE
            else:
                save_model(network, str(folder / WEIGHTS))
                description |= {"preprocess": asdict(backbone.preprocess), "input_shape": list(backbone.input_shape)}
    except SafetensorError as error:
        raise OSError(str(error)) from error
    _compare(backbone, head, network, folder, description)
    return description


def _with_head(network: nn.Module, place: str | None, head: nn.Module) -> nn.Module:
    if place is None:
        return _Topped(network, head)
    network.set_submodule(place, head)
    return network


class _Topped(nn.Module):
    """A user's module that has no head of its own, under ours."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(logits_of(self.backbone(pixels)).flatten(1))


def _save_adapter(network: Any, backbone: Backbone, folder: Path) -> None:
    from safetensors.torch import save_file

    config = copy.deepcopy(backbone.network.peft_config["default"])
    config.base_model_name_or_path = None if public_name(backbone) != backbone.name else backbone.name
    config.inference_mode = True
    tensors = {
        "base_model.model." + name.replace(".default.", "."): tensor.contiguous()
        for name, tensor in network.state_dict().items()
        if ".lora_" in name
    }
    if backbone.head_name is not None:
        config.modules_to_save = [backbone.head_name]
        head = network.get_submodule(backbone.head_name).state_dict()
        tensors |= {f"base_model.model.{backbone.head_name}.{name}": tensor for name, tensor in head.items()}
    config.target_modules = sorted(config.target_modules)
    config.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _merge_adapters(network: nn.Module) -> None:
    for name, layer in adapted_layers(network).items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())
    vars(network).pop("peft_config", None)


def _save_stock(network: Any, processor: Any, classes: Sequence[str], folder: Path) -> None:
    network.config.id2label = dict(enumerate(classes))
    network.config.label2id = {name: number for number, name in enumerate(classes)}
    network.config.problem_type = "single_label_classification"
    for config in (network.config, *(getattr(network.config, part) for part in network.config.sub_configs)):
        if config is not None:
            vars(config).pop("_name_or_path", None)
            config.hushtune_statement = "privacy.json"  # It stays with a loaded module, and tells a later run to look.
    network.save_pretrained(folder)
    processor.save_pretrained(folder)


def import_model(
    folder: Path, description: dict[str, Any], module: nn.Module | None = None
) -> tuple[nn.Module, Preprocess]:
    """The network and preprocessing in ``folder``. Weights of a user's own architecture need its ``module``."""
    if description["kind"] == "transformers":
        from transformers import AutoModelForImageClassification

        network = from_pretrained(AutoModelForImageClassification, str(folder), dtype=torch.float32)
        return network.eval(), Preprocess.from_processor(load_processor(str(folder), None, None))
    preprocess, classes = Preprocess(**description["preprocess"]), len(description["classes"])
    if description["kind"] == "cnn":
        network = SmallCNN(classes, preprocess.size)
    elif module is None:
        raise RunError(
            f"These weights belong to the module {description['base_model']}, and a release holds no code. "
            "Build that module, and call hushtune.load(path, model=module)."
        )
    else:
        network = _with_head(
            copy.deepcopy(module).float(), description["head"], nn.Linear(description["width"], classes)
        )
        _merge_adapters(network)  # The module may come with adapters of its own, which the release holds merged.
    try:
        load_model(network, folder / WEIGHTS)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise RunError(f"Can't load {folder / WEIGHTS}: {error}. Check it with 'hushtune verify'.") from error
    return network.eval(), preprocess


def _compare(backbone: Backbone, head: nn.Module, merged: nn.Module, folder: Path, description: dict[str, Any]) -> None:
    """On synthetic pictures, and in float64, where only a real difference can show."""
    generator = np.random.default_rng(0)
    coarse = [Image.fromarray(generator.integers(256, size=(5, 5, 3), dtype=np.uint8)) for _ in range(2)]
    pictures = [coarse[0].resize((301, 233)), coarse[1].resize((40, 57))]
    ours = theirs = backbone.preprocess(pictures)
    if backbone.kind == "module":
        reloaded = merged
        load_model(reloaded, folder / WEIGHTS)
        ours = theirs = torch.from_numpy(generator.random((2, *backbone.input_shape), dtype=np.float32))
    else:
        reloaded, _ = import_model(folder, description)
    if backbone.kind == "transformers":
        theirs = load_processor(str(folder), None, None)(pictures, return_tensors="pt")["pixel_values"]
    exact = torch.float32 if backbone.kind == "module" else torch.float64  # A module may insist on float32.
    with torch.no_grad():
        expected = copy.deepcopy(head).to(exact)(copy.deepcopy(backbone).cpu().to(exact)(ours.to(exact)))
        found = logits_of(reloaded.to(exact)(theirs.to(exact)))
    gap = float((expected.softmax(1) - found.softmax(1)).abs().max())
    if not (gap <= _TOLERANCE and torch.allclose(ours, theirs, atol=1e-5)):
        raise ModelError(
            f"The exported model differs from the trained one (by {gap:.2g} in probability), so nothing was "
            f"released. The trained weights are safe in the run's checkpoint. Please report this with the name "
            f"of the model, '{backbone.name}'."
        )
