"""``dp-fpl``, ``promptfl``, ``fedotp`` and ``fedpgp`` as one method of the round loop."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from hushtune.data.imageset import ImageSet
from hushtune.errors import DataError, ModelError, OptionError
from hushtune.federated.prompts.export import export
from hushtune.federated.prompts.schedule import Schedule
from hushtune.federated.prompts.server import PromptServer
from hushtune.federated.prompts.settings import Settings, default_settings
from hushtune.federated.prompts.site import PromptSite
from hushtune.federated.prompts.texts import Texts
from hushtune.federated.protocol import Federation, Message, Shapes
from hushtune.models.devices import choose_device
from hushtune.models.prompting.model import DEFAULT_MODEL, PromptModel
from hushtune.options.prompts import DEFAULT_TEMPLATE
from hushtune.privacy.calibration import Request
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import Plan
from hushtune.privacy.randomness import Randomness
from hushtune.support import console

_LITTLE_TRUST = 0.02


class PromptMethod:
    def __init__(
        self, federation: Federation, settings: Mapping[str, Any] | None = None, model: nn.Module | None = None
    ) -> None:
        _check(federation, model)
        options = federation.options
        name, device = options.model or DEFAULT_MODEL, choose_device(options.device)
        frozen = PromptModel(name, options.revision, options.image_size, device, options.precision)
        texts = Texts(frozen, options.template or DEFAULT_TEMPLATE, federation.classes, options.prompt_length)
        defaults = default_settings(federation, texts.length, texts.size / math.sqrt(texts.length), frozen.scale)
        chosen = defaults if settings is None else Settings.build(**settings)
        if chosen.clip_space != options.clip_space:  # It decides whether the server is trusted.
            raise OptionError("The settings are for another --clip-space than the options. Start a new run.")
        if chosen.trust < _LITTLE_TRUST:
            console.warn(
                "At this epsilon the noise drowns what these sites hold, so the prompt will stay near the "
                "hand-written one. More images or a larger --epsilon would let it learn."
            )
        self.schedule = Schedule(federation, chosen, texts)
        self.federation, self.settings = federation, chosen.model_dump()
        self.rounds, self.fingerprint = self.schedule.exchanges, frozen.fingerprint
        self.notes: Sequence[str] = ()

    def budget(self, site: str) -> Sequence[Request]:
        return self.schedule.settings.budget(self.schedule.personal)

    def request_shapes(self, number: int) -> Shapes:
        return self.schedule.request_shapes(number)

    def reply_shapes(self, number: int) -> Shapes:
        return self.schedule.reply_shapes(number)

    def server(self, plans: Mapping[str, Plan], randomness: Randomness) -> PromptServer:
        return PromptServer(self.schedule, plans, randomness)

    def site(self, name: str, images: ImageSet, curator: Curator) -> PromptSite:
        return PromptSite(self.schedule, name, images, curator)

    def export(self, results: Mapping[str, Message], shared: Message | None, folder: Path) -> dict[str, Any]:
        return export(self.schedule, results, shared, folder)


def _check(federation: Federation, model: nn.Module | None) -> None:
    options = federation.options
    if model is not None:
        raise ModelError(
            "Prompts need a text tower with its tokenizer and image processor, which a bare module lacks. "
            "Save all three of a CLIP or a SigLIP to a folder with save_pretrained, and give that as the model."
        )
    if not federation.named_classes:
        raise DataError(
            "The labels are bare numbers, and a prompt needs each class's name in words. "
            "Give --classes a file of names, one a line, the first for label 0."
        )
    unused = {
        "--tune": options.tune is not None,
        "--local-epochs": options.local_epochs != 1,
        "--clusters": options.clusters != "auto",
        "--no-residual": options.no_residual and options.method != "dp-fpl",
        "--no-transport": options.no_transport and options.method != "fedotp",
    }
    if given := [flag for flag, is_given in unused.items() if is_given]:
        console.warn(f"The method {options.method} has no use for {', '.join(given)}.")
