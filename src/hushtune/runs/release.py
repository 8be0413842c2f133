"""Finding and reading what a finished run holds."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hushtune.errors import OptionError, RunError
from hushtune.files import read_json, sync, write_atomically, write_json
from hushtune.privacy.statement import Statement, problems
from hushtune.runs.card import model_card

FORMAT = 1
STATEMENT = "privacy.json"
DESCRIPTION = "hushtune.json"  # What the weights are: their kind, their classes, and how to load them.
CARD = "README.md"


@dataclass(frozen=True)
class Run:
    """A finished run. ``metrics`` are private; ``statement`` is the content of ``privacy.json``."""

    path: Path
    statement: Statement
    metrics: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Run":
        return cls(path, read_json(find_weights(path) / STATEMENT), read_json(path / "private" / "metrics.json"))


def weights_folder(run: Path, guarantee: bool) -> Path:
    return run / "release" if guarantee else run / "private" / "model"


def find_weights(path: str | os.PathLike[str]) -> Path:
    """The folder with the weights, given a run or a bare release."""
    path = Path(path).expanduser()
    for folder in (weights_folder(path, True), weights_folder(path, False), path):
        if (folder / DESCRIPTION).is_file() or (folder / STATEMENT).is_file():
            return folder
    if (path / "private").is_dir():
        raise RunError(f"The run in {path} hasn't finished. Repeat its command with --resume.")
    raise RunError(f"{path} is neither a run nor a release. Give the --out folder of a run, or its release/ folder.")


def read_description(folder: Path) -> dict[str, Any]:
    description = read_json(folder / DESCRIPTION)
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise RunError(f"{folder / DESCRIPTION} has a format that this version can't read. Upgrade hushtune.")
    return description


def write_release(folder: Path, export: Callable[[Path], Mapping[str, Any]], statement: Statement) -> None:
    """Fill an empty folder with the weights that ``export`` writes, their description, statement and card."""
    description = {"format": FORMAT, "hushtune": version("hushtune"), **export(folder)}
    usage = description.pop("usage", "")
    write_json(folder / DESCRIPTION, description)
    statement = statement | hash_files(folder)
    write_json(folder / STATEMENT, statement)
    write_atomically(folder / CARD, model_card(statement, description, usage))
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
        sync(path)


def hash_files(folder: Path) -> dict[str, dict[str, str]]:
    """The statement's two tables of hashes. The card is left out: its publisher may add to it."""
    tables: dict[str, dict[str, str]] = {"weights_sha256": {}, "files_sha256": {}}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and name not in (STATEMENT, CARD):
            with path.open("rb") as file:
                table = "weights_sha256" if path.suffix == ".safetensors" else "files_sha256"
                tables[table][name] = hashlib.file_digest(file, "sha256").hexdigest()
    return tables


def parent_statements(
    model: object, private: bool, unit_column: str | None, revision: str | None = None
) -> list[Statement]:
    """The statement of the release that training starts from, if it starts from one.

    Nothing in a release says which data it saw, so a parent always counts as having seen this data.
    """
    source = model if isinstance(model, str) else getattr(model, "name_or_path", None)
    if not source or not private:
        return []
    folder = Path(source).expanduser()
    path = folder / STATEMENT if folder.is_dir() else _statement_on_hub(source, revision)
    if path is None or not path.is_file():
        return []
    parent = read_json(path)
    if not isinstance(parent, dict) or (parent.get("guarantee", True) and problems(parent)):
        raise RunError(f"The statement of {source} doesn't verify, so no composed epsilon would. Restore {path}.")
    if not parent.get("guarantee", True):
        raise OptionError(
            f"The model in {source} was trained without a guarantee, and a model started from it would leak "
            f"what it learned. Start from a release. If its data was public, copy the folder without {STATEMENT}."
        )
    if (parent["unit_column"] or "").casefold() != (unit_column or "").casefold():
        raise OptionError(
            f"The model in {source} has the privacy unit {parent['unit_column'] or 'image'!r}, unlike this run, "
            "so their epsilons can't be added. Use the same --unit. If no person is in both data sets, copy "
            f"the folder without {STATEMENT}."
        )
    return [parent]


def _statement_on_hub(model: str, revision: str | None) -> Path | None:
    """The model has been loaded, so its config is in the hub's cache. A release's config names its statement."""
    import huggingface_hub as hub

    try:
        config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # No hub id.
        return None
    if not isinstance(config, str) or "hushtune_statement" not in read_json(Path(config)):
        return None
    try:
        return Path(hub.hf_hub_download(model, STATEMENT, revision=revision))
    except Exception as error:  # Hub and HTTP errors share no base class.
        raise RunError(
            f"'{model}' was trained by hushtune, and its {STATEMENT} is needed for the composed epsilon, but it "
            "can't be fetched. Download the whole release, and give its folder as --model."
        ) from error
