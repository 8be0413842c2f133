"""Decides, on made-up examples, whether a model can be clipped at all, and whether the fast path is right for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hushtune.clipping.batches import Batch, count_examples, map_tensors, synthetic, take, tensors_in
from hushtune.clipping.first_call import set_up
from hushtune.clipping.objective import Objective
from hushtune.clipping.precision import full_precision
from hushtune.clipping.sandbox import Exactly, generators_used, reseed, restored, widen
from hushtune.clipping.survey import NoFastPath, Sighting, Stop, find_route, watch
from hushtune.clipping.tape import Route, Tape
from hushtune.errors import HushtuneError, ModelError
from hushtune.privacy.model_attributes import Attributes

_TOLERANCE = 1e-7
_LARGE_EXAMPLE_BYTES = 16 << 20


@dataclass(frozen=True)
class Clearance:
    route: Route | None
    """None if examples must run one at a time, for the ``reason`` given."""
    example_bytes: int
    """Roughly the memory that one more example takes in a pass."""
    draws: bool
    """Whether the model may draw random numbers."""
    reason: str = ""


def preflight(objective: Objective, like: Batch, compare: bool = True) -> Clearance:
    """Raise `ModelError` if the model changes its own state, or if examples influence each other."""
    largest, sightings, generators, assigns = _first_look(objective, like)
    if assigns and set_up(objective, like, largest):
        largest, sightings, generators, _ = _first_look(objective, like)
    draws = bool(generators) or any(sighting.draws for sighting in sightings)
    example_bytes = max(1, sightings[1].saved_bytes - sightings[0].saved_bytes)
    if not compare:
        return Clearance(Route([], channels_last=False), example_bytes, draws)
    count, sum_bytes = 2 if example_bytes > _LARGE_EXAMPLE_BYTES else 5, objective.dtype.itemsize
    with restored(objective, wide=True, filled=True) as attributes, full_precision(objective.device):
        batch, other = (
            map_tensors(lambda tensor: widen(tensor.to(objective.device)), synthetic(like, count, largest, seed))
            for seed in (0, 1)
        )
        try:
            loop = _Loop(objective, batch)
            try:
                if unseen := generators - {"torch"}:
                    raise NoFastPath(f"it draws from {min(unseen)}, and so may take turns that no trial has seen")
                route, formed_numbers = _verified(objective, find_route(*sightings), batch, loop)
                _check_first_call(objective, batch, attributes)
                return Clearance(route, example_bytes + formed_numbers * sum_bytes, draws)
            except NoFastPath:
                _check_independence(objective, batch, other, loop.losses)
                raise
        except NoFastPath as refusal:
            reason = str(refusal).rstrip(".")
    return Clearance(None, example_bytes, draws=True, reason=reason)


def _first_look(objective: Objective, like: Batch) -> tuple[int, list[Sighting], set[str], bool]:
    """The largest integer to make up, the survey, the generators drawn from, and whether attributes were assigned."""
    with restored(objective) as attributes:
        reseed(objective.device)
        try:
            largest, sightings = 1, _survey(objective, like, 1)
        except ModelError:
            largest, sightings = 0, _survey(objective, like, 0)  # With one class, 1 is no label.
        return largest, sightings, generators_used(objective.device), attributes.assigned()


def _survey(objective: Objective, like: Batch, largest_integer: int) -> list[Sighting]:
    """Watch two batch sizes, and make sure that the slow path, at least, works."""

    def differentiate_one() -> None:
        objective.gradients(objective.losses(synthetic(like, 1, largest_integer)), torch.ones(1))

    try:
        sightings = [watch(objective, synthetic(like, count, largest_integer)) for count in (2, 3)]
        try:
            differentiate_one()
        except (ModelError, RuntimeError, ValueError, IndexError):
            objective.needs_pairs = True
            differentiate_one()
    except HushtuneError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{tuple(tensor.shape[1:])} {tensor.dtype}" for tensor in tensors_in(like))
        raise ModelError(
            f"The model or loss_fn failed on made-up examples of shapes {shapes}: {error}. Check that "
            "loss_fn(model(inputs), targets) has a gradient on a batch of any size, with values between 0 and 1."
        ) from error
    return sightings


def _losses(objective: Objective, batch: Batch, positions: list[int] | None = None) -> Tensor:
    reseed(objective.device)
    examples = take(batch, torch.tensor(positions or range(count_examples(batch))))
    with Exactly():
        return objective.losses(examples)


class _Loop:
    """The reference: each example alone, through ordinary autograd."""

    def __init__(self, objective: Objective, batch: Batch, before_each: Callable[[], None] = lambda: None) -> None:
        count = count_examples(batch)
        self.factors = torch.linspace(1, 2, count, dtype=torch.float64, device=objective.device)
        self.losses, self.squares = torch.zeros_like(self.factors), torch.zeros_like(self.factors)
        self.sums = objective.zeros()[1]
        for position in range(count):
            before_each()
            self.losses[position], gradients = self._alone(objective, batch, position)
            while gradients:
                name, gradient = gradients.popitem()
                self.sums[name].add_(gradient, alpha=float(self.factors[position]))
                self.squares[position] += torch.linalg.vector_norm(gradient).square()
        if not (self.losses + self.squares).isfinite().all():
            raise NoFastPath("its gradient is not finite on made-up examples, so the fast path can't be checked")
        self.floor = 1e-12 * float(self.squares.sum().sqrt())  # Less than this in a gradient is rounding.

    @staticmethod
    def _alone(objective: Objective, batch: Batch, position: int) -> tuple[Tensor, dict[str, Tensor]]:
        try:
            loss = _losses(objective, batch, [position])
            return loss.detach()[0], objective.gradients(loss, torch.ones(1))
        except (RuntimeError, TypeError) as error:
            raise NoFastPath(f"it doesn't run in float64, so the fast path can't be checked ({error})") from error


def _close(found: Tensor, wanted: Tensor, floor: float = 0.0) -> bool:
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm() + floor)


def _verified(objective: Objective, stops: list[Stop], batch: Batch, loop: _Loop) -> tuple[Route, int]:
    """A route on which the fast path equals the loop, and how many numbers it stores for each unit."""
    route = Route(stops, channels_last=True)
    try:
        wrong, formed_numbers = _wrong_parameters(objective, route, batch, loop)
    except NoFastPath:
        route = Route(stops, channels_last=False)  # A model may call view() on what a convolution returns.
        wrong, formed_numbers = _wrong_parameters(objective, route, batch, loop)
    if wrong:  # Shapes don't show in which order the batch was merged with another dimension.
        route = Route([replace(stop, interleaved=bool(stop.parameters & wrong)) for stop in stops], route.channels_last)
        wrong, formed_numbers = _wrong_parameters(objective, route, batch, loop)
    if wrong:
        raise NoFastPath(f"the fast gradient of {min(wrong)} differs from that of a loop over examples")
    for stop in stops:
        merged = stop.output.axis is not None and stop.output.sizes[stop.output.axis] > 1
        if merged and not any(loop.sums[name].any() for name in stop.parameters):
            raise NoFastPath(f"made-up examples give {min(stop.parameters)} no gradient to check its rule against")
    return route, formed_numbers


def _wrong_parameters(objective: Objective, route: Route, batch: Batch, loop: _Loop) -> tuple[set[str], int]:
    count, wrong = count_examples(batch), set()
    reseed(objective.device)
    try:
        examples = take(batch, torch.arange(count))
        with Exactly():
            tape = Tape(objective, route, examples, count)
        for name, wanted in loop.sums.items():
            found = torch.zeros_like(wanted)
            tape.add_to({name: found}, loop.factors)
            if not _close(found, wanted, loop.floor):
                wrong.add(name)
    except Exception as error:  # Whatever stops a rule, the loop has just shown that it works.
        raise NoFastPath(str(error)) from error
    if not _close(tape.losses, loop.losses):
        raise NoFastPath("its losses change from one call to the next")
    if not wrong and not _close(tape.squares, loop.squares):
        raise NoFastPath("the fast norms differ from those of a loop over examples")
    return wrong, tape.formed_numbers


def _check_first_call(objective: Objective, batch: Batch, attributes: Attributes) -> None:
    """Real passes all start from the same attributes, so whatever a model sets on its first call, it sets on each."""
    if not attributes.assigned():
        return
    loop = _Loop(objective, batch, attributes.reset)
    attributes.reset()
    losses = _losses(objective, batch)
    gradients = objective.gradients(losses, loop.factors)
    if not _close(losses.detach(), loop.losses) or not all(
        _close(gradients.get(name, 0 * wanted), wanted, loop.floor) for name, wanted in loop.sums.items()
    ):
        raise ModelError(
            "The model sets itself up from the first batch that it sees, so examples would influence each other. "
            "Call it once beforehand, on public or made-up input."
        )


def _check_independence(objective: Objective, batch: Batch, other: Batch, alone: Tensor) -> None:
    together = _losses(objective, batch).detach()
    if _close(together, alone):
        return
    if not _close(_losses(objective, batch).detach(), together):
        raise ModelError(
            "The model gives other losses each time it sees the same examples, so it keeps state between calls or "
            "has a random generator of its own. Remove the state, and draw from torch's default generator."
        )
    # Random draws differ between a batch and an example alone. With the same draws, only the company can matter.
    # Every example gets a twin, because one example's loss may be flat whatever is drawn.
    twins = _losses(objective, batch, sorted(2 * list(range(len(alone))))).detach()
    draws = not _close(twins[0::2] - twins[1::2], alone * 0, 1e-12)
    first = iter(tensors_in(batch))
    mixed = map_tensors(lambda rest: torch.cat([mine[:1], rest[1:]]) if (mine := next(first)).ndim else mine, other)
    if not draws or not _close(_losses(objective, mixed).detach()[0], together[0]):
        raise ModelError(
            "Examples in a batch influence each other: an example's loss changes with the others beside it, so "
            "clipping can't bound what it contributes. Remove whatever works across the batch from the model and "
            "loss_fn: batch statistics, mixing, contrastive terms, or division by the batch size."
        )
