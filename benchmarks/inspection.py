"""How ``hushtune inspect`` scales with the number of images, and how quickly it refuses input past a limit.

    python benchmarks/inspection.py [--images 200000] [--only scaling|limits] [--scratch FOLDER]

Every figure is that of a whole ``hushtune`` process, start-up included.
"""

import argparse
import gzip
import io
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 100
# The peak that wait4 reports is at least the parent's size, so a small process stands between.
LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen([sys.executable, "-m", "hushtune", "inspect", "--json", *sys.argv[1:]])
_, status, used = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


@dataclass(frozen=True)
class Measured:
    status: int
    seconds: float
    cpu_seconds: float
    megabytes: float
    out: str
    err: str


def inspect(*arguments: object) -> Measured:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", LAUNCHER, *map(str, arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - began
    out, _, usage = done.stdout.rstrip().rpartition("\n")
    status, cpu_seconds, peak = usage.split()
    megabytes = int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Measured(int(status), seconds, float(cpu_seconds), megabytes, out, done.stderr)


def png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def small_png() -> bytes:
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(content, "PNG")
    return content.getvalue()


def add_images(folder: Path, numbers: range) -> None:
    """One 32-pixel PNG is encoded, and a comment makes each copy a different file."""
    content = small_png()
    for label in range(CLASSES):
        (folder / f"class-{label}").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        with open(f"{folder}/class-{number % CLASSES}/{number}.png", "wb") as file:
            file.write(content[:-12] + png_chunk(b"tEXt", b"Comment\0%d" % number) + content[-12:])


def scaling(scratch: Path, images: int) -> None:
    print("| images | seconds | CPU seconds | times the first row | peak memory, MB |\n|---|---|---|---|---|")
    first, made = None, 0
    for count in (images // 10, images):
        add_images(scratch / "folders", range(made, count))
        made, run = count, inspect(scratch / "folders")
        if run.status or json.loads(run.out)["images"] != count:
            sys.exit(f"inspect didn't count {count} images: {run.err}")
        first = first or run
        print(
            f"| {count:,} | {run.seconds:.1f} | {run.cpu_seconds:.1f} | {run.seconds / first.seconds:.1f} "
            f"| {run.megabytes:.0f} |",
            flush=True,
        )


def with_image(folder: Path, name: str, content: bytes, size: int | None = None) -> Path:
    add_images(folder, range(2))
    (folder / "class-0" / name).write_bytes(content)
    if size:
        os.truncate(folder / "class-0" / name, size)
    return folder


def past_limits(scratch: Path) -> Iterator[tuple[str, list[object], str]]:
    """Each case, its arguments, and the words that its refusal must hold."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 20_000, 1, 0, 0, 0, 0))
    bomb = b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(bytes(2501 * 20_000), 1))
    yield "PNG of 400 million pixels", [with_image(scratch / "png", "x.png", bomb)], "--max-pixels"

    bitmap = b"BM" + struct.pack("<IIIIiiHH", 0, 0, 54, 40, 16_000, 16_000, 1, 24)
    yield "BMP file of 768 MB", [with_image(scratch / "bmp", "x.bmp", bitmap, 768_000_054)], "--max-pixels"

    (scratch / "rows.csv").write_text("path,label,patient\n" + "images/00000001.png,benign,P000001\n" * 3_000_000)
    yield "manifest of 3 million rows", [scratch / "rows.csv"], "--max-rows"

    np.savez(scratch / "classes.npz", images=np.zeros((30_000, 8, 8), np.uint8), labels=np.arange(30_000))
    yield ".npz with 30,000 classes", [scratch / "classes.npz"], "--max-classes"

    (scratch / "classes.csv").write_text("path,label\n" + "".join(f"{n}.png,{n}\n" for n in range(100_000)))
    yield "manifest with 100,000 classes", [scratch / "classes.csv"], "--max-classes"

    with zipfile.ZipFile(scratch / "large.zip", "w") as archive:
        archive.writestr("cat/a.png", small_png())
        archive.filelist[0].file_size = 10**12
    yield "zip that claims 1 TB", [scratch / "large.zip"], "--max-archive-gb"

    (scratch / "idx").mkdir()
    for name, shape in (("images-idx3", (10**6, 1000, 1000)), ("labels-idx1", (10**6,))):
        content = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + bytes(10**6)
        (scratch / f"idx/train-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    yield "IDX header that claims 1 TB", [scratch / "idx"], "more than the file holds"


def limits(scratch: Path) -> None:
    add_images(scratch / "tiny", range(2))
    baseline = inspect(scratch / "tiny")
    print("| input | seconds | CPU seconds | extra memory, MB |\n|---|---|---|---|")
    print(f"| two good images, for comparison | {baseline.seconds:.2f} | {baseline.cpu_seconds:.2f} | 0 |")
    for name, arguments, words in past_limits(scratch):
        run = inspect(*arguments)
        if words not in run.out + run.err:
            sys.exit(f"The {name} was not refused with {words!r}: {run.err}")
        extra = max(0, run.megabytes - baseline.megabytes)
        print(f"| {name} | {run.seconds:.2f} | {run.cpu_seconds:.2f} | {extra:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=200_000, help="the larger of the two sizes")
    parser.add_argument("--only", choices=["scaling", "limits"])
    parser.add_argument("--scratch", help="where to build the files, about 1 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        if arguments.only != "limits":
            scaling(Path(scratch), arguments.images)
            print()
        if arguments.only != "scaling":
            limits(Path(scratch))


if __name__ == "__main__":
    main()
