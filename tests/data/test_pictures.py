import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support.datafiles import encode, picture, write

from hushtune import HushtuneError, read_image
from hushtune.data import to_rgb
from hushtune.data.pixels import array_to_rgb

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
RAMP = np.array([[0, 51, 102], [153, 204, 255]], dtype=np.uint8)


@pytest.fixture
def read(tmp_path):
    def decode(content, name="image"):
        image = read_image(write(tmp_path / name, content))
        assert image.mode == "RGB"
        return np.asarray(image)

    return decode


def raw_png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def raw_tiff(values, photometric=1):
    body, kind = values.tobytes(), {"u": 1, "i": 2, "f": 3}[values.dtype.kind]
    tags = {256: values.shape[1], 257: values.shape[0], 258: 8 * values.itemsize, 259: 1, 262: photometric}
    tags |= {273: 8, 277: 1, 278: values.shape[0], 279: len(body), 339: kind}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM"])
def test_the_content_decides_and_not_the_name(read, kind):
    assert np.array_equal(read(encode(Image.fromarray(COLOURS), kind, lossless=True), "x.JPG"), COLOURS)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "store"),
    {
        2: np.fliplr,
        3: lambda a: np.rot90(a, 2),
        4: np.flipud,
        5: lambda a: a.swapaxes(0, 1),
        6: np.rot90,
        7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
        8: lambda a: np.rot90(a, -1),
    }.items(),
)
def test_exif_orientation_is_applied_exactly_once(tmp_path, kind, orientation, store):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write(tmp_path / "x", encode(Image.fromarray(store(COLOURS)), kind, exif=exif, lossless=True))
    with Image.open(path) as opened:
        for image in (read_image(path), to_rgb(read_image(path)), to_rgb(opened), to_rgb(to_rgb(opened))):
            assert np.array_equal(image, COLOURS)


def test_cmyk_becomes_its_rgb_colour(read):
    red = read(encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100))
    assert np.abs(red.astype(int) - (255, 0, 0)).max() <= 2


def test_a_drawing_on_a_clear_background_stays_visible(read):
    drawing = np.zeros((1, 3, 4), np.uint8)
    drawing[0, :, 3] = 0, 128, 255
    assert read(encode(Image.fromarray(drawing)))[0, :, 0].tolist() == [255, 127, 0]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize(("low", "step"), [(0, 257), (0, 16), (30_000, 2)])
def test_deep_grey_keeps_its_contrast(read, kind, low, step):
    image = Image.fromarray(RAMP.astype(np.uint16) * step + low)
    assert np.array_equal(read(encode(image, kind))[..., 1], RAMP)
    assert np.array_equal(np.asarray(to_rgb(image))[..., 1], RAMP)


def test_grey_that_fills_sixteen_bits_is_only_scaled_and_flat_grey_keeps_its_level(read):
    assert read(encode(Image.fromarray(np.array([[10, 240]], np.uint16) * 257)))[0, :, 0].tolist() == [10, 240]
    assert (read(encode(Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)))) == 100).all()


def test_twelve_bit_colour_in_a_sixteen_bit_png_does_not_turn_black(read):
    colours = np.dstack([RAMP, RAMP[::-1], 255 - RAMP])
    rows = [row.tobytes() for row in (colours.astype(np.uint16) * 16).astype(">u2")]
    assert np.array_equal(read(raw_png(3, 2, 16, 2, rows)), colours)


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [("i1", -128, 1), ("<i2", -1024, 8), ("<i4", -(10**6), 10**4), ("<u4", 10**9, 10**7), ("<f4", -0.001, 1e-5)],
)
def test_signed_and_floating_point_tiff(read, dtype, low, step):
    values = (RAMP.astype(float) * step + low).astype(dtype)
    assert np.array_equal(read(raw_tiff(values))[..., 0], RAMP)


def test_tiff_polarity_and_values_that_are_not_finite(read):
    assert np.array_equal(read(raw_tiff(RAMP.astype("<u2") * 4, photometric=0))[..., 0], 255 - RAMP)
    assert read(raw_tiff(np.array([[np.nan, 1, 6, np.inf]], "<f4")))[0, :, 0].tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG"])
def test_several_frames_get_a_remedy(read, kind):
    with pytest.raises(HushtuneError, match=r"several frames.*single images"):
        read(encode(picture(0), kind, save_all=True, append_images=[picture(200)]))


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_a_preview_is_not_a_frame(read, kind):
    assert read(encode(picture(0), kind, save_all=True, append_images=[picture(9).resize((3, 2))])).shape == (4, 6, 3)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (bytes(344) + b"n+1\0", "volume"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (encode(Image.fromarray(COLOURS))[:-60], "cut short"),
        (raw_png(13_000, 13_000, 8, 0, [b""]), "--max-pixels"),
        (raw_png(90_000, 90_000, 8, 0, [b""]), "--max-pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_file_is_named_with_its_cause(read, content, reason):
    with pytest.raises(HushtuneError, match=f"scan.png.*{reason}"):
        read(content, "scan.png")


def test_a_huge_file_is_refused_by_its_header(tmp_path):
    path = write(tmp_path / "padded.png", encode(picture(0)))
    with path.open("r+b") as file:
        file.truncate(1 << 30)
    with pytest.raises(HushtuneError, match="far too many for 6 × 4 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    "store",
    [
        lambda a: a.transpose(2, 0, 1),
        lambda a: a / 255,
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.int64),
        lambda a: np.dstack([a, np.full(a.shape[:2], 255, np.uint8)]),
    ],
)
def test_arrays_in_the_usual_ranges_are_not_stretched(store):
    dull = COLOURS // 2 + 40
    assert np.array_equal(array_to_rgb(store(dull)), dull)


def test_png_suite_matches_its_references(shared_data):
    suite = shared_data / "formats/pngsuite"
    files = sorted((suite / "png").glob("*.png"))
    assert len(files) > 150
    for file in files:
        eight_bit = suite / f"json/{file.stem}_to8.json"
        reference = eight_bit if eight_bit.exists() else suite / f"json/{file.stem}.json"
        got = np.asarray(read_image(file))
        rgba = np.array(json.loads(reference.read_text()), float).reshape(*got.shape[:2], 4)
        rgba /= 257 if file.stem.endswith("16") and not eight_bit.exists() else 1
        over_white = rgba[..., :3] * rgba[..., 3:] / 255 + 255 - rgba[..., 3:]
        assert np.abs(got - over_white).max() < 1.01, file.name


def test_sample_photographs_and_scans_match_their_references(shared_data):
    def values(name):
        return np.asarray(read_image(shared_data / "formats" / name), dtype=np.int16)

    level = values("exif/Landscape_1.jpg")
    for orientation in range(9):
        assert np.abs(values(f"exif/Landscape_{orientation}.jpg") - level).mean() < 4
    assert np.abs(values("pillow/pil_sample_cmyk.jpg") - values("pillow/pil_sample_rgb.jpg")).mean() < 5
    for name in ("RGB", "RGBa"):
        assert np.array_equal(values(f"pillow/tiff_16bit_{name}.tiff"), values(f"pillow/tiff_16bit_{name}_target.png"))
    with Image.open(shared_data / "formats/pillow/16bit.cropped.tif") as stored:
        expected = (np.asarray(stored, dtype=float) - 291) * 255 / (694 - 291)
    for name in ("cropped", "deflate", "MM.cropped", "MM.deflate"):
        assert np.abs(values(f"pillow/16bit.{name}.tif")[..., 0] - expected).max() <= 0.51
