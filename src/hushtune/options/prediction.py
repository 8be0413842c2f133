"""Options of the commands that use a finished model."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from hushtune.options.base import Options
from hushtune.options.data import DataOptions


class _LoadOptions(Options):
    model: str | None = Field(None, description="For a learned prompt: where its frozen model is, if it has moved.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="Where to compute.")


class PredictOptions(_LoadOptions):
    classes: Path | None = Field(None, description="For a learned prompt: a file of new class names, one a line.")


class EvaluateOptions(_LoadOptions, DataOptions):
    pass
