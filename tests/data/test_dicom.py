import sys
from pathlib import Path

import numpy as np
import pytest
from support.datafiles import load, write

from hushtune import HushtuneError, read_image

pydicom = pytest.importorskip("pydicom")
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_dicom(path, values, kind="MONOCHROME2", **fields):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(np.array(values, np.int16), kind, 16)
    file.update(fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 108, 116, 133, 255]),
        # Hounsfield units -1024, -160, -96, 40 and 1016, in a window from -160 to 239.
        ({"RescaleIntercept": -1024, "WindowCenter": [40, 0], "WindowWidth": [400, 9]}, [0, 0, 41, 128, 255]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [255, 147, 139, 122, 0]),
        ({"WindowCenter": 928, "WindowWidth": 256, "VOILUTFunction": "SIGMOID"}, [0, 69, 128, 228, 255]),
    ],
)
def test_rescale_window_and_polarity(tmp_path, fields, expected):
    stored = [[0, 864, 928, 1064, 2040]]
    usual = np.asarray(read_image(write_dicom(tmp_path / "a.dcm", stored, **fields)))
    inverted = np.asarray(read_image(write_dicom(tmp_path / "b.dcm", stored, "MONOCHROME1", **fields)))
    assert usual[0, :, 0].tolist() == expected
    assert np.array_equal(inverted, 255 - usual)


def reference(file):
    """By pydicom's own transforms."""
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(values, file) / 257
    if values.ndim == 3:
        return values / (2**file.BitsStored - 1) * 255
    values = pydicom.pixels.apply_modality_lut(values, file).astype(float)
    low, high = values.min(), values.max()
    if "WindowCenter" in file:
        values = pydicom.pixels.apply_windowing(values, file)
        low, high = pydicom.pixels.apply_windowing(np.array([-1e9, 1e9]), file)
    elif file.BitsStored == 8 or (low >= 0 and high <= 65535 and high - low > 0.75 * 65535):
        low, high = 0, 2**file.BitsStored - 1
    return np.dstack([(values - low) / (high - low) * 255] * 3)


def test_every_sample_that_pydicom_can_decode_matches_it():
    compared = 0
    for path in sorted(SAMPLES.glob("*.dcm")):
        try:
            file = pydicom.dcmread(path, force=True)
            single = int(file.get("NumberOfFrames") or 1) == 1 and file.pixel_array.size
        except Exception:
            single = False
        if single:
            assert np.abs(np.asarray(read_image(path)) - reference(file)).max() <= 1, path.name
            compared += 1
        else:
            with pytest.raises(HushtuneError, match=path.stem.replace("+", ".")):
                read_image(path)
    assert compared >= 40


def test_several_frames_get_a_remedy(tmp_path):
    with pytest.raises(HushtuneError, match=r"3 frames.*single images"):
        read_image(write_dicom(tmp_path / "cine.dcm", np.zeros((3, 2, 2))))


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    path = write_dicom(tmp_path / "a.dcm", [[1, 2]])
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(HushtuneError, match=r"hushtune\[dicom\]"):
        read_image(path)


@pytest.fixture
def scans(tmp_path):
    for number, (name, patient) in enumerate([("a/IM01", "P1"), ("a/1.2.840.7", "P2"), ("b/x.dcm", "P1")]):
        write_dicom(tmp_path / name, [[0, number + 1]], PatientID=patient, AccessionNumber=str(number // 2))
    write(tmp_path / "a/README", "not a scan")
    return tmp_path


def test_units_come_from_the_headers(scans, capsys):
    assert load(scans, unit="PatientID").train.columns["PatientID"] == ["P2", "P1", "P1"]
    assert load(scans, unit="accession number").train.units.tolist() == [0, 0, 1]
    assert "Warning" not in capsys.readouterr().err
    load(scans)
    assert "--unit PatientID" in capsys.readouterr().err


def test_a_scan_without_the_unit_is_refused(scans):
    write_dicom(scans / "b/blank.dcm", [[0, 9]], PatientID="")
    with pytest.raises(HushtuneError, match=r"(?s)'PatientID', is empty.*blank\.dcm"):
        load(scans, unit="PatientID")
