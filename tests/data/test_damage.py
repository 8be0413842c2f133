"""A damaged file gives a result or a HushtuneError, and never another exception."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.datafiles import delimited, encode, grey_stack, load, picture, png, write, write_idx, write_images, zipped

from hushtune import HushtuneError

ROUNDS = int(os.environ.get("HUSHTUNE_FUZZ_ROUNDS", 60))
ROWS = [["path", "label", "split"], ["a/0.png", "x", "train"], ["b/1.png", "y", "train"], ["b/2.png", "y", "test"]]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
IMAGES = {"jpg": "JPEG", "png": "PNG", "tif": "TIFF", "gif": "GIF", "bmp": "BMP", "webp": "WEBP"}


def sample(kind, root):
    """The file to damage, and the path to load."""
    folder = write_images(root / "data", *(row[0] for row in ROWS[1:]))
    path = folder / f"m.{kind}"
    if kind in ("idx", "idx.gz"):
        folder = write_idx(root / "idx", "train", grey_stack(2), [0, 1], compress=kind != "idx")
        return next(folder.glob("*images*")), folder
    if kind in IMAGES:
        return write(folder / f"a/x.{kind}", encode(picture(7), IMAGES[kind])), folder
    if kind == "dcm":
        samples = Path(pytest.importorskip("pydicom").__file__).parent / "data/test_files"
        return write(folder / "a/x.dcm", (samples / "SC_rgb_small_odd.dcm").read_bytes()), folder
    if kind == "npz":
        np.savez(path, train_images=grey_stack(2), train_labels=[0, 1])
    elif kind == "zip":
        write(folder / "m.csv", delimited(ROWS))
        path = zipped(folder, root / "data.zip")
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for row in ROWS:
            book.active.append(row)
        book.save(path)
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist([row | {"image": png(n)} for n, row in enumerate(RECORDS)]), path)
    elif kind == "jsonl":
        write(path, "\n".join(map(json.dumps, RECORDS)))
    else:
        write(path, delimited(ROWS).encode("utf-16" if kind == "tsv" else "utf-8"))
    return path, path


def mutate(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(content) + 1)
        piece = draw.choice([draw.randbytes(1), b"\xff" * 4, b"\0", b'"', b"\n", b",", b"9"])
        way = draw.choices(["overwrite", "insert", "delete", "cut"], [8, 1, 1, 1])[0]
        end = {"overwrite": at + len(piece), "insert": at, "delete": at + 3, "cut": len(content)}[way]
        content[at:end] = b"" if way in ("delete", "cut") else piece
    return bytes(content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", ["idx", "idx.gz", "npz", "zip", "csv", "tsv", "jsonl", "xlsx", "parquet", "dcm", *IMAGES]
)
def test_mutated_files(tmp_path, kind):
    file, data = sample(kind, tmp_path)
    assert len(load(data).train) >= 2
    clean, draw, outcomes = file.read_bytes(), random.Random(kind), Counter()
    for _ in range(ROUNDS):
        file.write_bytes(mutate(clean, draw))
        try:
            train = load(data, max_pixels=10**6).train
        except HushtuneError:
            outcomes["refused"] += 1
        else:
            assert all(train.image(index).mode == "RGB" for index in range(len(train)))
    assert outcomes["refused"]
