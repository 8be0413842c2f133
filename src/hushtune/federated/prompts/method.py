"""``dp-fpl``, ``promptfl``, ``fedotp`` and ``fedpgp`` as one method of the round loop."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from hushtune.data.imageset import ImageSet
from hushtune.errors import DataError, ModelError, OptionError
from hushtune.federated.prompts.schedule import Schedule
from hushtune.federated.prompts.server import PromptServer
from hushtune.federated.prompts.settings import (
    CENTRE,
    FEATURE_GRADIENT,
    GLOBAL,
    PROMPT_GRADIENT,
    Settings,
    default_settings,
)
from hushtune.federated.prompts.site import PromptSite
from hushtune.federated.prompts.texts import Texts
from hushtune.federated.protocol import Federation, Message
from hushtune.models.devices import choose_device
from hushtune.models.prompting import stored
from hushtune.models.prompting.model import DEFAULT_MODEL, PromptModel
from hushtune.models.prompting.wording import spoken
from hushtune.options.data import MULTI_LABEL, REGRESSION
from hushtune.options.prompts import DEFAULT_TEMPLATE
from hushtune.options.training import chosen_fit
from hushtune.privacy.calibration import Request
from hushtune.privacy.mechanism import Curator
from hushtune.privacy.plan import ChannelKey, Plan
from hushtune.privacy.randomness import Randomness
from hushtune.runs.checkpoint import save_tensors
from hushtune.runs.release import BASE_FOLDER
from hushtune.support import console

_LITTLE_TRUST = 0.02
_USAGE = """\
```python
import hushtune

model = hushtune.load("path/to/this/folder", site="NAME")  # hushtune.json lists the sites.
model.predict(["picture.jpg"])
```

Leave `site` out for the global prompt, and add `classes=[...]` for class names that training never saw.
Each safetensors file holds a `prompt`, which replaces the embeddings of the words before the class name, and the
`text_features` that the frozen model makes of it."""


class PromptMethod:
    shared_channels: Collection[ChannelKey] = ((CENTRE, None), (FEATURE_GRADIENT, None), (PROMPT_GRADIENT, GLOBAL))

    def __init__(
        self, federation: Federation, settings: Mapping[str, Any] | None = None, model: nn.Module | None = None
    ) -> None:
        _check(federation, model)
        options = federation.options
        name, device = options.model or DEFAULT_MODEL, choose_device(options.device)
        fit = chosen_fit(options.fit, settings)
        frozen = PromptModel(name, options.revision, options.image_size, device, options.precision, fit)
        texts = Texts(frozen, options.template or DEFAULT_TEMPLATE, federation.classes, options.prompt_length)
        token_norm = texts.size / math.sqrt(texts.length)
        defaults = default_settings(federation, texts.length, texts.start.shape[1], token_norm, frozen.scale)
        chosen = Settings.build(**{**(defaults.model_dump() if settings is None else settings), "fit": fit})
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
        self.request_shapes, self.reply_shapes = self.schedule.request_shapes, self.schedule.reply_shapes
        self.notes: Sequence[str] = ()

    def budget(self, site: str) -> Sequence[Request]:
        schedule, units = self.schedule, self.federation.units
        return schedule.settings.budget(schedule.personal, schedule.secure, units[site] / fmean(units.values()))

    def server(self, plans: Mapping[str, Plan], randomness: Randomness) -> PromptServer:
        return PromptServer(self.schedule, plans, randomness)

    def site(self, name: str, images: ImageSet, curator: Curator) -> PromptSite:
        return PromptSite(self.schedule, name, images, curator)

    def rehearse_export(self) -> None:
        self.schedule.texts.model.rehearse_save()

    def require_room(self, images: int, scored: int = 0, distinct: int | None = None) -> None:
        self.schedule.image_features.require_room(images + scored, distinct)

    def export(self, results: Mapping[str, Message], shared: Message | None, folder: Path) -> dict[str, Any]:
        texts, model, classes = self.schedule.texts, self.schedule.texts.model, self.federation.classes

        def write(name: str, message: Message) -> str:
            prompts = message.tensors["prompt"]
            tensors = {stored.PROMPT: prompts, stored.TEXT_FEATURES: texts.exact_each(prompts)}
            save_tensors(folder / name, tensors, {"format": "pt"})
            return name

        # Files are numbered, because a site's name may be anything.
        sites = {site: {"file": write(f"site-{n:02}.safetensors", results[site])} for n, site in enumerate(results)}
        if model.local:  # A recipient has no other way to get it.
            model.save(folder / BASE_FOLDER)
        return {
            "kind": "prompts",
            "prompt_format": stored.FORMAT,
            "classes": list(classes),
            "task": self.federation.task.name,
            "method": self.federation.options.method,
            "base_model": f"a local {model.network.config.model_type} model" if model.local else model.name,
            "base_folder": BASE_FOLDER if model.local else None,
            "base_sha256": model.fingerprint,
            "revision": model.revision,
            "image_size": model.image_size,
            "fit": self.settings["fit"],
            "template": texts.template,
            "class_words": [spoken(name) for name in classes],
            "transport": self.schedule.transport,
            "global": None if shared is None else {"file": write(stored.GLOBAL_FILE, shared)},
            "sites": sites,
            "usage": _USAGE,
        }


def _check(federation: Federation, model: nn.Module | None) -> None:
    options = federation.options
    if options.task in (MULTI_LABEL, REGRESSION):
        raise OptionError(
            f"The method {options.method} picks one class name for an image, so it can't do --task {options.task}. "
            "Use a method that trains a classifier, such as fedavg or rc-dpfl."
        )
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
