"""The page of ``hushtune inspect``, with its contact sheet."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from hushtune.reporting.page import write_page


def write_inspection(
    path: Path, summary: Mapping[str, Any], sheet: Mapping[str, Sequence[tuple[str, Image.Image]]], size: int
) -> None:
    """``sheet`` holds named pictures by class, as a model with inputs of ``size`` pixels sees them."""
    shown = {label: [(name, _data_uri(picture)) for name, picture in row] for label, row in sheet.items()}
    write_page(path, "inspection.html", summary=summary, sheet=shown, size=size)
    path.chmod(0o600)  # It holds the images themselves, and no private folder guards it.


def _data_uri(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
