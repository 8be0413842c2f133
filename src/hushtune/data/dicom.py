"""DICOM images, as a viewer shows them. pydicom is an extra."""

import io
import re
from functools import cache
from types import ModuleType
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hushtune.data.columns import header_key
from hushtune.data.faults import BadImage
from hushtune.data.pixels import VOLUME_REMEDY, stretch, window

_FIELDS = ("PatientID", "StudyInstanceUID", "InstitutionName")
# Old files have no preamble, and start at the first tag of group 2 or 8.
_BARE_START = re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00(UL|CS|UI|OB|.\x00\x00\x00)|\x00\x08\x00.(UL|CS)", re.S)


def is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM" or _BARE_START.match(head) is not None


def stated_size(stream: IO[bytes]) -> tuple[int, int]:
    """Width and height by the header, which must describe a single picture."""
    wanted = ["Rows", "Columns", "NumberOfFrames"]
    header = _pydicom().dcmread(stream, force=True, stop_before_pixels=True, specific_tags=wanted)
    if not header.get("Rows") or not header.get("Columns"):
        raise BadImage("it is a DICOM file with no picture, such as a report: leave it out")
    frames = int(header.get("NumberOfFrames") or 1)
    if frames > 1:
        raise BadImage(f"it is a multi-frame DICOM file, with {frames} frames: {VOLUME_REMEDY}")
    return int(header.Columns), int(header.Rows)


def decode(content: bytes, field: str | None) -> tuple[Image.Image, str, dict[str, str]]:
    """The picture, its stored mode, and the header's usual fields along with ``field``."""
    pydicom = _pydicom()
    file = pydicom.dcmread(io.BytesIO(content), force=True)
    values = _samples(file)
    kind = str(file.PhotometricInterpretation)
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(values, file)[..., :3]
        shown = window(colours, 0, 255 if colours.max() <= 255 else 65535)
    elif values.ndim == 3:
        shown = window(values, 0, 2 ** int(file.BitsStored) - 1)
    else:
        shown = _grey(values, file)
        shown = 255 - shown if kind == "MONOCHROME1" else shown
    names = (*_FIELDS, _keywords().get(header_key(field or ""), _FIELDS[0]))
    fields = {name: "" if file[name].is_empty else str(file[name].value) for name in names if name in file}
    return Image.fromarray(shown).convert("RGB"), f"DICOM {kind}", fields


def _pydicom() -> ModuleType:
    try:
        import pydicom
        import pydicom.pixels
    except ImportError as error:
        raise BadImage("it is DICOM, which needs the extra: pip install 'hushtune[dicom]'") from error
    return pydicom


@cache
def _keywords() -> dict[str, str]:
    return {header_key(keyword): keyword for keyword in _pydicom().datadict.keyword_dict if keyword}


def _samples(file: Any) -> NDArray[Any]:
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise BadImage("it is a DICOM header without pixels: export it again, or leave it out")
    uid = _pydicom().uid
    if not file.file_meta.get("TransferSyntaxUID"):
        implicit, little = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = file.file_meta.TransferSyntaxUID
    try:
        values = _pydicom().pixels.pixel_array(file)
    except (RuntimeError, NotImplementedError) as error:
        raise BadImage(
            f"its DICOM compression, {syntax.name}, is damaged or has no decoder: export it uncompressed, or "
            "pip install 'hushtune[dicom]'"
        ) from error
    if values.ndim > (2 if file.SamplesPerPixel == 1 else 3):
        raise BadImage(f"it is a multi-frame DICOM file: {VOLUME_REMEDY}")
    return np.asarray(values)


def _group(file: Any, name: str) -> Any:
    """An enhanced file keeps its rescale and window in functional groups, and others at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(groups) and file.get(groups)[0].get(name):
            return file.get(groups)[0].get(name)[0]
    return file


def _first(holder: Any, name: str) -> float | None:
    if name not in holder or holder[name].is_empty:
        return None
    return float(holder[name].value[0] if holder[name].VM > 1 else holder[name].value)


def _grey(stored: NDArray[Any], file: Any) -> NDArray[np.uint8]:
    """Rescale, then the first window or lookup table: DICOM PS3.3, C.11.1 and C.11.2."""
    pixels = _pydicom().pixels
    scale, view = _group(file, "PixelValueTransformationSequence"), _group(file, "FrameVOILUTSequence")
    slope, intercept = _first(scale, "RescaleSlope") or 1.0, _first(scale, "RescaleIntercept") or 0.0
    if file.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, file)
    else:
        values = stored if (slope, intercept) == (1, 0) else stored * slope + intercept
    centre, width = _first(view, "WindowCenter"), _first(view, "WindowWidth")
    if centre is not None and width is not None and width > 0:
        function = str(view.get("VOILUTFunction") or "LINEAR").upper()
        if function == "SIGMOID":
            return window(np.tanh(2 * (values - centre) / width), -1, 1)
        top = centre + width / 2 - (0 if function == "LINEAR_EXACT" or width <= 1 else 1)
        return window(values, centre - width / 2, top)
    if file.get("VOILUTSequence"):
        bits = int(file.VOILUTSequence[0].LUTDescriptor[2])
        return window(pixels.apply_voi(np.rint(values).astype(np.int64), file), 0, 2**bits - 1)
    return values if values.dtype == np.uint8 and file.BitsStored == 8 else stretch(values)
