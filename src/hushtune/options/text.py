"""Text files as people save them."""

import codecs
from collections.abc import Iterable

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def find_encoding(chunks: Iterable[bytes]) -> str:
    """Go by the byte-order mark, else by UTF-16's zero bytes, else take UTF-8 if it fits, or Windows-1252."""
    rest = iter(chunks)
    head = next(rest, b"")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        decoder.decode(head)
        for chunk in rest:
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def decode_text(content: bytes) -> str:
    """The text, with every kind of line end as a newline. Raises UnicodeDecodeError."""
    text = content.decode(find_encoding([content]))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").strip("\ufeff\x1a")
