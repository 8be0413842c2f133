"""The shape of ``privacy.json``. docs/reference.md says what each key means."""

from typing import Any, NotRequired

from typing_extensions import TypedDict


class Budget(TypedDict):
    epsilon: float
    delta: float


class Party(TypedDict):
    name: str
    unit_column: NotRequired[str | None]  # From format 2.
    units: int
    epsilon: Any  # A number, or None without a guarantee.
    delta: float
    trusts_server: bool
    mechanisms: list[dict[str, Any]]
    grid: NotRequired[float]


class Statement(TypedDict):
    format: int
    guarantee: bool
    unit_column: str | None
    relation: str
    sampling: str
    accountant: dict[str, Any]
    weights_sha256: dict[str, str]
    files_sha256: NotRequired[dict[str, str]]
    parents: list[Any]  # Statements. Of one without a guarantee, only that may be known.
    parties: list[Party]
    limits: list[str]
    sweep: NotRequired[list[list[dict[str, Any]]]]
    sweep_targets: NotRequired[list[Budget]]
    composed: NotRequired[Budget]
