"""Every task, model source, learner and federated method, by name. A class is imported only when it is used."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

from pydantic import AfterValidator

TASKS = {
    "single": "tasks.single_label:SingleLabel",
    "multi-label": "tasks.multi_label:MultiLabel",
    "regression": "tasks.regression:Regression",
}
# The last that accepts a model loads it. Its name is stored in the release, and says how to load that.
MODEL_SOURCES = {
    "module": "models.sources.module:ModuleSource",
    "transformers": "models.sources.transformers:TransformersSource",
    "encoder": "models.sources.encoder:EncoderSource",
    "cnn": "models.sources.cnn:CnnSource",
}
# Those that train the backbone. Each gives --tune lp-NAME, in which the linear probe comes first, and --tune NAME.
LEARNERS = {
    "fft": "training.learners.network:NetworkLearner",
    "lora": "training.learners.adapters:AdapterLearner",
    "norms": "training.learners.norms:NormLearner",
}
_ONLY_AFTER_A_PROBE = ("norms",)
# These modes damp the backbone's last blocks, and then go on as another mode does.
DAMPED = {"damped": "lp", "damped-norms": "lp-norms"}
_PROMPTS = "federated.prompts.method:PromptMethod"
METHODS = {
    "rc-dpfl": "federated.clustered.grouping:RcDpfl",
    "fedavg": "federated.clustered.grouping:FedAvg",
    "local": "federated.clustered.grouping:Local",
    "mr-mtl": "federated.clustered.grouping:MrMtl",
    "ifca": "federated.clustered.grouping:Ifca",
    "kmeans": "federated.clustered.grouping:KMeans",
    "oracle": "federated.clustered.grouping:Oracle",
    "dp-fpl": _PROMPTS,
    "promptfl": _PROMPTS,
    "fedotp": _PROMPTS,
    "fedpgp": _PROMPTS,
}
SECURE_METHODS = ("fedavg", "rc-dpfl", "oracle", "dp-fpl", "promptfl", "fedotp", "fedpgp")  # They can use a secure sum.


def registered(registry: Mapping[str, str], name: str) -> Any:
    module, _, attribute = registry[name].partition(":")
    return getattr(import_module(f"hushtune.{module}"), attribute)


def tune_modes() -> list[str]:
    learned = (prefix + name for name in LEARNERS for prefix in ("", "lp-"))
    return ["auto", "lp", *(mode for mode in learned if mode not in _ONLY_AFTER_A_PROBE), *DAMPED]


def undamped(tune: str) -> str:
    return DAMPED.get(tune, tune)


def learns_prompts(method: str) -> bool:
    return METHODS.get(method) == _PROMPTS


def one_of(names: Callable[[], Iterable[str]]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names():
            raise ValueError(f"give one of {', '.join(names())}")
        return value

    return AfterValidator(check)
