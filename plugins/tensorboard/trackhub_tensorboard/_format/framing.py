"""The framing of records in an event file.

TensorBoard's own writer computes checksums byte by byte in Python, which takes seconds for a large image.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

from trackhub_tensorboard._format.records import checksums

_checksum = checksums()


def framed(events: Iterable[Any]) -> bytes:
    parts = []
    for event in events:
        body = event.SerializeToString()
        length = struct.pack("<Q", len(body))
        parts += [length, struct.pack("<I", _checksum(length)), body, struct.pack("<I", _checksum(body))]
    return b"".join(parts)
