"""The framing of records in an event file.

TensorBoard's own writer computes checksums byte by byte in Python, which takes seconds for a large image.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

import google_crc32c

HEAD, TAIL = 12, 4


def framed(events: Iterable[Any]) -> bytes:
    parts = []
    for event in events:
        body = event.SerializeToString()
        length = struct.pack("<Q", len(body))
        parts += [length, _checksum(length), body, _checksum(body)]
    return b"".join(parts)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as the format demands."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
