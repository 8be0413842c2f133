"""Check a release against its own statement."""

import os
from dataclasses import dataclass

from hushtune.errors import RunError
from hushtune.files import read_json
from hushtune.privacy import statement as statements
from hushtune.runs import release


@dataclass(frozen=True)
class Verification:
    """True if nothing is off. It covers arithmetic and hashes, not that training followed the plan."""

    statement: statements.Statement
    problems: list[str]

    def __bool__(self) -> bool:
        return not self.problems


def verify(path: str | os.PathLike[str]) -> Verification:
    """Recompute the epsilons and the hashes of a run or a bare release."""
    folder = release.find_weights(path)
    try:
        statement = read_json(folder / release.STATEMENT)
    except RunError as error:
        return Verification({}, [str(error)])
    if not isinstance(statement, dict):
        return Verification({}, [f"{release.STATEMENT} holds no statement."])
    if statement.get("guarantee") is False:
        raise RunError(
            f"{path} has no guarantee to verify: it was trained with --epsilon inf or --insecure-noise-seed. "
            "Train with a finite epsilon and no noise seed to get a release."
        )
    return Verification(
        statement, statements.problems(statement) + _changed_files(statement, release.hash_files(folder))
    )


def _changed_files(statement: statements.Statement, found: dict[str, dict[str, str]]) -> list[str]:
    weights, others = statement.get("weights_sha256"), statement.get("files_sha256", {})
    if not weights or not isinstance(weights, dict) or not isinstance(others, dict):
        return ["The statement lists no hashes of weights."]
    present = found["weights_sha256"] | found["files_sha256"]
    problems = [
        f"{name} " + ("doesn't match its hash." if name in present else "is missing.")
        for name, digest in (weights | others).items()
        if present.get(name) != digest
    ]
    # Loaders pick up weights that nobody listed. A publisher's own notes and licence do no harm.
    loadable = (".safetensors", ".bin", ".pt", ".pth", ".index.json", "adapter_config.json")
    unlisted = sorted(present.keys() - weights.keys() - others.keys())
    return problems + [f"{name} is not in the statement." for name in unlisted if name.endswith(loadable)]
