"""Options of the prompt methods."""

from typing import Literal

from pydantic import Field

from hushtune.options.base import Options


class PromptOptions(Options):
    clip_space: Literal["features", "prompt"] = Field(
        "features", description="Prompt methods: where a unit's gradient is clipped."
    )
    rank: int | None = Field(
        None, ge=1, description="Prompt methods: the rank of the local prompt. Default: half its length, at most 8."
    )
    no_residual: bool = Field(False, description="dp-fpl: leave the residual out of the forward pass.")
    prompt_length: int | None = Field(
        None, ge=1, description="Prompt methods: the number of learned tokens. Default: the template's."
    )
    template: str | None = Field(None, description="Prompt methods: the hand-written prompt to start from.")
