import os
import subprocess
import sys
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support.datafiles import encode, load, png, seen, write, write_images, zipped

from hushtune import HushtuneError
from hushtune.data import dataset_name, find_images, load_labelled
from hushtune.data.imageset import digest_bytes
from hushtune.options.data import DataOptions

JUNK = [".DS_Store", "cat/Thumbs.db", "cat/._a.png", "cat/notes.txt", "README", "notes.csv", "dog/LICENSE"]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (160, 240, 3), dtype=np.uint8))


@pytest.fixture
def pets(tmp_path):
    return write_images(tmp_path / "pets", "train/cat/a.png", "train/dog/b.PNG", "train/emu/c.jpg", "test/emu/d.png")


def test_splits_match_classes_by_name(pets):
    data = load(pets)
    assert seen(data.train) == [(0, "cat"), (1, "dog"), (2, "emu")]
    assert seen(data.test) == [(3, "emu")]
    assert data.test.classes == data.train.classes and data.named_classes
    assert data.train.digests[1] == digest_bytes(png(1))


def test_the_train_folder_alone_has_the_same_ledger_name(pets):
    alone = load(pets / "train")
    assert alone.test is None and len(alone.train) == 3
    assert alone.name == load(pets).name == dataset_name(pets / "test/../train") == str(pets.resolve())


def test_val_stands_in_for_test_and_given_test_data_overrides_both(pets, tmp_path):
    write(pets / "Validation/cat/v.png", png(7))
    assert seen(load(pets).test) == [(3, "emu")] and load(pets).unused_splits == ("val",)
    other = write_images(tmp_path / "other", "train/cat/a.png", "val/dog/b.png")
    assert seen(load(pets, test=other).test) == [(1, "dog")]
    (pets / "test/emu/d.png").unlink()
    assert seen(load(pets).test) == [(7, "cat")]


def test_an_unlabelled_test_folder_is_left_out_with_a_warning(pets, capsys):
    (pets / "test/emu/d.png").rename(pets / "test/d.png")
    assert load(pets).test is None
    assert "test split has no labels" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("bus", "train"), ("invalid", "valid"), ("control", "test")])
@pytest.mark.parametrize("nested", [False, True])
def test_a_class_may_be_called_like_a_split(tmp_path, names, nested):
    write_images(tmp_path, *(f"{name}/{f'p{i}/' * nested}x.png" for i, name in enumerate(names)))
    assert load(tmp_path).train.classes == names


def test_junk_is_no_class_and_no_image(tmp_path, capsys):
    write_images(tmp_path, "cat/a.png", "dog/b.png", "__MACOSX/cat/a.png", "cat/.ipynb_checkpoints/a.png")
    for name in JUNK:
        write(tmp_path / name, "junk, and more")
    write(tmp_path / "guesses.csv", "path,label,probability\ncat/a.png,dog,0.6\n")
    write(tmp_path / "classes.csv", "id,label\n0,cat\n1,dog\n")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    data = load(tmp_path)
    assert seen(data.train) == [(0, "cat"), (1, "dog")] and data.train.classes == ("cat", "dog")
    assert capsys.readouterr().err == ""
    assert find_images([tmp_path]) == [tmp_path / "cat/a.png", tmp_path / "dog/b.png"]


def test_names_in_any_script_and_form_are_kept_and_match(tmp_path, capsys):
    names = ("café au lait", "猫")
    decomposed = unicodedata.normalize("NFD", names[0])
    write_images(tmp_path, f"train/{decomposed}/a.png", f"train/{names[1]}/a.png", f"test/{names[0]}/a.png")
    data = load(tmp_path)
    assert data.train.classes == names and seen(data.test) == [(2, names[0])]
    assert capsys.readouterr().err == ""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_name_in_a_windows_code_page_becomes_text(tmp_path):
    write_images(tmp_path, os.fsdecode(b"caf\xe9/a.png"), "tea/b.png")
    assert load(tmp_path).train.classes == ("café", "tea")


def test_a_class_in_the_test_set_only_is_named(pets):
    write(pets / "test/yak/y.png", png(9))
    with pytest.raises(HushtuneError, match="no class 'yak'"):
        load(pets)
    assert seen(load(pets, skip_bad=True).test) == [(3, "emu")]


def test_nested_folders_are_units_or_classes(tmp_path, capsys):
    write_images(tmp_path, "ill/p1/a.png", "ill/p1/day2/b.png", "ill/p2/a.png", "well/p1/a.png")
    assert load(tmp_path).train.labels.tolist() == [0, 0, 0, 1]
    assert "--unit subfolder" in capsys.readouterr().err
    assert load(tmp_path, unit="subfolder").train.units.tolist() == [0, 0, 1, 0]
    assert load(tmp_path, class_depth=2).train.classes == ("ill/p1", "ill/p2", "well/p1")


