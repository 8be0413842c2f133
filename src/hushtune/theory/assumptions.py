"""Check the theory's two assumptions on any labelled vectors.

Data: yᵢyₖ cos(xᵢ, xₖ) ≥ μ > 0 for all pairs, where yᵢyₖ is 1 within a class and −1 across classes.
Neurons: each fires for one class only. The theory has two classes, so more are judged a pair at a time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtune.support import console
from hushtune.theory.network import Array

_BLOCK = 1024
_ROUNDING = 1e-12  # Orthogonal vectors can come out with a cosine of either sign below this.


@dataclass(frozen=True)
class Features:
    vectors: Array  # rows × columns
    labels: NDArray[Any]
    weights: Array | None = None  # neurons × columns. Without them, each column is a neuron's output.


def _directions(vectors: Array) -> Array:
    """Unit rows. A zero row stays zero, and so breaks the assumption: its cosines are all 0."""
    largest = np.abs(vectors).max(axis=1, keepdims=True)
    scaled = vectors / np.where(largest > 0, largest, 1)  # Keeps the squares within floating point's range.
    return scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1)


def least_signed_cosine(inputs: Array, labels: Array) -> float:
    """μ, for a small set with labels ±1."""
    signed = labels[:, None] * _directions(inputs)
    return float((signed @ signed.T).min())


def _check_pairs(vectors: Array, classes: NDArray[np.intp], title: str) -> dict[str, Any]:
    """Every pair of rows, a block at a time, so that memory doesn't grow with the square of their number."""
    directions, count = _directions(vectors), int(classes.max()) + 1
    blocks = [(a, b) for a in range(0, len(vectors), _BLOCK) for b in range(a, len(vectors), _BLOCK)]
    mu, worst, broken = np.inf, (0, 0), 0
    spoiled = np.zeros((count, count), dtype=bool)
    with console.progress(title, len(blocks)) as advance:
        for top, left in blocks:
            rows, columns = slice(top, top + _BLOCK), slice(left, left + _BLOCK)
            signed = directions[rows] @ directions[columns].T
            np.negative(signed, out=signed, where=classes[rows, None] != classes[columns])
            if top == left:
                signed[np.tril_indices(len(signed))] = np.inf
            row, column = np.unravel_index(signed.argmin(), signed.shape)
            if signed[row, column] < mu:
                mu, worst = float(signed[row, column]), (top + int(row), left + int(column))
            first, second = np.nonzero(signed <= _ROUNDING)
            spoiled[classes[rows][first], classes[columns][second]] = True
            broken += len(first)
            advance()
    scattered = spoiled.diagonal()
    sound = ~(spoiled | spoiled.T | scattered | scattered[:, None])
    return {
        "holds": not broken,
        "mu": mu + 0.0,  # Never −0.
        "worst_rows": worst,
        "worst_is_within_class": bool(classes[worst[0]] == classes[worst[1]]),
        "pairs": len(vectors) * (len(vectors) - 1) // 2,
        "broken_pairs": broken,
        "class_pairs": count * (count - 1) // 2,
        "sound_class_pairs": int(np.triu(sound, 1).sum()),
    }


def _check_neurons(features: Features, classes: NDArray[np.intp]) -> dict[str, Any]:
    shares = []
    for index in range(int(classes.max()) + 1):
        members = features.vectors[classes == index]
        outputs = members if features.weights is None else _directions(members) @ features.weights.T
        shares.append((outputs > 0).mean(axis=0))
    fired = np.count_nonzero(shares, axis=0)
    single = fired == 1
    return {
        "holds": bool(single.any() and (fired <= 1).all()),
        "source": "columns" if features.weights is None else "weights",
        "count": len(fired),
        "one_class": int(single.sum()),
        "whole_class": int((single & (np.max(shares, axis=0) == 1)).sum()),
        "several_classes": int((fired > 1).sum()),
        "silent": int((fired == 0).sum()),
    }


def check_assumptions(features: Features) -> dict[str, Any]:
    names, classes = np.unique(features.labels, return_inverse=True)
    vectors = features.vectors
    data = _check_pairs(vectors, classes, "Comparing rows")
    centred = None
    if not data["holds"]:
        # The mean of the class means, so that a large class doesn't pull the origin into itself.
        scaled = vectors / (np.abs(vectors).max() or 1)
        scaled -= np.mean([scaled[classes == index].mean(axis=0) for index in range(len(names))], axis=0)
        centred = _check_pairs(scaled, classes, "Comparing centred rows")
    check = {"rows": len(vectors), "columns": vectors.shape[1], "classes": [str(name) for name in names]}
    check |= {"data": data, "centred": centred, "neurons": _check_neurons(features, classes)}
    problems = _problems(check)
    return check | {"holds": not problems, "problems": problems}


def _problems(check: dict[str, Any]) -> list[str]:
    data, centred, neurons = check["data"], check["centred"], check["neurons"]
    problems = []
    if not data["holds"]:
        first, second = data["worst_rows"]
        relation = "one class" if data["worst_is_within_class"] else "different classes"
        cosine = data["mu"] if data["worst_is_within_class"] else 0.0 - data["mu"]
        remedy = (
            f"Subtract the mean of the class means: it then holds, with mu = {centred['mu']:.3g}."
            if centred["holds"]
            else f"Centring doesn't repair it (mu = {centred['mu']:.3g}), so the bounds don't apply here: "
            "measure distortion on the model itself, with hushtune finetune."
        )
        problems.append(
            "The data breaks the assumption that cosines are positive within a class and negative across "
            f"classes, in {data['broken_pairs']:,} of {data['pairs']:,} pairs (mu = {data['mu']:.3g}). The "
            f"worst is rows {first} and {second}, counted from 0: {relation}, cosine {cosine:.3g}. {remedy}"
        )
    if not neurons["holds"]:
        hint = (
            " Each column was read as a neuron's output: if the rows are a layer's inputs, add its matrix to "
            "the .npz as 'weights'."
            if neurons["source"] == "columns"
            else ""
        )
        problems.append(
            "The neurons break the assumption that each fires for one class only: of "
            f"{neurons['count']:,}, {neurons['several_classes']:,} fire for several, {neurons['silent']:,} "
            f"for none. The frequency of distortion, 1 − 2^−h, doesn't follow for them.{hint}"
        )
    return problems
