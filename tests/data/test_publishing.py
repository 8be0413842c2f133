"""Class lists and site names that are read from the data must be fit to publish."""

import re
import uuid

import numpy as np
import pytest
from support.datafiles import grey_stack, load, png, write

import hushtune
from hushtune.api.inspection import inspect
from hushtune.data import ImageSet
from hushtune.data.publishing import class_list_problem, site_names_problem
from hushtune.errors import DataError, OptionError
from hushtune.options.deployment import SitePolicy
from hushtune.privacy.ledger import Ledger

pytestmark = pytest.mark.usefixtures("blank_figures")

QUICK = {"model": "cnn", "image_size": 8, "epsilon": 2}
FEDERATED = QUICK | {"method": "fedavg", "rounds": 1}
WORDS = [a + b + c for a in "bdfgk" for b in ("ar", "el", "in", "os", "ut") for c in ("a", "en", "is", "or", "um")]
UUIDS = [str(uuid.uuid5(uuid.NAMESPACE_OID, word)) for word in WORDS[:4]]
LONG = "Malignant neoplasm of the upper outer quadrant of the breast, of the kind "


def images_of(names, each, column=None, people=None, unit=False):
    labels = np.repeat(np.arange(len(names)), each)
    columns = {column: [str(people(row, label)) for row, label in enumerate(labels)]} if column else {}
    return ImageSet(None, np.arange(len(labels)), tuple(map(str, names)), labels, [], columns, column if unit else None)


UNFIT = {
    "patient folders": ([f"P{n:03}" for n in range(1, 4)], 40, "ids"),
    "subjects": ([f"sub-{n:02}" for n in range(1, 9)], 40, "ids"),
    "record numbers": ([4471023, 9912004, 1200345], 40, "ids"),
    "prefixed record numbers": (["ZH4471023", "KA9912004", "benign"], 40, "ids"),
    "a collection's serials": ([f"LIDC-IDRI-{n:04}" for n in range(20)], 40, "ids"),
    "uuids": (UUIDS, 40, "ids"),
    "dicom uids": ([f"1.2.840.113619.2.{n}" for n in range(3)], 40, "ids"),
    "dates": ([f"2021-03-{n:02}" for n in range(1, 6)], 40, "dates"),
    "a stray id": (["benign", "malignant", "MRN 4471023"], [50, 50, 1], "4471023"),
    "full names": ([f"{word.title()}, {word[::-1].title()}" for word in WORDS[:6]], 4, "people's names"),
    "dicom names": (["FAMILY^GIVEN", "OTHER^NAME"], 40, "people's names"),
    "opaque folders": (WORDS[:60], 6, "9 units or fewer"),
    "row numbers": (range(40), 1, "row numbers"),
    "ages": (range(18, 90), 30, "measurements"),
    "ages from birth": ([*range(80), 83, 84, 88, 91, 97], [30] * 80 + [1] * 5, "measurements"),
    "every age": (range(96), [30] * 92 + [1] * 4, "measurements"),
    "a challenge's cases": ([f"BraTS20_Training_{n:03}" for n in range(40)], 12, "ids"),
    "centre and subject": ([f"{n % 7:03}_S_{n * 37:04}" for n in range(40)], 12, "ids"),
    "barcodes": ([f"TCGA-A1-{word.upper()}" for word in WORDS[:40]], 12, "ids"),
    "a short stray note": (
        ["benign", "malignant", "other", "please call the family about this"],
        [9, 9, 9, 1],
        "free text",
    ),
    "dicom ages": ([f"{n:03}Y" for n in range(30, 60)], 10, "measurements"),
    "decimals": ([1.5, 2.25, 3.1, 7.75, 9.0], 2, "measurements"),
    "notes": ([LONG + word for word in WORDS[:3]], 1, "free text"),
    "a stray note": (["benign", "malignant", LONG * 4], [50, 50, 1], "free text"),
}
FIT = {
    "digits": (range(10), 1),
    "grades": (range(5), [90, 9, 3, 1, 1]),
    "cifar-100": (range(100), 2),
    "from one": (range(1, 103), 10),
    "padded": ([f"{n:05}" for n in range(43)], 5),
    "one missing": ([n for n in range(40) if n != 7], 10),
    "caltech-101": (WORDS[:101], 30),
    "synsets": ([f"n{1440764 + 977 * n:08}" for n in range(100)], 3),
    "icd-10": ([f"{letter}{n}.{n % 10}" for letter in "CJP" for n in range(10, 30)], 12),
    "perinatal icd-10": ([f"P{n}.1" for n in range(20, 30)], 12),
    "icd-9": (["250.00", "401.9", "486", "428.0", "414.01", "584.9"], 12),
    "long diagnoses": ([LONG + word for word in WORDS[:6]], [20, 20, 9, 5, 1, 1]),
    "a rare class": (["benign", "malignant", "other"], [100, 100, 1]),
    "tiny": (["cat", "dog", "bird"], 1),
    "gleason": (range(6, 11), 2),
    "gleason patterns": (["3+3=6", "3+4=7", "4+3=7", "5+5=10"], 5),
    "scores": ([0, 0.333333, 0.666667, 1], 5),
    "magnifications": (["40X", "100X", "200X", "400X"], 3),
    "age bands": ([f"{n}-{n + 9}" for n in range(0, 110, 10)], 5),
    "numbered classes": ([f"class_{n:03}" for n in range(30)], 8),
    "case and control": (["patient", "control"], 4),
}


