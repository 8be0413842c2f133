"""Describes the public interface of whichever hushtune is imported, for the stored list and for its test."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer

import hushtune
from hushtune.cli.main import build_app, main

UNUSABLE = "unusable-path"


def parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        described.append({"name": parameter.name, "kind": parameter.kind.name} | default)
    return described


def members(kind):
    """The parameters of each public method, and None for each attribute."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = {name for name in (*dir(kind), *fields, *inspect.get_annotations(kind)) if not name.startswith("_")}
    names |= {"__call__", "__bool__"} & set(dir(kind))
    found = {name: getattr(kind, name, None) for name in sorted(names - set(dir(Exception)))}
    return {name: parameters(member) if inspect.isroutine(member) else None for name, member in found.items()}


def describe(name):
    """A class's own members, or the members of what a function returns."""
    thing = getattr(hushtune, name)
    if inspect.isclass(thing):
        return {"parameters": [] if issubclass(thing, Exception) else parameters(thing), "members": members(thing)}
    result = typing.get_type_hints(thing)["return"]
    ours = result.__module__.startswith("hushtune")
    return {"parameters": parameters(thing), "members": members(result) if ours else {}}


def commands(command=None, name="hushtune"):
    """Every command's arguments in order, and its flags by each of their spellings."""
    command = command or typer.main.get_command(build_app())
    arguments, flags = [], {}
    for parameter in command.params:
        shape = {"required": parameter.required, "many": parameter.multiple or parameter.nargs == -1}
        if parameter.param_type_name == "argument":
            arguments.append(shape)
        else:
            default = str(parameter.default) if isinstance(parameter.default, Path) else parameter.default
            shape |= {"takes_value": not parameter.is_flag, "default": default}
            flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], shape)
    found = {name: {"arguments": arguments, "flags": flags}}
    for word, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {word}")
    return found


def refusal(taker, keywords, capture):
    """The error of a call that is given a path which it can't use, in the current folder.

    Keywords are checked first, so the error names that path only if they were accepted. ``taker`` is a function's
    name, or "policy" for the keys of a site's policy. ``capture`` returns what has been written to stderr.
    """
    common = {"epsilon": 1.0, "out": "out"}
    try:
        if taker == "policy":
            Path("classes.txt").write_text("a\nb")
            policy = {"name": "north", "data": UNUSABLE, "classes": "classes.txt", "runs": "runs"}
            policy |= {"methods": ["fedavg"], "models": ["cnn"]}
            policy |= ({} if "insecure_noise_seed" in keywords else {"cap": 1}) | keywords
            Path("policy.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in policy.items()))
            main(["site", "--only", "data", "--policy", "policy.toml", "--socket", "socket"])
        elif taker == "langevin":
            Path(f"{UNUSABLE}-taken").touch()
            hushtune.langevin(**{"out": f"{UNUSABLE}-taken"} | keywords)
        elif taker.startswith("sweep "):
            hushtune.sweep({"command": taker.removeprefix("sweep ")}, UNUSABLE, **common | keywords)
        else:
            federated = {"sites": 2} if taker.endswith("simulate") else {}
            getattr(hushtune, taker.split()[0])(UNUSABLE, **common | federated | keywords)
    except hushtune.HushtuneError as error:
        return str(error)
    except SystemExit:
        return capture()
    raise AssertionError(f"{taker} ran, though its path can't be used")
