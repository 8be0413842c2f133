"""Options of fine-tuning at one site."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from hushtune.options.training import TrainingOptions

Tune = Literal["auto", "lp", "fft", "lp-fft", "lora", "lp-lora"]


class FinetuneOptions(TrainingOptions):
    tune: Tune = Field("auto", description="What trains: a probe (lp), all weights (fft), adapters, or lp first.")
    lp_share: float | None = Field(
        None, gt=0, lt=1, description="The probe's share of the budget in lp-fft and lp-lora. Default: a rule."
    )
    epochs: float | None = Field(
        None, gt=0, le=1e5, description="Passes over the data: of the backbone, or under --tune lp of the probe."
    )
    monitor: bool = Field(True, description="Measure feature distortion while the backbone trains.")
    tensorboard: bool = Field(False, description="Also log the monitor to private/tensorboard.")
    public_data: Path | None = Field(
        None, description="Labelled images that you declare public. The checkpoint that does best on them is kept."
    )
    patience: int | None = Field(
        None, ge=1, description="Stop after this many checks without a better score on --public-data."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.lp_share is not None and self.tune in ("lp", "fft", "lora"):
            raise ValueError(f"--lp-share has no meaning with --tune {self.tune}. Use lp-fft or lp-lora, or drop it.")
        if self.patience is not None and self.public_data is None:
            raise ValueError("--patience needs --public-data: private data may not decide when training stops.")
        if self.public_data is not None and self.tune == "lp":
            raise ValueError("--public-data picks a checkpoint of the backbone, which --tune lp doesn't train.")
        return self
