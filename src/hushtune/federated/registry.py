"""The federated methods by name. A method's module is imported only when it is used."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import nn

from hushtune.errors import OptionError
from hushtune.federated.protocol import Federation, Method

_CLUSTERED = "hushtune.federated.clustered.method:ClusteredMethod"
_PROMPTS = "hushtune.federated.prompts.method:PromptMethod"

METHODS = {
    "rc-dpfl": _CLUSTERED,
    "fedavg": _CLUSTERED,
    "local": _CLUSTERED,
    "mr-mtl": _CLUSTERED,
    "ifca": _CLUSTERED,
    "kmeans": _CLUSTERED,
    "oracle": _CLUSTERED,
    "dp-fpl": _PROMPTS,
    "promptfl": _PROMPTS,
    "fedotp": _PROMPTS,
    "fedpgp": _PROMPTS,
}


def check_name(name: str) -> None:
    if name not in METHODS:
        raise OptionError(f"There is no method {name!r}. Give --method one of {', '.join(METHODS)}.")


def learns_prompts(name: str) -> bool:
    return METHODS.get(name) == _PROMPTS


def build_method(
    federation: Federation, settings: Mapping[str, Any] | None = None, model: nn.Module | None = None
) -> Method:
    """``model`` is a user's own module, which then stands in for ``options.model``."""
    check_name(federation.options.method)
    module, _, name = METHODS[federation.options.method].partition(":")
    return getattr(import_module(module), name)(federation, settings, **({} if model is None else {"model": model}))
