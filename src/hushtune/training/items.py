"""From the items of a user's data set to batches of (inputs, targets)."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from hushtune.clipping.batches import Batch, tensors_in
from hushtune.errors import DataError
from hushtune.support import console

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Items:
    """A map-style data set, whose items are pairs (input, target) or dicts."""

    def __init__(self, dataset: Any, model: nn.Module) -> None:
        if isinstance(dataset, DataLoader | IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise DataError(
                "PrivateTrainer draws its own Poisson samples, so it takes no DataLoader or stream. "
                "Pass a map-style Dataset, such as loader.dataset."
            )
        if len(dataset) == 0:
            raise DataError("The data set is empty. Pass one with at least one example.")
        self._dataset, self._model, self._warned = dataset, model, False
        self.may_draw = type(dataset) is not TensorDataset

    def __call__(self, indices: torch.Tensor) -> Batch:
        if self.may_draw:
            batch = default_collate([self._dataset[index] for index in indices.tolist()])
        else:
            batch = [tensor.index_select(0, indices.to(tensor.device)) for tensor in self._dataset.tensors]
        if isinstance(batch, Mapping):
            return self._split({key: value for key, value in batch.items() if tensors_in(value)})
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise DataError("The data set must yield (input, target) or a dict. Put several inputs in a tuple.")
        return batch[0], batch[1]

    def _split(self, batch: dict[str, Any]) -> Batch:
        """The model gets the entries that its ``forward`` names, and the loss gets the labels."""
        labels = [batch.pop(key) for key in _TARGET_KEYS if key in batch]
        parameters = inspect.signature(getattr(self._model, "_orig_mod", self._model).forward).parameters
        inputs: Any = {key: value for key, value in batch.items() if key in parameters}
        others = {key: value for key, value in batch.items() if key not in parameters}
        if not inputs and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            inputs, others = others, {}
        elif not inputs and len(others) == 1:
            inputs = others.popitem()[1]
        if len(labels) > 1 or not tensors_in(inputs):
            raise DataError(
                f"It isn't clear which entries of an item are inputs and which are targets: the model takes "
                f"{', '.join(parameters)}, and beside its labels an item has {', '.join(map(str, batch))}. "
                "Let the data set yield (input, target)."
            )
        if labels and others and not self._warned:
            self._warned = True
            console.warn(f"The model's forward doesn't name the entries {', '.join(others)}, so they go unused.")
        return inputs, labels[0] if labels else others
