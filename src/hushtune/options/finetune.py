"""Options of fine-tuning at one site."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from hushtune.options.limits import MOST_COUNT
from hushtune.options.registry import tune_modes, undamped
from hushtune.options.training import TrainingOptions, Tune, check_lp_share


class FinetuneOptions(TrainingOptions):
    tune: Tune = Field(
        "auto",
        description="What trains: a linear probe (lp), all weights (fft) or adapters (lora); or the probe and then "
        "those, or the norm layers of a DINOv2's last blocks (lp-norms). The damped modes first halve what those "
        f"blocks add. One of: {', '.join(tune_modes())}.",
    )
    monitor: bool = Field(True, description="Measure feature distortion while the backbone trains.")
    tensorboard: bool = Field(False, description="Also log the monitor to private/tensorboard.")
    public_data: Path | None = Field(
        None, description="Labelled images that you declare public. The checkpoint that does best on them is kept."
    )
    patience: int | None = Field(
        None, ge=1, le=MOST_COUNT, description="Stop after this many checks without a better score on --public-data."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_lp_share(self.lp_share, self.tune)
        if self.patience is not None and self.public_data is None:
            raise ValueError("--patience needs --public-data: private data may not decide when training stops.")
        if self.public_data is not None and undamped(self.tune) == "lp":
            raise ValueError(
                f"--public-data picks a checkpoint of the backbone, which --tune {self.tune} doesn't train."
            )
        return self
