"""Nested state as one safetensors file, written atomically. Nothing is pickled."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hushtune.errors import RunError
from hushtune.support.files import replacing

FORMAT = 1


def save_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    seen: set[int] = set()
    plain = {}
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory.
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    with replacing(path) as scratch:
        try:
            save_file(plain, scratch, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def load_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors, and the file's metadata."""
    try:
        with safe_open(path, "pt") as stored:
            return {name: stored.get_tensor(name).clone() for name in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise RunError(f"Can't read {path}: {error}. Restore it from a copy.") from error


def save_state(path: Path, state: Any) -> None:
    """``state`` nests dicts, lists, tuples, tensors and JSON's scalars, as an optimizer's state does."""
    tensors: dict[str, torch.Tensor] = {}
    keys: dict[int, str] = {}  # A tensor that occurs twice is stored once, and comes back as one.

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            key = keys.setdefault(id(value), str(len(keys)))
            tensors[key] = value
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        return {"float": repr(float(value))} if isinstance(value, float) and not math.isfinite(value) else value

    tree = json.dumps(encode(state), allow_nan=False)
    save_tensors(path, tensors, {"format": str(FORMAT), "state": tree})


def load_state(path: Path) -> Any:
    tensors, metadata = load_tensors(path)
    if metadata.get("format") != str(FORMAT):
        raise RunError(f"{path} is no checkpoint that this version can read. Upgrade hushtune.")

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        [(kind, content)] = value.items()
        if kind == "dict":
            return {key: decode(item) for key, item in content}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(decode, content))
        return tensors[content] if kind == "tensor" else float(content)

    return decode(json.loads(metadata["state"]))