@pytest.mark.parametrize(("names", "each", "word"), UNFIT.values(), ids=UNFIT)
def test_unfit_lists(names, each, word):
    assert word in class_list_problem(images_of(names, each))


@pytest.mark.parametrize(("names", "each"), FIT.values(), ids=FIT)
def test_ordinary_lists(names, each):
    assert class_list_problem(images_of(names, each)) is None


def test_people_are_counted_where_the_data_tells_them():
    assert class_list_problem(images_of(WORDS[:8], 30)) is None
    assert "one unit" in class_list_problem(images_of(WORDS[:8], 30, "who", lambda _, label: label, unit=True))
    assert "one unit" in class_list_problem(images_of(WORDS[:8], 30, "patient_id", lambda _, label: label))
    assert "themselves" in class_list_problem(images_of(WORDS[:2], 30, "who", lambda _, label: WORDS[label], unit=True))
    assert class_list_problem(images_of([254837009, 93655004], 30, "who", lambda row, _: row // 2, unit=True)) is None


def test_sites_may_go_by_numbers():
    for names in (range(101, 400, 10), [f"site_{n:03}" for n in range(20)]):
        images = images_of(names, 10)
        assert site_names_problem(images, images.labels, images.classes) is None


def manifest(root, **columns):
    cells = list(zip(*columns.values(), strict=True))
    for number in range(len(cells)):
        write(root / f"{number}.png", png(number))
    rows = [",".join(map(str, (f"{number}.png", *row))) for number, row in enumerate(cells)]
    (root / "labels.csv").write_text("\n".join([",".join(["path", *columns]), *rows]))
    return root / "labels.csv"


def test_the_refusal_costs_nothing_and_its_remedy_works_as_printed(tmp_path, cli):
    data, out = manifest(tmp_path / "data", label=[f"P{n // 2:03}" for n in range(12)]), tmp_path / "run"
    command = ["finetune", data, "--model", "cnn", "--image-size", 8, "--epsilon", 2, "--epochs", 1, "--out", out]
    refused = cli(*command)
    assert refused.status and "P000" in refused.err
    with pytest.raises(DataError, match="--classes"):
        hushtune.simulate(data, sites=2, out=out, **FEDERATED)
    with pytest.raises(DataError, match="--classes"):
        hushtune.sweep({"command": "finetune", "options": QUICK, "grid": {"seed": [0, 1]}}, data, out=out)
    assert not out.exists() and not Ledger(None).entries()
    assert "--classes from-data" in inspect(data)["warnings"][0]
    assert not inspect(data, classes="from-data")["warnings"]
    assert cli(*command, *re.search(r"--classes\s+\S+", refused.err)[0].split()).status == 0
    assert hushtune.load(out).classes[0] == "P000"
    assert not hushtune.finetune(data, out=tmp_path / "open", **QUICK | {"epsilon": np.inf}).statement["guarantee"]


def test_the_word_works_in_an_options_file_but_not_in_a_policy(tmp_path):
    data = manifest(tmp_path, label=[f"P{n:03}" for n in range(6)])
    (tmp_path / "options.toml").write_text('classes = "from-data"')
    assert not inspect(data, config=tmp_path / "options.toml")["warnings"]
    with pytest.raises(OptionError, match="federation's file"):
        SitePolicy.build(
            name="north", data=data, classes="from-data", cap=1, methods=["fedavg"], models=["cnn"], runs="."
        )


def test_a_class_file_may_list_stored_integers_by_value(tmp_path):
    train, test = {"x_train": grey_stack(3), "y_train": [40, 1, 2]}, {"x_test": grey_stack(2, 3), "y_test": [1, 2]}
    np.savez(tmp_path / "ages.npz", **train, **test)
    (tmp_path / "classes.txt").write_text("1\n2\n40")
    data = load(tmp_path / "ages.npz", classes=tmp_path / "classes.txt")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([2, 0, 1], [0, 1])


def test_patients_as_sites_are_refused_until_the_user_insists(tmp_path):
    data = manifest(tmp_path / "data", label=["a", "b"] * 6, who=[f"MRN447102{n // 4}" for n in range(12)])
    options = FEDERATED | {"partition": "column:who", "out": tmp_path / "run"}
    with pytest.raises(DataError, match="--public-site-names"):
        hushtune.simulate(data, **options)
    assert not Ledger(None).entries()
    assert len(hushtune.simulate(data, public_site_names=True, **options).statement["parties"]) == 3
