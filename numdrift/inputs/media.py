"""Images, sound and video beside the texts. The reference takes only text, so they must not pass unnoticed."""

from __future__ import annotations

import itertools
import numbers
import re
from typing import Any

from numdrift.inputs.names import MEDIA_NAME
from numdrift.inputs.tables.cells import as_number, is_blank, is_placeholder, key_of

MEDIA_STRING = re.compile(
    r"data:(image|audio|video)/|iVBORw0KGgo|/9j/4"  # the last two are PNG and JPEG in base64
    r"|\S{1,2000}\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|avi|mkv|webm)(\?\S*)?\Z",
    re.IGNORECASE,
)
MEDIA_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")


def is_media_name(name: Any) -> bool:
    return bool(MEDIA_NAME.fullmatch(key_of(name)))


def holds_media(name: Any, cell: Any) -> bool:
    """By the field's name, or by what it holds at any depth, as the content parts of a message."""
    if isinstance(cell, dict):
        is_named = (bool(cell) and is_media_name(name)) or is_media_name(cell.get("type", ""))
        return is_named or any(itertools.starmap(holds_media, cell.items()))
    if isinstance(cell, (list, tuple)):
        if cell and isinstance(cell[0], numbers.Number):  # pixels or samples, unless they are a vector
            return is_media_name(name)
        return any(holds_media(name, item) for item in cell)
    if is_blank(cell) or isinstance(cell, numbers.Number):
        return False
    if isinstance(cell, str):
        says_none = is_placeholder(cell) or as_number(cell) is not None or key_of(cell) in ("[]", "true", "false")
        return bool(MEDIA_STRING.match(cell)) or (is_media_name(name) and not says_none)
    return is_media_name(name) or (isinstance(cell, bytes) and cell.startswith(MEDIA_BYTES))
