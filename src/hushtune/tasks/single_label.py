"""Each image has one class: softmax and cross-entropy. A target is the class's place in the list."""

from typing import Any

import torch
from torch import Tensor

from hushtune.tasks.task import Task

_LARGEST_MATRIX = 1000


class SingleLabel(Task):
    problem_type = "single_label_classification"

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(outputs, targets, reduction="none")

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.softmax(1).scatter_(1, targets[:, None], -1.0, reduce="add")

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def answers(self, probabilities: Tensor) -> list[str]:
        return [self.classes[place] for place in probabilities.argmax(1).tolist()]

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """``confusion`` has a row for each true class, and is left out past 1,000 classes."""
        guesses, count = outputs.argmax(1), len(self.classes)
        held, right = (labels.bincount(minlength=count).double() for labels in (targets, targets[guesses == targets]))
        scores: dict[str, Any] = {
            "accuracy": float(right.sum() / len(targets)),
            "balanced_accuracy": float((right / held).nanmean()),
            "loss": float(self.losses(outputs, targets).mean()),
            "images": len(targets),
            "classes": {
                name: {"images": int(total), "accuracy": float(hits / total) if total else None}
                for name, total, hits in zip(self.classes, held, right, strict=True)
            },
        }
        if count <= _LARGEST_MATRIX:
            scores["confusion"] = (targets * count + guesses).bincount(minlength=count**2).view(count, count).tolist()
        return scores
