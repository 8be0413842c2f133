"""Read labelled features from .npz or .npy files, without unpickling and without trusting their headers."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from hushtune.errors import DataError
from hushtune.theory.assumptions import Features
from hushtune.theory.network import Array

_NAMES = {
    "features": ("features", "x", "inputs"),
    "labels": ("labels", "y", "targets"),
    "weights": ("weights",),
}
_MOST_NUMBERS = 100_000_000
_MOST_CLASSES = 5000
_HOW_TO_SAVE = "Save it with numpy.savez(path, features=..., labels=...)."


def read_features(path: Path, labels_path: Path | None = None) -> Features:
    arrays = _read(path.expanduser(), "features")
    if labels_path is not None:
        arrays["labels"] = _required(_read(labels_path.expanduser(), "labels"), "labels", labels_path)
    vectors = _matrix(_required(arrays, "features", path), "features", path)
    labels = _labels(_required(arrays, "labels", path), len(vectors), labels_path or path)
    weights = _matrix(arrays["weights"], "weights", path) if "weights" in arrays else None
    if weights is not None and weights.shape[1] != vectors.shape[1]:
        raise DataError(
            f"The weights in {path} have {weights.shape[1]} columns, and the features {vectors.shape[1]}. "
            "Give the weights one row for each neuron."
        )
    return Features(vectors, labels, weights)


def _read(path: Path, role: str) -> dict[str, NDArray[Any]]:
    """The arrays of an .npz by role, or the one array of an .npy under ``role``."""
    try:
        with path.open("rb") as stream:
            if stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                return {role: _array(stream, path.stat().st_size)}
            arrays = {}
            with zipfile.ZipFile(stream) as archive:
                members = {item.filename.lower().removesuffix(".npy"): item for item in archive.infolist()}
                for wanted, names in _NAMES.items():
                    if found := next((members[name] for name in names if name in members), None):
                        with archive.open(found) as member:
                            arrays[wanted] = _array(member, found.file_size)
            return arrays
    except OSError as error:
        raise DataError(f"Can't read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is not a usable .npz or .npy file: {error}. {_HOW_TO_SAVE}") from error


def _array(stream: IO[bytes], size: int) -> NDArray[Any]:
    stream.seek(0)
    old = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
    numbers = math.prod(shape)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code")
    if numbers * dtype.itemsize > size:
        raise ValueError("it holds less than its header claims")
    if numbers * max(1, dtype.itemsize // 8) > _MOST_NUMBERS:
        raise ValueError(f"an array holds over {_MOST_NUMBERS:,} numbers, so take a sample of its rows")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _required(arrays: dict[str, NDArray[Any]], role: str, path: Path) -> NDArray[Any]:
    if role not in arrays:
        alternative = " Or give them as an .npy file, with --labels." if role == "labels" else ""
        raise DataError(f"{path} has no array called '{role}'. {_HOW_TO_SAVE}{alternative}")
    return arrays[role]


def _matrix(array: NDArray[Any], role: str, path: Path) -> Array:
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise DataError(
            f"The {role} in {path} have shape {array.shape} and type {array.dtype}. "
            "Give a table of real numbers, with one vector a row."
        )
    matrix = array.astype(np.float64, copy=False)
    bad = np.flatnonzero(~np.isfinite(matrix).all(axis=1))
    if len(bad):
        raise DataError(
            f"The {role} in {path} hold NaN or infinity in {len(bad)} rows, first in row {bad[0]} "
            "(counted from 0). Remove those rows."
        )
    return matrix


def _labels(array: NDArray[Any], rows: int, path: Path) -> NDArray[Any]:
    if array.shape not in ((rows,), (rows, 1)) or array.dtype.kind not in "biufSU":
        raise DataError(
            f"The labels in {path} have shape {array.shape} and type {array.dtype}. "
            f"Give one number or name for each of the {rows} rows of features."
        )
    labels = np.char.decode(array, errors="backslashreplace") if array.dtype.kind == "S" else array
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise DataError(f"Some labels in {path} are NaN or infinite. Remove those rows, or label them.")
    classes = len(np.unique(labels))
    if not 2 <= classes <= _MOST_CLASSES:
        raise DataError(
            f"The number of classes in {path} is {classes:,}. Give labels of 2 to {_MOST_CLASSES:,} classes."
        )
    return labels.ravel()
