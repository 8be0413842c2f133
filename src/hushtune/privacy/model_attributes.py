"""What a model assigns to its plain attributes would carry one unit's data into the next unit's pass."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from operator import is_
from typing import Any

from torch import nn

_CONTAINERS = {dict, OrderedDict, defaultdict, set, list, deque}  # A subclass may forbid changes.
_GUARDED_ELSEWHERE = ("_parameters", "_buffers", "_modules")


class Attributes:
    """The modules' attributes as they are now. Caches assign to them innocently, so a change is undone, not refused."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, dict(table)) for module in modules for table in (vars(module), module._modules)
        ]
        self._containers: list[tuple[Any, Any]] = [
            (value, value.copy() if value else ())
            for table, _ in self._tables
            for name, value in table.items()
            if type(value) in _CONTAINERS and name not in _GUARDED_ELSEWHERE
        ]

    def assigned(self) -> bool:
        return not all(
            table.keys() == before.keys() and all(map(is_, table.values(), before.values()))
            for table, before in self._tables
        )

    def reset(self) -> None:
        """Containers go back too, so that a flag stays in step with the cache or the hooks that it stands for."""
        if self.assigned():
            for container, before in self._tables + self._containers:
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(before)
