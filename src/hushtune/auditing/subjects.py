"""What is audited: fine-tuning or a simulated federation, planned once and trained many times."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import nn

from hushtune.auditing.datasets import AuditData
from hushtune.auditing.hooks import Coalition, HookedCurator, Hooks
from hushtune.data import ImageSet
from hushtune.federated.methods import build_method
from hushtune.federated.parties import make_plans
from hushtune.federated.protocol import Federation, Method, SiteHalf
from hushtune.federated.simulation import Simulation
from hushtune.models.backbone import Backbone
from hushtune.options.finetune import FinetuneOptions
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness
from hushtune.single_site.selection import PublicSelector
from hushtune.single_site.tuning import FineTuning
from hushtune.tasks import Task
from hushtune.training.likeness import LIKENESS, likeness_batch
from hushtune.training.recipe import choose_recipe

LOCAL = "local"

# The outputs of a party's published model. It holds until the subject's next training.
Model = Callable[[str, ImageSet], torch.Tensor]


class Subject(Protocol):
    name: str
    task: Task
    plans: Mapping[str, Plan]
    quick: bool  # Whether it is a probe on cached features, and so trains in seconds.

    def resized(self, units: Mapping[str, int]) -> "Subject":
        """The same options, planned for other numbers of units."""

    def require_room(self, images: int, scored: int, distinct: int) -> None:
        """Refuse if the disk is too small. The numbers are those of ``Method.require_room``."""

    def train(self, datasets: Mapping[str, AuditData], hooks: Hooks, noise_seed: int | None) -> Model: ...


class Tuning:
    """``hushtune finetune``. Building one runs the preflight."""

    def __init__(
        self,
        options: FinetuneOptions,
        backbone: Backbone,
        units: int,
        task: Task,
        public: ImageSet | None = None,
        measures_likeness: bool = False,
    ) -> None:
        self._options, self._backbone, self.task, self._public = options, backbone, task, public
        self._recipe = choose_recipe(options, options.tune, backbone, units, task)
        if measures_likeness:
            self._recipe = replace(self._recipe, likeness_batch=likeness_batch(units))
        self.name, self._frozen = self._recipe.tune, not (self._recipe.backbone or self._recipe.likeness_batch)
        self.plans: Mapping[str, Plan] = {LOCAL: self._recipe.plan(units, options.epsilon, options.delta)}
        self._unused: FineTuning | None = self._build()
        self.quick = not self._recipe.backbone and self._unused.model.encoder.identity is not None

    def resized(self, units: Mapping[str, int]) -> "Tuning":
        options = self._options.model_copy(update={"tune": self._recipe.tune})
        return Tuning(options, self._backbone, units[LOCAL], self.task, self._public, LIKENESS in self.plans[LOCAL])

    def require_room(self, images: int, scored: int, distinct: int) -> None:
        if self._unused and self._unused.network:
            self._unused.network.require_room(images)

    def _build(self) -> FineTuning:
        backbone = self._backbone if self._frozen else copy.deepcopy(self._backbone)
        return FineTuning(backbone, self.task, self._recipe, self._options)

    def _fresh(self) -> FineTuning:
        if self._frozen:  # A probe overwrites the head and changes nothing else, so the encoder can be shared.
            assert self._unused is not None
            return self._unused
        tuning, self._unused = self._unused or self._build(), None
        return tuning

    def train(self, datasets: Mapping[str, AuditData], hooks: Hooks, noise_seed: int | None) -> Model:
        tuning, dataset, selector = self._fresh(), datasets[LOCAL], None
        if self._public and self._recipe.backbone:
            selector = PublicSelector(tuning.model, self._public, self._recipe.backbone.steps, self._options.patience)
        curator = HookedCurator(Curator(self.plans[LOCAL], Randomness(noise_seed)), LOCAL, dataset.present, hooks)
        tuning.fit(dataset.images, curator, selector=selector)
        return lambda _, images: tuning.model.outputs(images, as_in_training=True)


class Federating:
    """``hushtune simulate``. Building one runs the preflight."""

    def __init__(self, federation: Federation, module: nn.Module | None = None) -> None:
        self._module, self._method, self.task = module, build_method(federation, model=module), federation.task
        self.name, learners = federation.options.method, getattr(self._method, "learners", None)
        self.quick = learners is not None and learners.model.frozen and learners.model.encoder.identity is not None
        self.plans: Mapping[str, Plan] = make_plans(self._method)

    def resized(self, units: Mapping[str, int]) -> "Federating":
        return Federating(replace(self._method.federation, units=dict(units)), self._module)

    def require_room(self, images: int, scored: int, distinct: int) -> None:
        self._method.require_room(images, scored, distinct)

    def train(self, datasets: Mapping[str, AuditData], hooks: Hooks, noise_seed: int | None) -> Model:
        method: Any = _HookedMethod(self._method, datasets, hooks, noise_seed)
        simulation = Simulation(
            method,
            {name: dataset.images for name, dataset in datasets.items()},
            self.plans,
            lambda number, site, request, reply: hooks.sent(site, reply.tensors, reply.fields),
        )
        if any(plan.trusts_server for plan in self.plans.values()):
            _hook_aggregates(simulation.server.half, hooks)
        simulation.run()
        return lambda site, images: simulation.sites[site].half.logits(images)


class _HookedMethod:
    """The real method, but that its sites get hooked curators, and that a seeded training has its own seed."""

    def __init__(self, method: Method, datasets: Mapping[str, AuditData], hooks: Hooks, noise_seed: int | None) -> None:
        self._method, self._datasets, self._hooks = method, datasets, hooks
        self._coalition = Coalition(hooks)
        options = method.federation.options.model_copy(update={"insecure_noise_seed": noise_seed})
        self.federation = replace(method.federation, options=options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)

    def site(self, name: str, images: ImageSet, curator: Curator) -> SiteHalf:
        hooked = HookedCurator(curator, name, self._datasets[name].present, self._hooks, self._coalition)
        return self._method.site(name, images, hooked)


def _hook_aggregates(server: Any, hooks: Hooks) -> None:
    real = server.noised_sum

    def noised_sum(sums: Mapping[str, torch.Tensor]) -> torch.Tensor:
        total = real(sums)
        hooks.aggregated(server.roster, total)
        return total

    server.noised_sum = noised_sum
