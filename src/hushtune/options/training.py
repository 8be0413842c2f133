"""Options of the commands that train."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hushtune.options.data import REGRESSION, DataOptions
from hushtune.options.limits import LEAST_DELTA, LEAST_EPSILON, MOST_COUNT, MOST_EPSILON
from hushtune.options.registry import one_of, tune_modes, undamped

DEFAULT_MODEL = "facebook/dinov2-small"
Tune = Annotated[str, one_of(tune_modes)]
Fit = Literal["whole", "crop", "model"]


def chosen_fit(given: Fit | None, settings: Mapping[str, Any] | None = None) -> Fit:
    """A run that has begun keeps the fit in its stored ``settings``. If they name none, it used the model's own."""
    return given or (settings.get("fit", "model") if settings else "whole")


def check_lp_share(lp_share: float | None, tune: str | None) -> None:
    if lp_share is not None and tune != "auto" and not undamped(str(tune)).startswith("lp-"):
        raise ValueError(
            f"--lp-share has no meaning with --tune {tune or 'unset'}. Use lp-fft, lp-lora or lp-norms, or drop it."
        )


def check_target_range(task: str, target_range: tuple[float, float] | None) -> None:
    if task == REGRESSION and target_range is None:
        raise ValueError(
            "--task regression needs --target-range LOW,HIGH, such as 0,240 for an age in months. The range is public, "
            "so take it from what is known of the quantity, and not from the data."
        )
    if task != REGRESSION and target_range is not None:
        raise ValueError(f"--target-range has no meaning for --task {task}. Add --task regression, or drop it.")


class TrainingOptions(DataOptions):
    """What training at one site and at many have in common."""

    epsilon: float = Field(
        ge=LEAST_EPSILON,
        le=MOST_EPSILON,
        allow_inf_nan=True,
        description="The privacy budget, such as 1 or 8; inf trains without privacy.",
    )
    out: Path = Field(description="A new folder for the results.")
    delta: float | None = Field(
        None, ge=LEAST_DELTA, lt=1, description="The chance that the guarantee fails. Default: min(1e-5, 1/10N)."
    )
    model: str | None = Field(None, description=f"A Hugging Face id, a local folder, or cnn. Default: {DEFAULT_MODEL}.")
    revision: str | None = Field(None, description="The model's branch, tag or commit.")
    public_model: bool = Field(
        False,
        description="Declare that the starting model never saw anyone in this data. Otherwise, if hushtune trained "
        "it, its epsilon is added to this run's.",
    )
    image_size: int | None = Field(
        None, ge=4, le=4096, description="The side of the model's input, in pixels. Default: the model's own."
    )
    fit: Fit | None = Field(
        None,
        description="How an image becomes a square: squeezed whole, cropped to its centre, or as the model's own "
        "processor does it. Default: whole.",
    )
    test: Path | None = Field(None, description="Test data. Default: the test split of DATA, if it has one.")
    lp_share: float | None = Field(
        None,
        ge=0.001,
        le=0.999,
        description="The probe's share of the budget, if the backbone trains too. Default: a rule.",
    )
    epochs: float | None = Field(
        None, ge=1e-9, le=1e5, description="Passes over the data: of the backbone, or under --tune lp of the probe."
    )
    batch_size: int | None = Field(None, ge=1, le=MOST_COUNT, description="The expected number of units in a step.")
    lr: float | None = Field(None, ge=1e-12, le=1e6, description="The step size. Default: a rule of public quantities.")
    max_grad_norm: float | None = Field(
        None, ge=1e-6, le=1e6, description="The norm that a unit's gradient is clipped to."
    )
    lora_rank: int = Field(8, ge=1, le=1024, description="The rank of LoRA adapters.")
    seed: int = Field(
        0, ge=0, lt=2**32, description="Fixes partitions and initialisation, and never sampling or noise."
    )
    insecure_noise_seed: int | None = Field(
        None, ge=0, description="Makes sampling and noise repeatable. The run then has no guarantee."
    )
    dataset: str | None = Field(
        None, min_length=1, description="The data set's name in the ledger. Default: its resolved path."
    )
    ledger: Path | None = Field(None, description="The ledger file. Default: ledger.sqlite in HUSHTUNE_HOME.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="Where to compute.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="For frozen features of training images: auto takes bfloat16 where it is faster."
    )
    micro_batch: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="The most images that go through the model at once. It changes memory and time, and no result. "
        "Default: as many as fit.",
    )
    resume: bool = Field(False, description="Go on with the interrupted run in --out, at no new charge.")
    skip_spent: bool = Field(
        False, description="Under a cap for each unit, train on the units that have room for this run. Needs --unit."
    )
    dry_run: bool = Field(
        False, description="Make every check, and print the plan, the charge and estimates. Charge and write nothing."
    )

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        check_target_range(self.task, self.target_range)
        return self

    @model_validator(mode="after")
    def _skips_by_id(self) -> Self:
        if self.skip_spent and self.unit_column is None:
            raise ValueError("--skip-spent goes by the units' ids, and never by pixels. Name their column with --unit.")
        return self

    @property
    def counts_parents(self) -> bool:
        """Whether the statement has to add what the starting model has spent."""
        return self.epsilon < math.inf and self.insecure_noise_seed is None and not self.public_model
