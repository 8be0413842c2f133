"""Text files as people save them."""

import charset_normalizer

_NARROW, _WIDE = ["ascii", "utf_8", "cp1252"], ["utf_32", "utf_16", "utf_16_le", "utf_16_be"]


def find_encoding(content: bytes) -> str:
    """Left to its own ranking, the library takes some valid UTF-8 for Windows-1252, and short lists for UTF-16."""
    allowed = _WIDE if b"\0" in content else _NARROW
    matches = charset_normalizer.from_bytes(content, cp_isolation=allowed, threshold=10, preemptive_behaviour=False)
    return min(matches, key=lambda match: match.encoding == "cp1252").encoding if matches else "utf_8"


def decode_text(content: bytes) -> str:
    """The text, with every kind of line end as a newline. Raises UnicodeDecodeError."""
    text = content.decode(find_encoding(content))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").strip("\ufeff\x1a")
