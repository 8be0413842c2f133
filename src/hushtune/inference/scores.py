"""How well predictions match labels. On private images these figures are private."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_LARGEST_MATRIX = 1000


def score(logits: torch.Tensor, labels: NDArray[np.int64], classes: Sequence[str]) -> dict[str, Any]:
    """``confusion`` has a row for each true class, and is left out past 1,000 classes."""
    guesses, count = logits.argmax(1).numpy(), len(classes)
    held = np.bincount(labels, minlength=count)
    right = np.bincount(labels[guesses == labels], minlength=count)
    scores: dict[str, Any] = {
        "accuracy": float(right.sum() / len(labels)),
        "balanced_accuracy": float((right[held > 0] / held[held > 0]).mean()),
        "loss": float(torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))),
        "images": len(labels),
        "classes": {
            name: {"images": int(total), "accuracy": float(hits / total) if total else None}
            for name, total, hits in zip(classes, held, right, strict=True)
        },
    }
    if count <= _LARGEST_MATRIX:
        scores["confusion"] = np.bincount(labels * count + guesses, minlength=count**2).reshape(count, count).tolist()
    return scores
