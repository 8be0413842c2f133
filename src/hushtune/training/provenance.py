"""Where a ``PrivateTrainer``'s weights come from, and the record by which later training recognises them."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from hushtune.privacy.records import Statement
from hushtune.runs.lineage import parent_statements
from hushtune.runs.origin import Origin, remember
from hushtune.runs.recent import STEPS, Training, keys_of, trainings_of
from hushtune.support.digests import module_digests, tensor_digests


class Provenance:
    """``state`` makes the trainer's statement from a list of parents. ``counts`` says whether any are looked for."""

    def __init__(
        self,
        model: nn.Module,
        trained: Sequence[Tensor],
        unit_column: str | None,
        counts: bool,
        state: Callable[[list[Statement]], Statement],
    ) -> None:
        self._model, self._trained, self._unit_column, self._counts, self._state = (
            model,
            trained,
            unit_column,
            counts,
            state,
        )
        self._sampled = [*sorted(trained, key=Tensor.numel)[-2:], trained[0], trained[-1]]
        self._keys, self._unrecorded = keys_of(self._sampled), False
        self.parents = parent_statements(model, counts, unit_column)
        self.training = Training(state(self.parents), module_digests(model), tensor_digests(trained))

    def notice_other_weights(self) -> None:
        """Between two steps, the user or another trainer may have replaced the weights."""
        keys = keys_of(self._sampled)
        if keys != self._keys and self.training not in trainings_of(self._model):
            known = [parent.get("parties") for parent in self.parents]
            found = parent_statements(self._model, self._counts, self._unit_column)
            self.start_from([*self.parents, *(parent for parent in found if parent.get("parties") not in known)])
        self._keys, self._unrecorded = keys, self._unrecorded and keys == self._keys

    def start_from(self, parents: list[Statement]) -> None:
        """Take the model's present weights as the outcome of these ``parents``."""
        self.parents, self.training.statement = parents, self._state(parents)
        self.training.inherited = {*self.training.inherited, *module_digests(self._model)}
        self._keys = keys_of(self._sampled)

    def note_step(self) -> None:
        """Without noise a step may leave some values as they were, and those are no sign of it."""
        before, self._keys, self._unrecorded = self._keys, keys_of(self._sampled), True
        STEPS.update((key, self.training) for key in self._keys if key not in before and len(set(key)) > 1)

    def record(self) -> None:
        """Let other processes on this machine recognise the weights too."""
        if self._unrecorded:
            learned, self._unrecorded = tensor_digests(self._trained) - self.training.inherited, False
            remember(Origin(self.training.statement, module_digests(self._model), learned))
