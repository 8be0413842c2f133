"""What a federated method is. The simulator and the deployment drive the same two halves.

Before the first round everyone agrees on a ``Federation``, which is all public. From it alone a method
derives its settings, each site's requests for budget, and the shapes of its messages.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from hushtune.data.imageset import ImageSet
from hushtune.options.simulate import MethodOptions
from hushtune.privacy.calibration import Request
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import ChannelKey, Plan
from hushtune.privacy.randomness import Randomness
from hushtune.tasks import Task, make_task

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Message:
    """Named tensors and plain JSON. A receiver never changes a message: several sites may share its tensors."""

    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SharedSum:
    """What a round adds up under masks: the replies' ``tensor``, whose units' terms are clipped to ``bound``.

    The server's half gets ``factor`` times the roster's noisy mean, as the reply of each of its sites.
    """

    tensor: str
    mechanism: str
    bound: float
    channel: str | None = None
    factor: float = 1.0


@dataclass(frozen=True)
class Federation:
    """``units`` maps each site's name to its N, in a fixed order. Only a simulation knows ``true_groups``."""

    options: MethodOptions
    classes: tuple[str, ...]
    units: Mapping[str, int]
    named_classes: bool = True
    true_groups: Mapping[str, int] | None = None
    input_shape: tuple[int, ...] | None = None  # Of the tensors that a user's Dataset feeds to a user's module.

    @property
    def task(self) -> Task:
        return make_task(self.options.task, self.classes, self.options.target_range)


class Half(Protocol):
    def state(self) -> dict[str, Any]:
        """All that changes between rounds, in a form that ``runs.checkpoint.save_state`` takes."""

    def restore(self, state: Mapping[str, Any]) -> None: ...


class ServerHalf(Half, Protocol):
    """Turns replies into the next messages, and never sees data. Its state never holds an un-noised sum."""

    def requests(self, number: int) -> Mapping[str, Message]:
        """Each site's message in round ``number``, counted from 0. The state alone decides it."""

    def shared_sum(self, number: int) -> SharedSum | None:
        """Under a secure sum: what this round masks. Sites whose request is one object are added together."""

    def absorb(self, number: int, replies: Mapping[str, Message]) -> None:
        """A site that dropped out has no reply."""

    def shared(self) -> Message:
        """After the last round: what the operator keeps. It is covered by the sites' guarantees."""

    def diagnostics(self) -> dict[str, Any]:
        """Plain JSON for the report."""


class SiteHalf(Half, Protocol):
    """Alone holds data. All that it says has passed through its ``Curator``."""

    def reply(self, number: int, request: Message) -> Message:
        """It may have missed earlier rounds. The last round's request brings the final shared models."""

    def result(self) -> Message:
        """After the last round: this site's own model. It is covered by the guarantee."""

    def logits(self, images: ImageSet) -> torch.Tensor:
        """After the last round: images × classes under this site's model, with images read as in training."""

    def evaluate(self, own: ImageSet, others: Sequence[ImageSet]) -> dict[str, Any]:
        """Private figures on its own test images and, in a simulation, the other sites'.

        Among them is the ``assessment`` of its own images, from which the task's scores are worked out.
        """


class Method(Protocol):
    """Built as ``Method(federation, settings=None, model=None)``, which refuses bad options before any charge.

    It holds public things only, such as the pretrained model, so the halves in one process may share it.
    ``settings`` is plain JSON of the chosen hyperparameters; given back, it overrides the defaults' rules.
    """

    federation: Federation
    settings: dict[str, Any]
    rounds: int  # Every exchange, with those that set up and the last, which hands out the final models.
    fingerprint: str  # Of the starting weights.
    notes: Sequence[str]  # For the statement's limits.
    shared_channels: Collection[ChannelKey]  # Under a secure sum: those of which a site itself never uses the result.

    def budget(self, site: str) -> Sequence[Request]:
        """The worst case of the site's mechanisms. A site makes its own plan from these."""

    def request_shapes(self, number: int) -> Shapes:
        """The tensors that a request of this round may hold."""

    def reply_shapes(self, number: int) -> Shapes: ...

    def server(self, plans: Mapping[str, Plan], randomness: Randomness) -> ServerHalf: ...

    def site(self, name: str, images: ImageSet, curator: Curator) -> SiteHalf: ...

    def rehearse_export(self) -> None:
        """Before a charge: refuse a model that would give no release."""

    def require_room(self, images: int, scored: int = 0, distinct: int | None = None) -> None:
        """Before a charge: refuse if the disk can't take what is kept of so many training and scored images.

        Where some are repeats, ``distinct`` is how many differ.
        """

    def export(self, results: Mapping[str, Message], shared: Message | None, folder: Path) -> dict[str, Any]:
        """Write these sites' models (all in a simulation, one at a deployed site, none for the operator).

        Returns the description that ``RunFolder.publish`` asks for, with ``sites``, a dict by site name.
        """
