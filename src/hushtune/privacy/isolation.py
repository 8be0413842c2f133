"""Private data only ever meets a disposable copy of a module's state.

A module may store what it sees anywhere in itself: in a parameter, a buffer, a list, or an object that it holds. That
would carry one unit's data into another unit's term, or into the released model. Instead of watching for such writes,
each pass over private data runs on a copy of everything that the module's attributes lead to, and the copy is thrown
away. Modules, parameters and plain objects keep their identity, so hooks and a loss that refer to them work.

Out of reach is what Python's ``deepcopy`` doesn't copy: globals, class attributes, closures and files.
"""

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import BuiltinFunctionType, FunctionType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushtune.support import console

_CONSTANTS = frozenset({NoneType, bool, int, float, str, bytes, type, FunctionType, BuiltinFunctionType, torch.dtype})
# A copy of a generator would repeat its draws in every pass. A bare object holds nothing.
_CONSTANTS |= {torch.Generator, np.random.Generator, np.random.RandomState, random.Random, object}
_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, set})


@contextmanager
def isolated(*modules: nn.Module) -> Iterator[None]:
    """Whatever is written into ``modules`` inside is gone afterwards. The backward pass belongs inside too."""
    with ExitStack() as undo:
        state = _DisposableState(undo)
        for module in modules:
            state.stand_in(module)
        state.copy_other_objects()
        yield


def one_at_a_time(module: nn.Module, run: Callable[[Tensor], Tensor], inputs: Tensor, copies: int = 1) -> Tensor:
    """``run``, which calls ``module``, on each input in isolation, in a batch of nothing but its own ``copies``."""
    outputs = []
    for one in inputs:
        with isolated(module):
            outputs.append(run(torch.stack([one] * copies))[0].clone())
    return torch.stack(outputs)


class _DisposableState:
    """Modules, parameters, plain containers and plain objects stay where they are, with their contents swapped for
    copies. Other tensors and objects are replaced by copies."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._copies: dict[int, Any] = {}  # By the original's id, as in deepcopy's memo.
        self._contents: list[tuple[Any, Any]] = []
        self._others: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        undo.callback(self._put_contents_back)

    def stand_in(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value
            if type(value) in _CONTAINERS:
                self._swap_contents(value)
            elif isinstance(value, nn.Parameter):
                self._undo.callback(_put_parameter_back, value, value.data, value.grad, value.requires_grad)
                value.data, value.grad = _cloned(value.data), None
                self._swap_contents(vars(value))
            elif isinstance(value, Tensor):
                self._copies[id(value)] = twin = _cloned(value)
                vars(twin).update(vars(value))
            else:
                self._swap_contents(vars(value))
        return self._copies[id(value)]

    def _swap_contents(self, container: Any) -> None:
        self._contents.append((container, before := container.copy()))
        if type(container) is set:
            return
        for key, value in enumerate(before) if type(container) is list else before.items():
            kind: Any = type(value)
            if kind in _CONTAINERS and not value:  # Most are a module's unused tables of hooks.
                self._empty.append(self._copies.setdefault(id(value), value))
                continue
            if kind in _CONSTANTS or (kind is tuple and _CONSTANTS.issuperset(map(type, value))):
                continue
            if _is_followed(kind):
                container[key] = self.stand_in(value)
                continue
            for item in value if kind is tuple else ():  # The tuple's copy will then hold these same objects.
                if _is_followed(item.__class__):
                    self.stand_in(item)
            self._others.append((container, key))

    def _put_contents_back(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, before in self._contents:
            container.clear()
            (container.extend if type(container) is list else container.update)(before)

    def copy_other_objects(self) -> None:
        """Last, so that a copy refers to the same modules and tensors as its neighbours. An original shares its copy's
        attributes for the time being, since a hook or a loss may hold on to the original."""
        originals = self._copies[id(self._copies)] = []  # deepcopy lists here what it has copied.
        for container, key in self._others:
            known, done = len(self._copies), len(originals)
            try:
                container[key] = copy.deepcopy(container[key], self._copies)
            except Exception:  # It holds a lock or an open file, say.
                _warn_of_sharing(type(container[key]).__name__)
                del originals[done:]
                while len(self._copies) > known:
                    self._copies.popitem()
        for original in originals:
            if type(getattr(original, "__dict__", None)) is dict and type(original).__dictoffset__:
                with suppress(AttributeError):  # Some built-in types don't allow it.
                    attributes = vars(original)
                    object.__setattr__(original, "__dict__", vars(self._copies[id(original)]))
                    self._undo.callback(object.__setattr__, original, "__dict__", attributes)


@cache
def _is_followed(kind: Any) -> bool:
    """An object is plain if its attributes are all of its state, and it asks for no special way to be copied."""
    if issubclass(kind, nn.Module | Tensor):
        return not issubclass(kind, nn.UninitializedParameter | nn.UninitializedBuffer)
    hooks = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__deepcopy__")
    plain = all(getattr(kind, name, None) is getattr(object, name, None) for name in hooks)
    slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    return kind in _CONTAINERS or kind is SimpleNamespace or (plain and not slots and bool(kind.__dictoffset__))


def _put_parameter_back(parameter: nn.Parameter, data: Tensor, grad: Tensor | None, trains: bool) -> None:
    parameter.requires_grad_(trains).data = data
    parameter.grad = grad


def _cloned(tensor: Tensor) -> Tensor:
    """Large weights are copied only if something writes to them, unless numpy or a file shares their memory."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    if (
        plain
        and tensor.is_cpu
        and tensor.numel() > 1 << 15
        and tensor.untyped_storage().resizable()
        and not tensor.is_shared()
    ):
        return torch._lazy_clone(tensor)
    return tensor.clone()


@cache
def _warn_of_sharing(kind: str) -> None:
    console.warn(
        f"The model holds a {kind} that can't be copied, so anything that it stores there while it sees private data "
        "stays, outside the guarantee. Keep that object outside the model if it might store such data."
    )
