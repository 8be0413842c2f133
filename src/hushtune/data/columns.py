"""Match names as people type them: column headers, labels and unit ids."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from hushtune.data.faults import printable, quoted
from hushtune.data.imageset import ImageSet
from hushtune.errors import DataError

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\u200e\u200f\u00ad\x1a\0"))
_WHOLE = re.compile(r"(-?[0-9]+)[.,]0{1,2}")


def tidy(text: str) -> str:
    """Text without outer spaces or invisible marks, in one Unicode form."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return unicodedata.normalize("NFC", printable(text).translate(_INVISIBLE)).strip()


def cell_text(value: Any) -> str:
    """A typed cell as the text that a CSV file would hold. A missing value is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def label_key(label: str) -> str:
    """Equal for labels that differ in case, spacing or Unicode form, or as 7 and 7.0 do."""
    key = " ".join(unicodedata.normalize("NFC", tidy(label).casefold()).split())
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def unit_key(unit: str) -> str:
    """Looser than ``label_key``: joining two people keeps the guarantee, and splitting one breaks it."""
    key = label_key(unicodedata.normalize("NFKC", unit)).removeprefix("'")
    return (key.lstrip("0") or "0") if key.isdigit() else key


def header_key(name: str) -> str:
    """Equal for 'Patient ID', 'patient_id' and 'PatientID'."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def match_column(names: Iterable[str], wanted: str) -> str | None:
    close = [name for name in names if header_key(name) == header_key(wanted)]
    if wanted in close:
        return wanted
    if len(close) > 1:
        raise DataError(f"{wanted!r} could mean any of the columns {quoted(close)}. Spell it exactly.")
    return close[0] if close else None


def no_such_column(names: Iterable[str], wanted: str) -> DataError:
    have = quoted(names, 30)
    return DataError(
        f"The data has no column {wanted!r}. "
        + (f"Choose one of {have}." if have else "Give a manifest with the columns path, label and that one.")
    )


def find_column(images: ImageSet, name: str) -> str:
    """The key of ``images.columns`` that a user means by ``name``."""
    found = match_column(images.columns, name)
    if found is None:
        raise no_such_column(images.columns, name)
    return found
