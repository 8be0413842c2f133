"""Small data sets in every layout. An image's colour is its number, so a test can tell which one it got."""

import csv
import gzip
import io
import struct
import zipfile

import numpy as np
from PIL import Image

from hushtune.data import load_data
from hushtune.options.data import DataOptions


def load(data, test=None, class_list=None, **options):
    return load_data(data, DataOptions.build(**options), test, class_list)


def encode(image, kind="PNG", **settings):
    content = io.BytesIO()
    image.save(content, kind, **settings)
    return content.getvalue()


def picture(number):
    return Image.new("RGB", (6, 4), (number, 10, 20))


def png(number):
    return encode(picture(number))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(root, *names):
    for number, name in enumerate(names):
        write(root / name, png(number))
    return root


def seen(images):
    """Each image's number and class."""
    return [(images.image(i).getpixel((0, 0))[0], images.classes[images.labels[i]]) for i in range(len(images))]


def delimited(rows, delimiter=",", newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return text.getvalue()


def zipped(folder, path, prefix="", extra=()):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            archive.writestr(zipfile.ZipInfo(prefix + file.relative_to(folder).as_posix()), file.read_bytes(), 8)
        for name, content in extra:
            archive.writestr(zipfile.ZipInfo(name), content)
    return path


def grey_stack(count, first=0):
    return np.arange(first, first + count, dtype=np.uint8)[:, None, None] * np.ones((1, 5, 7), np.uint8)


def idx(values, shape=None):
    shape = shape or values.shape
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + values.astype(np.uint8).tobytes()


def write_idx(folder, prefix, images, labels, compress=False):
    for name, values in ((f"{prefix}-images-idx3-ubyte", images), (f"{prefix}-labels-idx1-ubyte", labels)):
        content = idx(np.asarray(values))
        write(folder / (name + ".gz" * compress), gzip.compress(content, mtime=0) if compress else content)
    return folder
