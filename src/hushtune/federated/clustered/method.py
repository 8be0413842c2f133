"""The clustered methods, as the round loop sees them."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from hushtune.data.imageset import ImageSet
from hushtune.errors import OptionError
from hushtune.federated.clustered import local_sgd, shared_steps
from hushtune.federated.clustered.grouping import FedAvg
from hushtune.federated.clustered.learners import LABELS, OWN_LABELS, Learners
from hushtune.federated.clustered.server import ClusteredServer
from hushtune.federated.clustered.settings import CHOICE, FIRST, Settings
from hushtune.federated.clustered.site import ClusteredSite
from hushtune.federated.protocol import Federation, Message, Shapes
from hushtune.models.backbone import Backbone
from hushtune.models.devices import choose_device
from hushtune.models.sources import load_backbone
from hushtune.options.registry import DAMPED, METHODS, registered, undamped
from hushtune.options.training import chosen_fit
from hushtune.privacy.calibration import Request
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import ChannelKey, Plan
from hushtune.privacy.randomness import Randomness
from hushtune.tasks import FREQUENCIES
from hushtune.training.model import TrainingModel
from hushtune.training.transform import COVARIANCE, MEAN

_USAGE = """
Each site has a model: `hushtune predict FOLDER IMAGE... --site NAME`, or `hushtune.load("FOLDER", site="NAME")`.
`hushtune.json` names each site's subfolder. Where it also names a head, that head's `weight` and `bias` in
`heads.safetensors` replace the last linear layer of the subfolder's model.
"""


def _choose_settings(federation: Federation, backbone: Backbone, tune: str, given: Mapping[str, Any]) -> Settings:
    """``given`` overrides the options, which override the rules. A run's stored settings also say its schedule."""
    local = federation.options.asks_for_local_sgd or ("local_epochs" in given)
    if "stages" in given:  # Stored settings. What they don't name, their plan doesn't have.
        given = {"label_stages": {}, "first_share": None, **given}
    try:
        if local and tune in local_sgd.TUNE_MODES and "recipe" not in given:
            return local_sgd.LocalSgd.model_validate(local_sgd.choose_local_sgd(federation, backbone, tune) | {**given})
        chosen = {} if "recipe" in given else shared_steps.choose_shared_steps(federation, backbone, tune)
        return shared_steps.SharedSteps.model_validate(chosen | {**given})
    except ValidationError as error:
        raise OptionError(f"The run's settings can't be used: {error}. Run one version of hushtune.") from None


