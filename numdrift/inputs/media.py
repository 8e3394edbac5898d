"""Images, sound and video beside the texts. The reference takes only text, so they must not pass unnoticed."""

from __future__ import annotations

import numbers
import re
from typing import Any

from numdrift.inputs.names import MEDIA_NAME
from numdrift.inputs.tables.cells import is_blank, key_of

MEDIA_SUFFIX = r"\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|avi|mkv|webm)"
MEDIA_STRING = re.compile(
    r"data:(image|audio|video)/|iVBORw0KGgo|/9j/4"  # the last two are PNG and JPEG in base64
    rf"|\S{{1,2000}}{MEDIA_SUFFIX}(\?\S*)?\Z",
    re.IGNORECASE,
)
# These may stand for anything, so they count only under a name of media.
FILE_OR_DATA = re.compile(
    rf".{{1,2000}}{MEDIA_SUFFIX}|[\w-]+\.[a-z][a-z\d]{{1,4}}"  # a file's name
    r"|\w+://\S+|data:\S+"
    r"|(?![a-z]+/[a-z]+\Z)(?=.*[a-z])[\w.~:-]*[/\\][\w.~:/\\-]+"  # a path, unlike `yes/no` and `3/4`
    r"|[a-z\d+/_-]{64,}={0,2}"  # base64
    r"|(\[+\s*[-\d'\"{]|\{['\"]|b['\"])(?s:.*)[]}'\"]",  # an array, a record or bytes, printed into a cell
    re.IGNORECASE | re.ASCII,
)
MEDIA_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")


def is_media_name(name: Any) -> bool:
    return bool(MEDIA_NAME.fullmatch(key_of(name)))


def holds_media(name: Any, cell: Any) -> bool:
    """By what the field holds, at any depth. Its name alone is not enough: `speech` and `has_image` hold words."""
    if is_blank(cell) or isinstance(cell, numbers.Number):
        return False
    if isinstance(cell, str):
        return bool(MEDIA_STRING.match(cell) or (is_media_name(name) and FILE_OR_DATA.fullmatch(cell)))
    if isinstance(cell, dict):
        inherits = is_media_name(name)
        return any(holds_media(name if inherits else own, value) for own, value in cell.items())
    if isinstance(cell, (list, tuple)):
        if is_media_name(name):
            return any(map(_is_filled, cell))
        is_vector = bool(cell) and isinstance(cell[0], numbers.Number)
        return not is_vector and any(_is_media_part(item) or holds_media(name, item) for item in cell)
    return is_media_name(name) or (isinstance(cell, bytes) and cell.startswith(MEDIA_BYTES))


def _is_filled(item: Any) -> bool:
    return any(map(_is_filled, item)) if isinstance(item, (list, tuple)) else not is_blank(item)


def _is_media_part(item: Any) -> bool:
    """Of a message's content, where the image itself may be given elsewhere."""
    return isinstance(item, dict) and is_media_name(item.get("type", ""))
