"""The clustered methods, as the round loop sees them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from hushtune.data.imageset import ImageSet
from hushtune.federated.clustered.grouping import GROUPINGS, FedAvg
from hushtune.federated.clustered.network_task import NetworkTask, from_scratch
from hushtune.federated.clustered.probe_task import ProbeTask
from hushtune.federated.clustered.server import ClusteredServer
from hushtune.federated.clustered.settings import choose_settings
from hushtune.federated.clustered.site import ClusteredSite, transform_in
from hushtune.federated.clustered.task import Task
from hushtune.federated.protocol import Federation, Message, Shapes
from hushtune.models.backbone import load_backbone
from hushtune.models.devices import choose_device
from hushtune.privacy.calibration import Request
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness
from hushtune.training.transform import COVARIANCE, MEAN

_USAGE = """
Each site has a model: `hushtune predict FOLDER IMAGE... --site NAME`, or `hushtune.load("FOLDER", site="NAME")`.
`hushtune.json` names each site's subfolder. Where it also names a head, that head's `weight` and `bias` in
`heads.safetensors` replace the last linear layer of the subfolder's model.
"""


def make_task(federation: Federation, model: nn.Module | None = None) -> Task:
    options, device = federation.options, choose_device(federation.options.device)
    source = options.model if model is None else model
    backbone = load_backbone(source, options.revision, options.image_size, options.seed, federation.input_shape)
    tune = options.tune or ("fft" if from_scratch(backbone) else "lp")
    if tune == "lp":
        return ProbeTask(backbone, federation.classes, device, options.precision)
    return NetworkTask(
        backbone, federation.classes, device, options.lora_rank if tune == "lora" else None, options.seed
    )


class ClusteredMethod:
    """Its rounds are the feature transform's stages, the rounds of training, and one that hands out models.

    Methods that run one after another may share a ``task``, and so load their model once.
    """

    notes: Sequence[str] = ()

    def __init__(
        self,
        federation: Federation,
        settings: Mapping[str, Any] | None = None,
        model: nn.Module | None = None,
        task: Task | None = None,
    ) -> None:
        self.federation, self.task = federation, task or make_task(federation, model)
        self.chosen = choose_settings(federation, self.task.family, self.task.width, settings)
        self.settings, self.fingerprint = self.chosen.model_dump(), self.task.fingerprint
        self._stages = self.chosen.ordered_stages
        self.rounds = len(self._stages) + self.chosen.rounds + 1
        self._grouping().start()
        self.task.preflight(self.chosen.max_grad_norm if federation.options.epsilon < math.inf else math.inf)

    def _grouping(self) -> FedAvg:
        return GROUPINGS[self.federation.options.method](self.federation, self.chosen)

    def budget(self, site: str) -> Sequence[Request]:
        return self.chosen.budget(self.federation.units[site])

    def request_shapes(self, number: int) -> Shapes:
        width, size = self.task.width, len(self.task.start)
        transform = (
            {"center": (width,), "scalars": (2,), "basis": (width, width)} if self.task.family == "probe" else {}
        )
        if number < len(self._stages):
            return transform
        return {**transform, "model": (size,), "anchor": (size,), "models": (-1, size)}

    def reply_shapes(self, number: int) -> Shapes:
        if number < len(self._stages):
            return {"mean": (self.task.width,) * {MEAN: 1, COVARIANCE: 2}.get(self._stages[number], 0)}
        return {"update": (len(self.task.start),)} if number < self.rounds - 1 else {}

    def server(self, plans: Mapping[str, Plan], randomness: Randomness) -> ClusteredServer:
        return ClusteredServer(self.task, self._grouping(), plans, randomness)

    def site(self, name: str, images: ImageSet, curator: Curator) -> ClusteredSite:
        return ClusteredSite(self.task, self.chosen, images, curator)

    def export(self, results: Mapping[str, Message], shared: Message | None, folder: Path) -> dict[str, Any]:
        """Sites of one cluster share its files. The operator, who has no results, writes every cluster's."""
        if results:
            clusters = {site: result.fields["cluster"] for site, result in results.items()}
            models = {result.fields["cluster"]: result.tensors["model"] for result in results.values()}
        else:
            assert shared is not None
            clusters = shared.fields["assignment"]
            models = {cluster: shared.tensors[f"model-{cluster}"] for cluster in clusters.values()}
        source = next(iter(results.values()), shared)
        assert source is not None
        places, descriptions = self.task.export(dict(sorted(models.items())), transform_in(source.tensors), folder)
        for description in descriptions.values():
            description.pop("usage", None)
        return {
            "kind": "sites",
            "classes": list(self.federation.classes),
            "base_model": next(iter(descriptions.values()))["base_model"],
            "method": self.federation.options.method,
            "sites": {site: places[cluster] for site, cluster in clusters.items()},
            "models": descriptions,
            "usage": _USAGE,
        }