class ClusteredMethod:
    """Its rounds are the stages that measure labels and features, those of training, and one that hands out models.

    Probes that run one after another may share a ``loaded`` model.
    """

    notes: Sequence[str] = ()
    shared_channels: Collection[ChannelKey]

    def __init__(
        self,
        federation: Federation,
        settings: Mapping[str, Any] | None = None,
        model: nn.Module | None = None,
        loaded: TrainingModel | None = None,
    ) -> None:
        self.federation, options = federation, federation.options
        source, shape = options.model if model is None else model, federation.input_shape
        fit = chosen_fit(options.fit, settings)
        backbone = (
            loaded.backbone
            if loaded
            else load_backbone(source, options.revision, options.image_size, options.seed, shape, fit)
        )
        tune, private = options.tune or ("fft" if backbone.from_scratch else "lp"), options.epsilon < math.inf
        tune = undamped(tune)
        self.chosen = chosen = _choose_settings(federation, backbone, tune, {**(settings or {}), "fit": fit})
        self.settings, self._stages = chosen.model_dump(), chosen.all_stages(federation.task)
        self.rounds = len(self._stages) + chosen.rounds + 1
        self._grouping().start()
        # The server reads round 1 and the choices site by site, and so the class frequencies where there are clusters.
        apart = {FIRST, CHOICE} | (set() if options.method == "fedavg" else {FREQUENCIES})
        self.shared_channels = [
            (r.name, None) for r in self.budget(next(iter(federation.units))) if r.name not in apart
        ]
        precision = options.precision if chosen.stages else "float32"
        loaded = loaded or TrainingModel(
            backbone, federation.task, choose_device(options.device), precision, options.seed, options.micro_batch
        )
        if options.tune in DAMPED:
            loaded.damp()
        if isinstance(chosen, shared_steps.SharedSteps):
            self.learners = Learners(loaded, *chosen.parsed.learners(loaded, private))
        else:
            self.learners = local_sgd.local_sgd_learners(loaded, tune, options.lora_rank)
        if network := self.learners.network:
            network.clipper(chosen.bound(chosen.rounds - 1) if private else math.inf)
        self.fingerprint = network.fingerprint if network else loaded.encoder.identity or backbone.identity()

    def _grouping(self) -> FedAvg:
        return registered(METHODS, self.federation.options.method)(self.federation, self.chosen)

    def budget(self, site: str) -> Sequence[Request]:
        return self.chosen.budget(self.federation.units[site])

    def _size(self, number: int) -> int:
        return len(self.learners.starts[self.chosen.phase(number - len(self._stages))])

    def request_shapes(self, number: int) -> Shapes:
        width, size = self.learners.model.backbone.width, self._size(number)
        transform = {"center": (width,), "scalars": (2,), "basis": (width, width)} if self.learners.probe else {}
        transform |= dict.fromkeys((LABELS, OWN_LABELS), (self.federation.task.summary_size,))
        if number < len(self._stages):
            return transform
        return {**transform, "model": (size,), "anchor": (size,), "models": (-1, size)}

    def reply_shapes(self, number: int) -> Shapes:
        if number < len(self._stages) and self._stages[number] in self.chosen.label_stages:
            task = self.federation.task
            return {"mean": tuple(task.terms(self._stages[number], task.example_targets()).shape[1:])}
        if number < len(self._stages):
            width = self.learners.model.backbone.width
            return {"mean": (width,) * {MEAN: 1, COVARIANCE: 2}.get(self._stages[number], 0)}
        return {"update": (self._size(number),)} if number < self.rounds - 1 else {}

    def server(self, plans: Mapping[str, Plan], randomness: Randomness) -> ClusteredServer:
        local = isinstance(self.chosen, local_sgd.LocalSgd)
        kind = local_sgd.LocalSgdServer if local else shared_steps.SharedStepsServer
        return kind(self.learners, self._grouping(), plans, randomness)

    def site(self, name: str, images: ImageSet, curator: Curator) -> ClusteredSite:
        return ClusteredSite(self.learners, self.chosen, images, curator)

    def rehearse_export(self) -> None:
        self.learners.model.rehearse_export()

    def require_room(self, images: int, scored: int = 0, distinct: int | None = None) -> None:
        if self.learners.network:
            self.learners.network.require_room(images)

    def export(self, results: Mapping[str, Message], shared: Message | None, folder: Path) -> dict[str, Any]:
        """Sites of one cluster share its files. The operator, who has no results, writes every cluster's."""
        if results:
            clusters = {site: result.fields["cluster"] for site, result in results.items()}
            models = {result.fields["cluster"]: result.tensors for result in results.values()}
        else:
            assert shared is not None
            clusters = shared.fields["assignment"]
            models = {
                cluster: {name.removesuffix(f"-{cluster}"): tensor for name, tensor in sorted(shared.tensors.items())}
                for cluster in clusters.values()
            }
        places, descriptions = self.learners.export(dict(sorted(models.items())), folder)
        return {
            "kind": "sites",
            **self.federation.task.description(),
            "base_model": next(iter(descriptions.values()))["base_model"],
            "method": self.federation.options.method,
            "sites": {site: places[cluster] for site, cluster in clusters.items()},
            "models": descriptions,
            "usage": _USAGE,
        }
