"""The weights that each step of a ``PrivateTrainer`` has left in this process.

Its user may stop after any step, and go on with those weights in another trainer or in ``finetune``. Hashing a whole
model at every step would be slow, so a step is remembered by a few values from a few tensors.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from torch import Tensor, nn

from hushtune.privacy.records import Statement
from hushtune.runs.origin import Origin
from hushtune.support.digests import shapes_of, tensor_digests

Key = tuple[float, ...]


@dataclass(eq=False)
class Training:
    """``inherited`` has the digests of the model before training, and ``trained`` those of its trainable tensors."""

    statement: Statement
    inherited: Set[str]
    trained: Set[str]
    buffers: dict[str, Tensor | None] = field(default_factory=dict)  # As no private data has changed them.


STEPS: dict[Key, Training] = {}


def keys_of(tensors: Iterable[Tensor]) -> list[Key]:
    return [tuple(tensor.detach().flatten()[:: max(1, tensor.numel() // 4)].tolist()) for tensor in tensors]


def trainings_of(model: nn.Module) -> dict[Training, list[Tensor]]:
    """Those that left any of the model's tensors as they now are, each with those tensors."""
    found: dict[Training, list[Tensor]] = {}
    tensors = [tensor for tensor in model.parameters() if STEPS and not nn.parameter.is_lazy(tensor)]
    for tensor, key in zip(tensors, keys_of(tensors), strict=True):
        if key in STEPS:
            found.setdefault(STEPS[key], []).append(tensor)
    return found


def recent_origins(model: nn.Module, digests: Set[str]) -> list[Origin]:
    origins = []
    for training, tensors in trainings_of(model).items():
        shapes = shapes_of(training.trained)
        covered = {digest for digest in digests if digest in training.inherited or shapes_of([digest]) <= shapes}
        origins.append(Origin(training.statement, covered, tensor_digests(tensors)))
    return origins
