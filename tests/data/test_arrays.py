import gzip
import io
import zipfile

import numpy as np
import pytest
from support.datafiles import grey_stack, idx, load, seen, write, write_idx, write_images, zipped

from hushtune import HushtuneError
from hushtune.data import load_labelled
from hushtune.data.imageset import digest_array
from hushtune.options.data import DataOptions

NAMES = ("T-shirt/top", "café, noir", "Bag")


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez_compressed(
            tmp_path / "data.npz", **{"train_images": grey_stack(3), "train_labels": [2, 0, 1]} | arrays
        )
        return tmp_path / "data.npz"

    return save


@pytest.mark.parametrize("compress", [False, True])
def test_idx_files_by_folder_file_or_zip(tmp_path, compress):
    folder = write_idx(tmp_path / "idx", "train", grey_stack(3), [10, 2, 10], compress)
    write_idx(folder, "t10k", grey_stack(1, first=9), [2], compress)
    for data in (load(folder), load(zipped(folder, tmp_path / "idx.zip", "raw/"))):
        assert seen(data.train) == [(0, "10"), (1, "2"), (2, "10")] and seen(data.test) == [(9, "2")]
        assert data.train.classes == ("2", "10") and not data.named_classes
        assert data.train.image(0).size == (7, 5) and data.train.digests[1] == digest_array(grey_stack(3)[1])
    alone = load(next(folder.glob("train-images*")))
    assert alone.test is None and alone.name == load(folder).name


def test_medmnist_layout(npz):
    colour = np.random.default_rng(0).integers(0, 256, (3, 5, 7, 3), dtype=np.uint8)
    path = npz(train_images=colour, train_labels=[[2], [0], [1]], val_images=colour[:1], val_labels=[[1]])
    data = load(path)
    assert data.train.labels.tolist() == [2, 0, 1] and data.test.labels.tolist() == [1]
    assert np.array_equal(data.train.image(2), colour[2])


@pytest.mark.parametrize(
    "arrays",
    [
        {"train_images": np.asfortranarray(grey_stack(3))},
        {"train_images": grey_stack(3)[:, None] / 255},
        {"train_images": grey_stack(3).astype(">i8")},
        {"train_labels": np.eye(3)[[2, 0, 1]]},
        {"train_labels": [2.0, 0.0, 1.0]},
        {"train_labels": ["2", "0", "1"]},
    ],
)
def test_other_ways_to_store_the_same_arrays(npz, arrays):
    assert seen(load(npz(**arrays)).train) == [(0, "2"), (1, "0"), (2, "1")]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_labels": np.array([{}, {}, {}])}, "pickled"),
        ({"train_images": np.zeros((3, 8, 8, 8), np.uint8)}, "volume"),
        ({"train_images": np.zeros((3, 784), np.uint8)}, "height × width"),
        ({"train_labels": np.ones((3, 14))}, "one class an image"),
        ({"train_labels": [0.5, 1, 2]}, "not whole numbers"),
        ({"train_labels": [0, 1]}, "3 images, but .* 2 labels"),
        ({"train_labels": [0, 1, -1]}, r"(?s)negative.*train_images\[2\]"),
        ({"test_images": grey_stack(1)}, "test_images with test_labels"),
    ],
)
def test_arrays_that_are_not_labelled_images(npz, arrays, message):
    with pytest.raises(HushtuneError, match=message):
        load(npz(**arrays))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(3, 5, 8), (3, 60_000, 60_000), (2**32 - 1, 28, 28)])
def test_an_idx_header_that_claims_too_much(tmp_path, pack, shape):
    write_idx(tmp_path, "train", grey_stack(3), [0, 1, 0])
    write(tmp_path / "train-images-idx3-ubyte", pack(idx(grey_stack(3), shape)))
    with pytest.raises(HushtuneError, match="more than the file holds"):
        load(tmp_path)


def test_an_npy_header_that_claims_too_much(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 999, 999)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name in ("train_images.npy", "train_labels.npy"):
            archive.writestr(name, header.getvalue())
    with pytest.raises(HushtuneError, match="more than the file holds"):
        load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    "content",
    [
        *("\r\n".join(NAMES).encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        "\r".join(NAMES),
        "\n T-shirt/top \n\ncafe\u0301, noir\t\nBag\n\n",
        'T-shirt/top,,\n"café, noir",,\nBag,,\n,,\n',
        'id,name\n2,Bag\n0,T-shirt/top\n1,"café, noir"\n',
    ],
)
def test_a_class_file_saved_another_way(npz, tmp_path, content):
    data = load(npz(), classes=write(tmp_path / "classes.txt", content))
    assert data.train.classes == NAMES and data.train.labels.tolist() == [2, 0, 1] and data.named_classes


def test_the_class_file_is_the_class_list_whether_or_not_a_class_is_held(npz, tmp_path, capsys):
    train = load(npz(), classes=write(tmp_path / "classes.txt", "3\n2\n1\n0")).train
    assert train.classes == ("3", "2", "1", "0") and train.labels.tolist() == [2, 0, 1]
    assert "No training image has the class '0'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"), [("a\nb", "'2' have no name"), ("a\nb\nA", "twice"), ("\n", "no classes")]
)
def test_a_class_file_that_does_not_fit(npz, tmp_path, text, message):
    with pytest.raises(HushtuneError, match=message):
        load(npz(), classes=write(tmp_path / "classes.txt", text))


@pytest.mark.parametrize("folders", [("0", "2"), ("t-shirt", "BAG")])
def test_a_class_file_applies_to_folders_by_number_or_by_name(tmp_path, folders):
    root = write_images(tmp_path / "data", *(f"{name}/x.png" for name in folders))
    train = load(root, classes=write(tmp_path / "classes.txt", "T-shirt\nHat\nBag")).train
    assert sorted(seen(train)) == [(0, "T-shirt"), (1, "Bag")]


def test_bare_integers_meet_a_models_classes(npz, tmp_path):
    def labels(known, **options):
        return load_labelled(npz(), known, DataOptions(**options)).labels.tolist()

    assert labels(NAMES) == [2, 0, 1]
    assert labels(("2", "1", "0")) == [0, 2, 1]
    assert labels(NAMES[::-1], classes=write(tmp_path / "classes.txt", "\n".join(NAMES))) == [0, 2, 1]
    with pytest.raises(HushtuneError, match="no class '0'"):
        labels(("1", "2", "3"))


def test_numbered_test_data_is_not_matched_to_folders_by_position(npz, tmp_path):
    with pytest.raises(HushtuneError, match="--classes"):
        load(write_images(tmp_path / "folders", "a/x.png", "b/x.png", "c/x.png"), test=npz())