def test_every_bad_file_is_named_in_one_message(pets):
    bad = {"train/cat/cut.jpg": encode(NOISE, "JPEG")[:-900], "train/dog/empty.png": b"", "test/emu/text.png": b"hi"}
    for name, content in bad.items():
        write(pets / name, content)
    (pets / "train/cat/gone.png").symlink_to(pets / "nowhere")
    os.mkfifo(pets / "train/cat/pipe.png")
    with pytest.raises(HushtuneError, match="--skip-bad") as refusal:
        load(pets)
    assert all(name in str(refusal.value) for name in [*bad, "gone.png", "pipe.png"])
    data = load(pets, skip_bad=True)
    assert (len(data.train), len(data.test), len(data.skipped)) == (3, 1, 5)


def test_duplicates_are_warned_of_with_their_effect(pets, capsys):
    write(pets / "train/dog/copy.png", png(0))
    write(pets / "test/dog/leak.png", png(1))
    load(pets)
    warnings = capsys.readouterr().err
    assert all(
        part in warnings for part in ("copy.png", "weaker guarantee", "different labels", "leak.png", "too high")
    )


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(png(99)), lambda path: path.unlink()])
def test_a_file_that_changes_after_the_check_is_refused(pets, change):
    train = load(pets).train
    change(pets / "train/cat/a.png")
    with pytest.raises(HushtuneError, match=r"a\.png changed or vanished"):
        train.image(0)


def test_a_jpeg_comes_reduced_only_on_request(pets):
    write(pets / "train/cat/0.jpg", encode(NOISE, "JPEG"))
    train = load(pets).train
    assert [train.image(0, side).size for side in (None, 100, 80, 30)] == [(240, 160), (240, 160), (120, 80), (60, 40)]


def test_a_zip_from_a_mac_reads_like_its_folder(pets, tmp_path):
    (pets / "train/cat").rename(pets / "train/cafXX")
    path = zipped(pets, tmp_path / "pets.zip", "My pets/", [("__MACOSX/My pets/train/dog/._b.PNG", b"\0\5")])
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))  # UTF-8, without the flag for it.
    data = load(path)
    assert seen(data.train) == [(0, "café"), (1, "dog"), (2, "emu")] and seen(data.test) == [(3, "emu")]
    assert seen(load(path / "My pets/train").train) == seen(data.train)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: data.train.image(i % 3).getpixel((0, 0))[0], range(300))) == [0, 1, 2] * 100


def test_a_zip_that_claims_too_much_is_refused(pets, tmp_path):
    path = zipped(pets, tmp_path / "pets.zip")
    with pytest.raises(HushtuneError, match="--max-archive-gb"):
        load(path, max_archive_gb=1e-7)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("train/cat/z.png", png(5))
        archive.filelist[-1].compress_size = 10**9
    with pytest.raises(HushtuneError, match="claims more data than it holds"):
        load(path)


@pytest.mark.parametrize(("limit", "enough"), [("max_rows", 3), ("max_classes", 3), ("max_pixels", 24)])
def test_limits_are_exact_and_adjustable(pets, limit, enough):
    assert len(load(pets, **{limit: enough}).train) == 3
    with pytest.raises(HushtuneError, match="--" + limit.replace("_", "-")):
        load(pets, **{limit: enough - 1})


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("nowhere", {}, "no file or folder"),
        ("train/cat", {}, "have no labels"),
        ("train/cat/a.png", {}, "Give class folders"),
        ("test", {}, "only the class 'emu'"),
        ("", {"unit": "patient"}, "no column 'patient'"),
    ],
)
def test_mistakes_get_cause_and_remedy(pets, path, options, message):
    with pytest.raises(HushtuneError, match=message):
        load(pets / path, **options)


def test_a_given_class_list_holds_whatever_the_site_has(tmp_path):
    site = write_images(tmp_path, "Dog/patient/a.png")
    train = load(site, class_list=["emu", "dog", "cat"]).train
    assert train.classes == ("emu", "dog", "cat") and train.labels.tolist() == [1]


def test_scoring_takes_the_test_split_under_the_models_classes(pets):
    classes = ("emu", "dog", "cat")
    assert load_labelled(pets, classes, DataOptions()).labels.tolist() == [0]
    assert load_labelled(pets / "train", classes, DataOptions()).labels.tolist() == [2, 1, 0]
    with pytest.raises(HushtuneError, match="model has no class 'cat'"):
        load_labelled(pets / "train", classes[:2], DataOptions())


def test_reading_data_does_not_import_torch():
    code = "import sys, hushtune.api.inspection; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
