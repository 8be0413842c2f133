"""Building a federated method by its name."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from hushtune.errors import OptionError
from hushtune.federated.clustered.grouping import FedAvg
from hushtune.federated.clustered.method import ClusteredMethod
from hushtune.federated.protocol import Federation, Method
from hushtune.options.registry import METHODS, registered


def check_name(name: str) -> None:
    if name not in METHODS:
        raise OptionError(f"There is no method {name!r}. Give --method one of {', '.join(METHODS)}.")


def build_method(
    federation: Federation, settings: Mapping[str, Any] | None = None, model: nn.Module | None = None
) -> Method:
    """A name stands for a whole ``Method``, or for a way to group sites. ``model`` is a user's own module."""
    check_name(federation.options.method)
    kind = registered(METHODS, federation.options.method)
    return (ClusteredMethod if issubclass(kind, FedAvg) else kind)(federation, settings, model)
