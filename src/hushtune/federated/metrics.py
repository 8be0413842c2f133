"""A simulation's private figures, from those of its sites."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from sklearn.metrics import adjusted_rand_score

from hushtune.federated.protocol import Federation

Figures = Mapping[str, Any]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def summarise(
    federation: Federation, figures: Mapping[str, Figures], clusters: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """``metrics.json``. Every accuracy and loss that the sites report is averaged over those that report it."""
    groups = federation.true_groups
    sites = [
        {"name": name, "units": units, "accuracy": None, **figures.get(name, {})}
        | ({"cluster": clusters[name]} if clusters else {})
        | ({"true_cluster": groups[name]} if groups else {})
        for name, units in federation.units.items()
    ]
    averaged = dict.fromkeys(key for site in sites for key in site if key.endswith(("accuracy", "loss")))
    metrics: dict[str, Any] = {key: _mean(site.get(key) for site in sites) for key in averaged}
    metrics["worst_accuracy"] = min((s["accuracy"] for s in sites if s["accuracy"] is not None), default=None)
    if groups and len(set((sizes := Counter(groups.values())).values())) > 1:
        fewest = min(sizes.values())
        for key, small in (("majority_accuracy", False), ("minority_accuracy", True)):
            metrics[key] = _mean(s["accuracy"] for s in sites if (sizes[s["true_cluster"]] == fewest) == small)
    if clusters:
        metrics["clusters"] = len(set(clusters.values()))
    if clusters and groups:
        metrics["cluster_agreement"] = float(adjusted_rand_score([groups[s] for s in clusters], [*clusters.values()]))
    return metrics | {"sites": sites}


def fairness(sites: Sequence[Figures], twin_sites: Sequence[Figures]) -> dict[str, float | None]:
    """How unevenly privacy costs the sites: the spread of non-private minus private accuracy, and of loss."""
    twins = {site["name"]: site for site in twin_sites}

    def spread(key: str) -> float | None:
        pairs = [(twins.get(site["name"], {}).get(key), site.get(key)) for site in sites]
        costs = [plain - private for plain, private in pairs if plain is not None and private is not None]
        return max(costs) - min(costs) if costs else None

    return {"f_acc": spread("accuracy"), "f_loss": spread("loss")}
