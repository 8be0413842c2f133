"""The parents of a run: the earlier private training that its starting weights come from.

Nothing in a model says which data it saw, so a parent always counts as having seen this run's data.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from torch import nn

from hushtune.errors import ModelError, OptionError, RunError
from hushtune.privacy.records import Statement
from hushtune.privacy.statement import PUBLIC_MODEL
from hushtune.runs.origin import Origin, read_stamp, recall
from hushtune.runs.recent import recent_origins
from hushtune.runs.release import BASE_FOLDER, STATEMENT, hash_file
from hushtune.runs.verification import statement_problems
from hushtune.support import console
from hushtune.support.digests import file_digests, module_digests, shapes_of
from hushtune.support.files import read_json

TRAINER_UNITS = "units"  # What PrivateTrainer calls its units, which may be those of any column.
_MARK = "hushtune_statement"  # A key in the config of every transformers model that hushtune writes.
_IF_PUBLIC = "If it never saw anyone in this data, add --public-model (in Python, public_model=True)."


def parent_statements(
    model: str | nn.Module | None, private: bool, unit_column: str | None, revision: str | None = None
) -> list[Statement]:
    """The statements to add to a run that starts from ``model``. A run that isn't ``private`` needs none."""
    if model is None or model == "cnn" or not private:
        return []
    parents = [origin.statement for origin in _origins(model, revision)]
    if not all(parent["guarantee"] for parent in parents):
        console.warn(
            "The starting model was trained without a guarantee, and this run would pass on what it learned. So "
            f"this run has no guarantee either. Start from a release instead. {_IF_PUBLIC}"
        )
        return parents
    for parent in parents:
        if PUBLIC_MODEL in parent["limits"]:
            console.warn(
                "The starting model was itself trained from one that was declared public, and this run's statement "
                "takes that over. It holds only if that earlier model never saw anyone in this data either."
            )
        if problems := statement_problems(parent):
            raise RunError(f"The starting model's statement doesn't verify. {problems[0]} Restore its {STATEMENT}.")
        for party in parent["parties"]:
            if not _same_unit(theirs := party.get("unit_column", parent["unit_column"]), unit_column):
                raise OptionError(
                    f"The starting model has the privacy unit {theirs or 'image'!r}, unlike this run, so their "
                    f"epsilons can't be added. Use the same unit. {_IF_PUBLIC}"
                )
    return parents


def _same_unit(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return first == second
    return first.casefold() == second.casefold() or TRAINER_UNITS in (first, second)


def _origins(model: str | nn.Module, revision: str | None) -> list[Origin]:
    """Each once, and none whose tensors another one inherited, since that one's statement includes it."""
    if isinstance(model, nn.Module):
        digests, sources = module_digests(model), _marked_sources(model)
        stored = [_stored_origin(folder) for source in sources for folder in _folder_of(source, None)]
        marked, stored = bool(sources), [*stored, *recent_origins(model, digests)]
    else:
        folders = list(_folder_of(model, revision))
        stored = [_stored_origin(folder) for folder in folders]
        digests = {digest for folder in folders for path in _weights_in(folder) for digest in file_digests(path)}
        marked = any(map(_is_marked, folders))
    released, origins, covered = [origin for origin in stored if origin], [], set[str]()
    for origin in sorted([*released, *recall(digests)], key=lambda origin: -len(origin.tensors & digests)):
        if (origin.learned & digests) - covered:
            origins.append(origin)
            covered |= origin.tensors
    if marked and all(origin.statement["guarantee"] for origin in origins):
        _require_unchanged(digests, covered, [*released, *origins])
    return origins


def _require_unchanged(digests: set[str], covered: set[str], origins: Sequence[Origin]) -> None:
    """A model that says it is a release may have lost layers and gained others, but none may have new values."""
    if not origins:
        raise ModelError(
            "The starting model was trained by hushtune, and the statement that is needed for the composed epsilon "
            f"can't be found. Start from the folder of its whole release. {_IF_PUBLIC}"
        )
    gone = {digest for origin in origins for digest in origin.tensors} - digests
    if changed := shapes_of(digests - covered) & shapes_of(gone):
        raise ModelError(
            f"The starting model comes from a release, but its weights of shape {min(changed)} aren't those that the "
            "release's statement is about. Load the release again, in float32. To start a layer afresh, set its "
            f"weights to zero. {_IF_PUBLIC}"
        )


def _marked_sources(model: nn.Module) -> set[str]:
    """Where the parts of ``model`` that hushtune wrote were loaded from."""
    configs = (vars(module).get("config") for module in model.modules())
    return {getattr(config, "name_or_path", "") for config in configs if _MARK in getattr(config, "__dict__", ())}


def _is_marked(folder: Path) -> bool:
    return (folder / "config.json").is_file() and _MARK in read_json(folder / "config.json")


def _weights_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def _folder_of(model: str, revision: str | None) -> Iterator[Path]:
    """The model's folder if it has one. A model from the hub has been loaded, so it lies in the hub's cache."""
    import huggingface_hub as hub

    if model and Path(model).expanduser().is_dir():
        yield Path(model).expanduser().resolve()
        return
    with suppress(ValueError):  # It is no hub id.
        for name in ("adapter_config.json", "config.json"):
            if isinstance(config := hub.try_to_load_from_cache(model, name, revision=revision), str):
                if _is_marked(Path(config).parent):
                    with suppress(Exception):  # Hub and HTTP errors share no base class. The weights have a copy.
                        hub.hf_hub_download(model, STATEMENT, revision=revision)
                yield Path(config).parent
                return


def _stored_origin(folder: Path) -> Origin | None:
    """By the release that the folder is or lies in, or else by the headers of its weights."""
    weights = _weights_in(folder)
    statement = _listing_statement(folder) or _stamped_statement(weights)
    if statement is None:
        return None
    tensors = {digest for path in weights for digest in file_digests(path)}
    return Origin(cast(Statement, {"guarantee": True} | statement), tensors, tensors)


def _listing_statement(folder: Path) -> dict[str, Any] | None:
    for release in (folder, folder.parent):
        if not (release / STATEMENT).is_file() or (release != folder and folder.name == BASE_FOLDER):
            continue
        statement = read_json(release / STATEMENT)
        if not isinstance(statement, dict) or not isinstance(hashes := statement.get("weights_sha256"), dict):
            raise RunError(f"{release / STATEMENT} holds no statement, so no composed epsilon would. Restore it.")
        listed = {release / name: digest for name, digest in hashes.items() if (release / name).parent == folder}
        if not listed and release != folder:
            continue
        loadable = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")]
        if listed != {path: hash_file(path) for path in loadable}:
            raise ModelError(
                f"The weights in {folder} aren't those that its {STATEMENT} has the hashes of, so that statement says "
                "nothing about them. Restore the release; 'hushtune verify' lists what has changed."
            )
        return statement
    return None


def _stamped_statement(weights: Sequence[Path]) -> dict[str, Any] | None:
    stamps = [read_stamp(path) for path in weights]
    if any(stamp != stamps[0] for stamp in stamps):
        raise ModelError(f"The weights in {weights[0].parent} come from different runs. Restore the model's folder.")
    if not stamps or stamps[0] is None:
        return None
    return stamps[0] | {"weights_sha256": {path.name: hash_file(path) for path in weights}}
