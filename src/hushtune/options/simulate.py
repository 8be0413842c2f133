"""Options of a federation, simulated or deployed."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from hushtune.options.prompts import PromptOptions
from hushtune.options.training import TrainingOptions


def _as_in_training(name: str) -> Any:
    return TrainingOptions.model_fields[name]


def deals_by_label(partition: str) -> bool:
    return partition.strip().lower().startswith(("classes", "dirichlet"))


class MethodOptions(PromptOptions):
    """All that a federated method reads. It holds no partition and no local path, so it can travel to sites."""

    epsilon: float = _as_in_training("epsilon")
    delta: float | None = _as_in_training("delta")
    model: str | None = _as_in_training("model")
    revision: str | None = _as_in_training("revision")
    image_size: int | None = _as_in_training("image_size")
    batch_size: int | None = _as_in_training("batch_size")
    lr: float | None = _as_in_training("lr")
    max_grad_norm: float | None = _as_in_training("max_grad_norm")
    lora_rank: int = _as_in_training("lora_rank")
    seed: int = _as_in_training("seed")
    insecure_noise_seed: int | None = _as_in_training("insecure_noise_seed")
    device: Literal["auto", "cpu", "cuda", "mps"] = _as_in_training("device")
    precision: Literal["auto", "float32", "bfloat16"] = _as_in_training("precision")

    method: str = Field(
        "rc-dpfl",
        description="Clustered: rc-dpfl, fedavg, local, mr-mtl, ifca, kmeans, oracle. "
        "Prompts: dp-fpl, promptfl, fedotp, fedpgp.",
    )
    rounds: int | None = Field(None, ge=1, le=100_000, description="Rounds of training. Default: the method's own.")
    local_epochs: int = Field(1, ge=1, le=10_000, description="A site's passes over its data in a round.")
    tune: Literal["lp", "lora", "fft"] | None = Field(
        None, description="What a clustered method trains. Default: lp, or fft for cnn or a small module."
    )
    clusters: int | Literal["auto"] = Field("auto", description="The number of clusters, or auto.")
    cluster_rule: Literal["noise", "mss"] = Field(
        "noise", description="rc-dpfl: count clusters above the known noise, or by the paper's largest separation."
    )
    first_batch_size: int | None = Field(
        None, ge=1, description="rc-dpfl: the first round's batch size. Default: all of a site's units."
    )
    soft_rounds: int | None = Field(
        None, ge=1, description="rc-dpfl: the last round before sites choose by loss. Default: from the overlap."
    )
    pull: float | None = Field(None, ge=0, description="mr-mtl: the strength of the pull to the mean model.")

    @field_validator("clusters", mode="before")
    @classmethod
    def _auto_or_count(cls, value: Any) -> Any:
        if value != "auto" and not (str(value).isdecimal() and int(value) >= 1):
            raise ValueError("it must be auto, or a whole number from 1 up")
        return value if value == "auto" else int(value)


class SimulateOptions(MethodOptions, TrainingOptions):
    partition: str = Field(
        "iid",
        description="How data is dealt to sites: iid, dirichlet:0.3, classes, rotate:3,6,6,6, flip:3,6,6,6, "
        "or column:NAME for a manifest's own sites.",
    )
    sites: int | None = Field(None, ge=1, description="The number of sites, unless the partition implies it.")
    group_column: str | None = Field(
        None, description="With column:NAME, the column of each site's true group, for oracle and for scoring."
    )
    public_site_names: bool = Field(
        False, description="With column:NAME, publish the sites' names even if they look like ids or free text."
    )
    twin: Path | None = Field(
        None, description="A finished run of the same sites with --epsilon inf, to measure fairness against."
    )
