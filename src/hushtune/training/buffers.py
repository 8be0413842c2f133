"""Keep a pass that the user makes between two steps from leaving statistics in the model."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain

from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from hushtune.clipping.batches import Batch, map_tensors, synthetic
from hushtune.clipping.objective import Objective
from hushtune.clipping.sandbox import reseed, sandbox
from hushtune.privacy.model_state import listing_changes, same_values

Values = dict[str, Tensor | None]


class BufferSnapshot:
    """No private step changes a buffer or a frozen parameter, so one that differs was changed between steps.

    *Statistics* are those that a pass in training mode can change. They are put back. The user has set any other
    buffer on purpose, as for a schedule.
    """

    def __init__(self, objective: Objective, like: Batch, integers: range) -> None:
        self._objective = objective
        norms = [(name, module) for name, module in objective.modules.items() if isinstance(module, _NormBase)]
        self._statistics = {name for prefix, module in norms for name, _ in module.named_buffers(prefix)}
        for seed, scale in enumerate((1.0, 1e4, -1e4)):
            self._statistics.update(_changed_by_a_pass(objective, synthetic(like, 3, integers), scale, seed))
        self.saved: Values = {}
        self.take()

    def _present(self) -> dict[str, Tensor]:
        model = self._objective.model
        frozen = {
            name: value for name, value in model.named_parameters() if self._statistics and not value.requires_grad
        }
        return {name: value for name, value in frozen.items() if name in self._statistics} | dict(model.named_buffers())

    def take(self) -> None:
        self.saved.clear()
        self.saved |= {name: value.detach().clone() for name, value in self._present().items()}
        self._versions = self._weight_versions()

    def _weight_versions(self) -> dict[str, int]:
        """torch counts the writes to each tensor."""
        model = self._objective.model
        tensors = chain(model.named_parameters(), model.named_buffers()) if self.saved else ()
        return {name: 0 if value.is_inference() else value._version for name, value in tensors}

    def note_step(self) -> None:
        self._versions = self._weight_versions()

    def _was_loaded(self, name: str, now: Mapping[str, int]) -> bool:
        """Loading a checkpoint writes equally often to all tensors of a layer. A pass writes to no trained weight, and
        BatchNorm's own update is counted for its number of batches alone."""
        prefix = name.rpartition(".")[0]
        writes = {
            count - self._versions.get(key, 0) for key, count in now.items() if key.startswith(prefix and prefix + ".")
        }
        layer = self._objective.model.get_submodule(prefix)
        return (
            len(writes) == 1
            and min(writes) > 0
            and (isinstance(layer, _NormBase) or any(value.requires_grad for value in layer.parameters()))
        )

    def restore(self, earlier: Mapping[str, Tensor | None] | None = None) -> None:
        """``earlier`` is the snapshot of a trainer that left these weights. It then replaces this one's statistics."""
        present, warn = self._present(), self._objective.warn_once
        for name, value in (earlier or {}).items():
            if name in self._statistics and value is not None and value.shape == getattr(present.get(name), "shape", 0):
                self.saved[name] = value
        changed = {name: value for name, value in present.items() if not same_values(value, self.saved.get(name))}
        now = self._weight_versions() if changed else {}
        for name, loaded in [(name, self._was_loaded(name, now)) for name in changed]:
            value, saved = changed[name], self.saved.get(name)
            if name in self._statistics and not loaded:
                if saved is None or value.is_inference():
                    owner, _, attribute = name.rpartition(".")
                    setattr(self._objective.model.get_submodule(owner), attribute, copy.deepcopy(saved))
                else:
                    value.data = saved.to(value.device, copy=True)
                what = "The model was called between steps and updated its statistics, which have been put back"
                warn(what, "they could hold private data. Call model.eval() before you evaluate")
            else:
                self.saved[name] = value.detach().clone()
                what = "Buffers have been loaded" if loaded else f"Buffer {name} has changed"
                warn(f"{what} between steps", "the statement holds only if the new values don't come from private data")
        if changed:
            self.note_step()


def _changed_by_a_pass(objective: Objective, batch: Batch, scale: float, seed: int) -> list[str]:
    inputs = map_tensors(lambda tensor: tensor * scale if tensor.is_floating_point() else tensor, batch[0])
    with sandbox(objective):
        reseed(objective.device, seed)
        with listing_changes(objective.model.train()) as changed, suppress(Exception):
            objective.losses(map_tensors(lambda tensor: tensor.to(objective.device), (inputs, batch[1])))
    return changed
