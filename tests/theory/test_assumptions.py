import io
import itertools
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hushtune.errors import DataError
from hushtune.theory import assumptions
from hushtune.theory.assumptions import Features, check_assumptions
from hushtune.theory.feature_file import read_features

OPPOSED = np.array([[1.0, 0.1], [1, 0.3], [-1, -0.2], [-2, -0.1]])
LABELS = np.array([0, 0, 1, 1])


@given(st.integers(0, 2**32 - 1), st.integers(2, 4), st.floats(0, 6))
def test_blocks_agree_with_a_loop_over_pairs(seed, classes, separation):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(13) % classes)
    vectors = rng.normal(size=(13, 4)) + separation * (np.eye(4)[labels] - np.eye(4)[:classes].mean(axis=0)) * 3
    signed = {}
    for i, k in itertools.combinations(range(13), 2):
        cosine = vectors[i] @ vectors[k] / np.linalg.norm(vectors[i]) / np.linalg.norm(vectors[k])
        signed[i, k] = cosine if labels[i] == labels[k] else -cosine
    sound = sum(
        all(value > 0 for (i, k), value in signed.items() if {labels[i], labels[k]} <= set(pair))
        for pair in itertools.combinations(range(classes), 2)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assumptions, "_BLOCK", 4)
        data = check_assumptions(Features(vectors, labels))["data"]
    assert data["mu"] == pytest.approx(min(signed.values()))
    assert data["worst_rows"] == min(signed, key=signed.get)
    assert data["broken_pairs"] == sum(value <= 0 for value in signed.values())
    assert data["sound_class_pairs"] == sound


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_scale_does_not_matter(scale):
    check = check_assumptions(Features(scale * OPPOSED, LABELS))
    assert check["holds"] and check["data"]["mu"] == pytest.approx(0.971, abs=1e-3)


def test_centring_is_offered_only_where_it_helps():
    assert "Subtract the mean" in check_assumptions(Features(OPPOSED + 9, LABELS))["problems"][0]
    assert "doesn't repair" in check_assumptions(Features(OPPOSED, np.array([0, 1, 0, 1])))["problems"][0]


@pytest.mark.parametrize("vectors", [np.zeros((4, 2)), np.repeat(np.eye(2), 2, axis=0)])
def test_a_cosine_of_zero_is_not_enough(vectors):
    data = check_assumptions(Features(vectors, LABELS))["data"]
    assert not data["holds"] and data["mu"] == 0


def test_neurons_are_counted_by_what_they_fire_for():
    weights = np.array([[1.0, 0], [-0.17, 1], [0, 0], [0.15, -1], [-1, 0]])
    neurons = check_assumptions(Features(OPPOSED, LABELS, weights))["neurons"]
    counts = [neurons[name] for name in ("holds", "one_class", "whole_class", "several_classes", "silent")]
    assert counts == [False, 2, 2, 2, 1]


def test_every_way_of_saving_reads_the_same(tmp_path):
    np.savez(tmp_path / "plain.npz", features=OPPOSED, labels=LABELS)
    np.savez_compressed(tmp_path / "short.npz", X=np.asfortranarray(OPPOSED), y=LABELS.astype("S")[:, None])
    np.save(tmp_path / "features.npy", OPPOSED.astype(">f8"))
    np.save(tmp_path / "labels.npy", LABELS)
    for names in (["plain.npz"], ["short.npz"], ["features.npy", "labels.npy"]):
        features = read_features(*(tmp_path / name for name in names))
        assert (features.vectors == OPPOSED).all() and (features.labels.astype(int) == LABELS).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": None}, "no array called 'features'"),
        ({"labels": None}, "--labels"),
        ({"labels": LABELS[:3]}, "each of the 4 rows"),
        ({"labels": np.zeros(4)}, "number of classes"),
        ({"labels": np.array([0, 1, 1, np.nan])}, "NaN"),
        ({"labels": LABELS.astype(object)}, "pickled"),
        ({"features": OPPOSED[:, 0]}, "one vector a row"),
        ({"features": OPPOSED.astype(complex)}, "real numbers"),
        ({"features": OPPOSED * [[1], [1], [np.inf], [1]]}, "first in row 2"),
        ({"weights": np.ones((2, 3))}, "3 columns"),
    ],
)
def test_unusable_arrays_are_named(tmp_path, arrays, message):
    arrays = {"features": OPPOSED, "labels": LABELS} | arrays
    np.savez(tmp_path / "bad.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(DataError, match=message):
        read_features(tmp_path / "bad.npz")


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 2})
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("features.npy", header.getvalue())
    with pytest.raises(DataError, match="less than its header claims"):
        read_features(tmp_path / "huge.npz")


@pytest.mark.parametrize("suffix", ["npz", "npy"])
def test_a_file_cut_anywhere_gets_a_message(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    np.savez(path, features=OPPOSED, labels=LABELS) if suffix == "npz" else np.save(path, OPPOSED)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match="not a usable"):
            read_features(path)
