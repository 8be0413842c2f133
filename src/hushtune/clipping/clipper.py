"""The sum of clipped per-unit gradients, over a batch of any size."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hushtune import console
from hushtune.clipping.batches import (
    Batch,
    count_examples,
    form_of,
    map_tensors,
    number_units,
    take,
    units_by_size,
)
from hushtune.clipping.gradients import squared_norms
from hushtune.clipping.memory import examples_that_fit, limit_fragmentation
from hushtune.clipping.objective import LossFunction, Objective
from hushtune.clipping.preflight import Clearance, preflight
from hushtune.clipping.survey import NoFastPath
from hushtune.clipping.tape import Tape
from hushtune.errors import ModelError, OptionError
from hushtune.heap import keep_freed_memory
from hushtune.privacy.mechanism import ClippedSum
from hushtune.privacy.model_state import SpoiledModel, state_unchanged

Load = Callable[[Tensor], Batch]

# A unit whose squared norm is less certain than this, as a share, has its gradient formed and measured directly.
_MOST_DOUBT = 1e-3


class Clipper:
    """Sums each unit's gradient after clipping it to ``max_grad_norm``. It adds no noise.

    A unit's gradient is the mean over its examples, and counts as zero unless it is finite. Each unit's term
    depends on that unit alone and has a norm of at most ``max_grad_norm``, which is thus the sum's sensitivity.

    ``loss_fn(model output, targets)`` returns one loss per example. The parameters are those that require a
    gradient when the clipper is made.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFunction, max_grad_norm: float = 1.0) -> None:
        if not isinstance(model, nn.Module) or not callable(loss_fn):
            raise ModelError("Clipper takes a torch.nn.Module, and then a function that gives one loss per example.")
        if not hasattr(max_grad_norm, "__float__") or not max_grad_norm > 0:
            raise OptionError(f"max_grad_norm is {max_grad_norm!r}. Give a number above 0, such as 1.0.")
        self._objective = Objective(model, loss_fn)
        keep_freed_memory()
        self._bound = float(max_grad_norm)
        self._clearances: dict[Hashable, Clearance] = {}
        self._latest: Clearance | None = None
        self._warned = False
        self._spoiled = ""
        self.micro_batch_size: int | None = None
        """The most examples in one pass. By default, as many as memory allows. It never changes the result."""

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return self._objective.parameters

    @property
    def max_grad_norm(self) -> float:
        return self._bound

    @property
    def slow_reason(self) -> str | None:
        """Why the latest preflight chose to run examples one at a time, if it did."""
        return self._latest.reason or None if self._latest else None

    def __call__(self, inputs: Any, targets: Any, units: Iterable[Hashable] | None = None) -> dict[str, Tensor]:
        """``inputs`` is a tensor, a tuple of arguments or a mapping of keywords; ``units``, one id an example."""
        batch = (inputs, targets)
        count = count_examples(batch)
        numbers = count if units is None else number_units(units, count)
        self.preflight(inputs, targets)
        return self._objective.split(self.clipped_sum(lambda positions: take(batch, positions), numbers).vector)

    def preflight(self, inputs: Any, targets: Any) -> Clearance:
        """Check the model on made-up examples of the same shapes and dtypes, unless that has been done."""
        self._objective.list_modules()
        return self._clear((inputs, targets))

    def clipped_sum(self, load: Load, units: Tensor | int) -> ClippedSum:
        """``load`` fetches examples by position. ``units`` has each one's unit, or counts one-example units."""
        self.refuse_if_spoiled()
        objective = self._objective
        objective.list_modules()
        objective.check_parameters()
        if self._latest is None and (len(units) if isinstance(units, Tensor) else units):
            self._clear(self._fetch(load, torch.arange(1)))  # Outside the guard, which would undo a model's set-up.
        try:
            with objective.differentiable(), state_unchanged(objective.modules, objective.device) as start_afresh:

                def load_afresh(positions: Tensor) -> Batch:
                    start_afresh()  # Each pass begins with a load.
                    return load(positions)

                return ClippedSum(self._sum(load_afresh, units), self._bound)
        except SpoiledModel as refusal:
            self._spoiled = str(refusal)
            raise

    def refuse_if_spoiled(self) -> None:
        """Raise again, if a pass has written private data into a parameter."""
        if self._spoiled:
            raise SpoiledModel(self._spoiled)

    def _sum(self, load: Load, units: Tensor | int) -> Tensor:
        vector, totals = self._objective.zeros()
        for members in units_by_size(units):
            clearance = self._latest
            assert clearance is not None
            fitting = max(1, self._capacity() // members.shape[1])
            for done, some in enumerate(members.tensor_split(math.ceil(members.shape[0] / fitting))):
                limit_fragmentation(self._objective, done, some.numel() * clearance.example_bytes)
                for unit in self._add_together(totals, load, some):
                    self._add_alone(vector, load, unit)
        return vector

    def _clear(self, batch: Batch) -> Clearance:
        objective = self._objective
        key = (form_of(batch), objective.setting())
        if key not in self._clearances:
            objective.check_parameters()
            with objective.differentiable():
                like = map_tensors(lambda tensor: (tensor[:0] if tensor.ndim else tensor).to(objective.device), batch)
                self._clearances[key] = preflight(objective, like, compare=math.isfinite(self._bound))
            if reason := self._clearances[key].reason:
                self._warn_of_slowness(reason)
        self._latest = self._clearances[key]
        return self._latest

    def _warn_of_slowness(self, reason: str) -> None:
        if not self._warned:
            console.warn(f"This model is clipped one example at a time, which is exact but slow: {reason}.")
        self._warned = True

    def _capacity(self) -> int:
        assert self._latest is not None
        if self._latest.route is None:
            return 1
        return self.micro_batch_size or examples_that_fit(self._objective, self._latest.example_bytes)

    def _fetch(self, load: Load, positions: Tensor) -> Batch:
        device = self._objective.device
        return map_tensors(lambda tensor: tensor.detach().to(device), tuple(load(positions)))

    def _add_together(self, totals: dict[str, Tensor], load: Load, members: Tensor) -> Iterable[Tensor]:
        """Add the units that one pass can settle, and return the others."""
        units = members.shape[0]
        if units == 1:
            return members
        batch = self._fetch(load, members.flatten())
        route = self._clear(batch).route
        if route is None:
            return members
        if math.isinf(self._bound):
            return self._add_unclipped(totals, batch, members)
        try:
            tape = Tape(self._objective, route, batch, units)
        except NoFastPath as refusal:
            self._warn_of_slowness(str(refusal))
            return members
        except RuntimeError:
            if not route.channels_last:
                raise
            route.channels_last = False  # Which layout a layer gets varies with the batch, and view() may mind.
            return self._add_together(totals, load, members)
        bound = min(self._bound, math.sqrt(torch.finfo(tape.dtype).max) / 2)  # So that its square is finite.
        # Both comparisons are false for NaN.
        settled = (tape.squares < math.inf) & (tape.doubt <= tape.squares.clamp(min=bound**2).mul_(_MOST_DOUBT))
        factors = tape.squares.rsqrt().mul_(bound).clamp_(max=1)
        if settled.all():  # The one wait for the device in a micro-batch.
            tape.add_to(totals, factors)
            return ()
        tape.add_to(totals, factors, leave_out=~settled)
        return members[~settled.cpu()]

    def _add_unclipped(self, totals: dict[str, Tensor], batch: Batch, members: Tensor) -> Iterable[Tensor]:
        weights = torch.full((members.numel(),), 1 / members.shape[1], dtype=torch.float64)
        gradients = self._objective.gradients(self._objective.losses(batch), weights)
        if not sum((gradient.sum() for gradient in gradients.values()), torch.zeros(())).isfinite():
            return members
        for name, gradient in gradients.items():
            totals[name].add_(gradient)
        return ()

    def _add_alone(self, vector: Tensor, load: Load, unit: Tensor) -> None:
        """The exact path for one unit of any size: its ordinary gradient, gathered in pieces and clipped once."""
        mean, parts = self._objective.zeros()
        pending = list(unit.split(self._capacity()))
        while pending:
            positions = pending.pop()
            batch = self._fetch(load, positions)
            if self._clear(batch).route is None and len(positions) > 1:
                pending += positions.split(1)
                continue
            weights = torch.full((len(positions),), 1 / len(unit), dtype=torch.float64)
            for name, gradient in self._objective.gradients(self._objective.losses(batch), weights).items():
                parts[name].add_(gradient)
        norm = math.sqrt(squared_norms(mean[None]))
        if math.isinf(norm) and mean.isfinite().all():  # Only the squares overflowed.
            largest = mean.abs().max()
            norm = float(largest) * math.sqrt(squared_norms(mean[None] / largest))
        if math.isfinite(norm):
            vector.add_(mean, alpha=self._bound / norm if norm > self._bound else 1.0)
