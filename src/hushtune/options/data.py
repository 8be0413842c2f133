"""Options that say how data is read."""

from pathlib import Path

from pydantic import Field

from hushtune.options.base import Options


class DataOptions(Options):
    classes: Path | None = Field(None, description="A file of class names, one a line, for integer labels.")
    unit: str | None = Field(
        None,
        description="The column whose value is the privacy unit, such as a patient id. Default: one image.",
    )
    skip_bad: bool = Field(False, description="Go on without unreadable images and rows.")
