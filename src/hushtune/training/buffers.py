"""Keep a pass that the user makes between two steps from leaving statistics in the model's buffers."""

from contextlib import suppress

from hushtune.clipping.batches import Batch, map_tensors, synthetic
from hushtune.clipping.objective import Objective
from hushtune.clipping.sandbox import sandbox
from hushtune.privacy.model_state import listing_changes, same_values


class BufferSnapshot:
    """No private step changes a buffer, so one that differs from its snapshot was changed between steps."""

    def __init__(self, objective: Objective, like: Batch, integers: range) -> None:
        self._objective, self._like, self._integers = objective, like, integers
        self._statistics: set[str] | None = None
        self.take()

    def take(self) -> None:
        self._saved = {name: buffer.detach().clone() for name, buffer in self._objective.model.named_buffers()}

    def restore(self) -> None:
        """Put back the buffers that a pass can change. The user has set any other on purpose, as for a schedule."""
        for name, buffer in self._objective.model.named_buffers() if self._saved else ():
            if name not in self._saved or same_values(buffer, self._saved[name]):
                continue
            if name in self._changed_by_a_pass():
                buffer.data = self._saved[name].to(buffer.device, copy=True)
                what = "The model was called between steps and updated its statistics, which have been put back"
                detail = "they could hold private data. Call model.eval() before you evaluate"
            else:
                self._saved[name] = buffer.detach().clone()
                what = f"Buffer {name} has changed between steps"
                detail = "the statement holds only if its new value doesn't come from private data"
            self._objective.warn_once(what, detail)

    def _changed_by_a_pass(self) -> set[str]:
        if self._statistics is None:
            self._statistics = {name for scale in (1.0, 1e4, -1e4) for name in self._trial(scale)}
        return self._statistics

    def _trial(self, scale: float) -> list[str]:
        """The buffers that made-up input of this scale changes, in training mode and from the snapshot."""
        objective, (inputs, targets) = self._objective, synthetic(self._like, 3, self._integers)
        inputs = map_tensors(lambda tensor: tensor * scale if tensor.is_floating_point() else tensor, inputs)
        with sandbox(objective):
            for name, buffer in objective.model.train().named_buffers():
                buffer.data = self._saved.get(name, buffer).to(buffer.device, copy=True)
            with listing_changes(objective.model) as changed, suppress(Exception):
                objective.losses(map_tensors(lambda tensor: tensor.to(objective.device), (inputs, targets)))
        return changed
