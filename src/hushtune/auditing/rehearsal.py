"""Two trainings on different data, in which every sample is one unit and every sum is then thrown away.

The sum of one unit is that unit's term, as the real clipping leaves it. Its length over the bound, its *reach*,
must not be above 1. And with the sums gone and the noise the same, both trainings must send and publish the
same things: a difference has come from the data by some way other than the mechanism.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hushtune.auditing.casts import Cast, Numbers
from hushtune.auditing.subjects import Subject
from hushtune.auditing.taps import Outlet, Tap
from hushtune.data import ImageSet
from hushtune.privacy.mechanism import ClippedSum
from hushtune.privacy.plan import Mechanism

ROUNDING = 1e-3  # Far more than float32 loses in a norm, and far less than a fault changes.
_TEST_IMAGES = 16

Reaches = Mapping[tuple[str, Outlet], Sequence[float]]  # For a party's outlet, at each use.


@dataclass(frozen=True)
class Scene:
    """Each party's cast, and the units that take turns at being its sample."""

    casts: Mapping[str, Cast]
    turns: Mapping[str, Numbers]


@dataclass(frozen=True)
class Findings:
    """``leak`` names the first thing that differed between the trainings."""

    reaches: Reaches
    leak: str | None

    def longest(self) -> tuple[float, str]:
        """The largest reach, and its mechanism."""
        return max((max(reaches), outlet[0]) for (_, outlet), reaches in self.reaches.items())


class _Soloist(Tap):
    def __init__(self, turns: Mapping[str, Numbers]) -> None:
        self._turns = turns
        self._uses: Counter[tuple[str, str]] = Counter()
        self.reaches: dict[tuple[str, Outlet], list[float]] = defaultdict(list)
        self.outputs: list[tuple[str, object, torch.Tensor]] = []

    def drawn(self, party: str, mechanism: Mechanism, units: torch.Tensor) -> torch.Tensor:
        turns, use = self._turns[party], self._uses[party, mechanism.name]
        self._uses[party, mechanism.name] += 1
        return torch.tensor([turns[use % len(turns)]])

    def summed(self, party: str, outlet: Outlet, clipped: ClippedSum) -> ClippedSum:
        reach = float(clipped.vector.cpu().double().norm()) / clipped.bound
        self.reaches[party, outlet].append(reach if math.isfinite(reach) else math.inf)
        return ClippedSum(torch.zeros_like(clipped.vector), clipped.bound)

    def sent(self, party: str, tensors: Mapping[str, torch.Tensor], fields: Mapping[str, object]) -> None:
        self.record(f"a reply of '{party}'", tensors, fields)

    def record(self, what: str, tensors: Mapping[str, torch.Tensor], fields: Mapping[str, object]) -> None:
        """Keep a tensor as its norm and a projection, since all replies together may not fit in memory."""
        sketches = [torch.zeros(2, dtype=torch.float64)]
        for tensor in tensors.values():
            flat = tensor.detach().cpu().double().flatten().nan_to_num(0.0, 0.0, 0.0)
            sketches.append(torch.stack([flat.norm(), flat @ torch.arange(len(flat), dtype=flat.dtype).cos()]))
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.outputs.append((what, (shapes, dict(fields)), torch.stack(sketches)))


def rehearse(subject: Subject, scenes: tuple[Scene, Scene], images: Mapping[str, ImageSet], seed: int) -> Findings:
    """Each party's model is compared on a few of its ``images``."""
    first, second = (_Soloist(scene.turns) for scene in scenes)
    for scene, tap in zip(scenes, (first, second), strict=True):
        model = subject.train(scene.casts, tap, seed)
        for party, own in images.items():
            logits = model(party, own.subset(np.arange(min(len(own), _TEST_IMAGES))))
            tap.record(f"the model of '{party}'", {"logits": logits}, {})
    reaches = {
        key: [max(pair) for pair in zip(ones, second.reaches[key], strict=False)] or ones
        for key, ones in first.reaches.items()
    }
    return Findings(reaches, _first_difference(first, second))


def _first_difference(first: _Soloist, second: _Soloist) -> str | None:
    for (what, form, sketch), (_, other_form, other) in zip(first.outputs, second.outputs, strict=True):
        if form != other_form or ((sketch - other).abs() > ROUNDING * sketch[:, :1]).any():
            return what
    return None
