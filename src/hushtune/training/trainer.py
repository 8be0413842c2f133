"""Private training of a user's own model, in the user's own loop."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from hushtune.clipping import Clipper
from hushtune.clipping.batches import number_units
from hushtune.errors import BudgetError, DataError, OptionError
from hushtune.privacy.calibration import Request, make_plan
from hushtune.privacy.mechanism import SMALLEST_BOUND, Curator
from hushtune.privacy.randomness import Randomness
from hushtune.privacy.statement import Statement, make_statement
from hushtune.training.distributed import join_ranks
from hushtune.training.step import PrivateStep
from hushtune.training.units import UnitIndex

FORMAT = 1
_MECHANISM = "gradient"


class PrivateTrainer:
    """Owns sampling, clipping, noise and accounting for ``steps`` steps of ``batch_size`` units on average.

    ``dataset`` is map-style and yields (input, target). ``loss_fn(raw model output, targets)`` gives one loss
    an example. ``units`` holds one id an example, in any order. Under torchrun every rank passes the whole
    data set, in one order, and the batch size is global. No ledger is charged.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        optimizer: torch.optim.Optimizer,
        *,
        epsilon: float,
        steps: int,
        batch_size: int,
        delta: float | None = None,
        max_grad_norm: float = 1.0,
        units: Iterable[Hashable] | None = None,
        insecure_noise_seed: int | None = None,
    ) -> None:
        index = _index(dataset, units)
        for name, value in (("steps", steps), ("batch_size", batch_size)):
            if not (hasattr(value, "__index__") and value >= 1):
                raise OptionError(f"{name} can't be {value!r}. Give a whole number, 1 or more.")
        if not (isinstance(max_grad_norm, int | float | np.number) and SMALLEST_BOUND <= max_grad_norm < math.inf):
            raise OptionError(
                f"max_grad_norm can't be {max_grad_norm!r}. Give a finite number, {SMALLEST_BOUND:g} or more."
            )
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
            raise OptionError("optimizer must be a torch optimizer that steps on gradients alone, such as SGD or Adam.")
        plan = make_plan([Request(_MECHANISM, int(steps), int(batch_size))], index.count, epsilon, delta)
        clipper = Clipper(model, loss_fn, max_grad_norm if plan.private else math.inf)
        updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not updated & set(map(id, clipper.parameters.values())):
            raise OptionError(
                "The optimizer holds no trainable parameter of this model. Build it from model.parameters()."
            )
        ranks = join_ranks(next(iter(clipper.parameters.values())).device)
        budget = {"epsilon": epsilon, "delta": plan.delta, "steps": steps, "batch_size": batch_size}
        layout = hashlib.sha256(index.numbers.numpy().tobytes()).digest()
        ranks.require_same(budget | {"insecure_noise_seed": insecure_noise_seed is None, "units": layout})
        for tensor in model.state_dict().values():
            ranks.copy_first_(tensor)
        self._model, self._dataset, self._optimizer = model, dataset, optimizer
        self._unit_column = None if units is None else "units"
        self._curator = Curator(plan, Randomness(insecure_noise_seed), ranks=ranks)
        self._secret = insecure_noise_seed is None
        self._step = PrivateStep(clipper, self._load, index, self._curator, type(dataset) is not TensorDataset)

    def _load(self, indices: torch.Tensor) -> tuple[Any, Any]:
        if type(self._dataset) is TensorDataset:
            batch = [tensor.index_select(0, indices.to(tensor.device)) for tensor in self._dataset.tensors]
        else:
            batch = default_collate([self._dataset[index] for index in indices.tolist()])
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise DataError("The data set must yield (input, target). Put several inputs in a tuple or a dict.")
        return batch[0], batch[1]

    @property
    def steps_left(self) -> int:
        return self._curator.left(_MECHANISM)

    def step(self) -> None:
        """Take one step. It returns nothing, because a loss is private, and raises once the plan is spent."""
        self._curator.ranks.require_same({"the state that they loaded": (self.steps_left, self._secret)})
        self._optimizer.zero_grad(set_to_none=True)  # A gradient from elsewhere would bypass the noise.
        self._step(_MECHANISM, self._optimizer)

    def statement(self) -> Statement:
        """A dict shaped like ``privacy.json``. It covers all planned steps, taken or not."""
        self._step.clipper.refuse_if_spoiled()
        return make_statement({"local": self._curator.plan}, self._unit_column, self._secret)

    def state_dict(self) -> dict[str, Any]:
        """The model, the optimizer and the steps taken. It holds no state of the secret generator."""
        self._step.clipper.refuse_if_spoiled()
        return {
            "format": FORMAT,
            "plan": self._curator.plan.to_json(),
            "secret": self._secret,
            "steps_taken": self._curator.used[_MECHANISM],
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. Steps that this trainer has taken stay spent."""
        if state.get("format") != FORMAT or state["plan"] != self._curator.plan.to_json():
            raise BudgetError(
                "This state was saved under another plan. Build the trainer with the same data, epsilon, delta, "
                "steps and batch_size as before."
            )
        self._model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._secret &= state["secret"]
        self._curator.used[_MECHANISM] = max(self._curator.used[_MECHANISM], state["steps_taken"])


def _index(dataset: Any, units: Iterable[Hashable] | None) -> UnitIndex:
    if isinstance(dataset, DataLoader | IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise DataError(
            "PrivateTrainer draws its own Poisson samples, so it takes no DataLoader or stream. "
            "Pass a map-style Dataset, such as loader.dataset."
        )
    if len(dataset) == 0:
        raise DataError("The data set is empty. Pass one with at least one example.")
    if units is None:
        return UnitIndex(torch.arange(len(dataset)))
    return UnitIndex(number_units(units, len(dataset)))
