"""Checking a PNG or JPEG file without decoding it, since it is stored as it is."""

from __future__ import annotations

import struct
from typing import Literal

Format = Literal["png", "jpeg"]

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def identify(data: bytes) -> tuple[Format, int, int] | None:
    """Return the format, width and height of a PNG or JPEG file, or None for other data."""
    if data.startswith(_PNG):
        if data[12:16] != b"IHDR" or data.rfind(b"IEND") < 33:
            raise ValueError("its PNG data is cut short. Log the file once it is written and closed.")
        width, height = struct.unpack_from(">II", data, 16)
        return "png", width, height
    if data.startswith(b"\xff\xd8\xff"):
        at = 2
        while at + 9 <= len(data) and data[at] == 0xFF:
            if data[at + 1] in _JPEG_FRAMES and data.rfind(b"\xff\xd9") > at:
                height, width = struct.unpack_from(">HH", data, at + 5)
                return "jpeg", width, height
            at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        raise ValueError("its JPEG data is cut short. Log the file once it is written and closed.")
    return None
