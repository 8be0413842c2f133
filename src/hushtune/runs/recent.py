"""The weights that each step of a ``PrivateTrainer`` has left in this process.

Its user may stop after any step, and go on with those weights in another trainer or in ``finetune``. Hashing a whole
model at every step would be slow, so a step is remembered by a few values from each tensor.
"""

from collections.abc import Hashable, Iterable, Set
from dataclasses import dataclass, field

from torch import Tensor, nn

from hushtune.privacy.records import Statement
from hushtune.runs.origin import Origin
from hushtune.support.digests import tensor_digests

Key = tuple[float, ...]


@dataclass(eq=False)
class Training:
    """``alone`` is its statement without parents, and ``statement`` that with its ``parents``.

    Those are kept by what they are, so that each counts once. ``inherited`` has the digests of the starting model.
    """

    alone: Statement
    statement: Statement
    inherited: Set[str]
    parents: dict[Hashable, Statement] = field(default_factory=dict)
    buffers: dict[str, Tensor | None] = field(default_factory=dict)  # As no private data has changed them.


STEPS: dict[Key, Training] = {}


def keys_of(tensors: Iterable[Tensor]) -> list[Key]:
    return [tuple(tensor.data.flatten()[:: tensor.numel() // 4 or 1].tolist()) for tensor in tensors]


def trainings_of(model: nn.Module) -> dict[Training, list[Tensor]]:
    """Those that left any of the model's tensors as they now are, each with those tensors."""
    found: dict[Training, list[Tensor]] = {}
    tensors = [tensor for tensor in model.parameters() if STEPS and not nn.parameter.is_lazy(tensor)]
    for tensor, key in zip(tensors, keys_of(tensors), strict=True):
        if key in STEPS:
            found.setdefault(STEPS[key], []).append(tensor)
    return found


def recent_origins(model: nn.Module) -> list[Origin]:
    learned = {training: tensor_digests(tensors) for training, tensors in trainings_of(model).items()}
    return [Origin(each.statement, {*each.inherited, *own}, own, each) for each, own in learned.items()]
