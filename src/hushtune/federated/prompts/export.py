"""Writing prompts as a release."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hushtune.federated.prompts.schedule import Schedule
from hushtune.federated.protocol import Message
from hushtune.models.prompting import stored
from hushtune.models.prompting.wording import spoken
from hushtune.runs.checkpoint import save_tensors
from hushtune.runs.release import BASE_FOLDER

_USAGE = """\
```python
import hushtune

model = hushtune.load("path/to/this/folder", site="NAME")  # hushtune.json lists the sites.
model.predict(["picture.jpg"])
```

Leave `site` out for the global prompt, and add `classes=[...]` for class names that training never saw.
Each safetensors file holds a `prompt`, which replaces the embeddings of the words before the class name, and the
`text_features` that the frozen model makes of it."""


def export(schedule: Schedule, results: Mapping[str, Message], shared: Message | None, folder: Path) -> dict[str, Any]:
    texts, model = schedule.texts, schedule.texts.model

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
        "classes": list(schedule.federation.classes),
        "task": schedule.federation.task.name,
        "method": schedule.federation.options.method,
        "base_model": f"a local {model.network.config.model_type} model" if model.local else model.name,
        "base_folder": BASE_FOLDER if model.local else None,
        "base_sha256": model.fingerprint,
        "revision": model.revision,
        "image_size": model.image_size,
        "template": texts.template,
        "class_words": [spoken(name) for name in schedule.federation.classes],
        "transport": schedule.transport,
        "global": None if shared is None else {"file": write(stored.GLOBAL_FILE, shared)},
        "sites": sites,
        "usage": _USAGE,
    }
