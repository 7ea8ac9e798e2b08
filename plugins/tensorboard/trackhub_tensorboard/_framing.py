"""The framing of records in an event file.

TensorBoard's own writer computes checksums byte by byte in Python, which takes seconds for a large image.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

HEAD, TAIL = 12, 4

_ONES = 0xFFFFFFFF
_LANE = 512
_LANES_AT_ONCE = 4096


def _table_entry(state: int) -> int:
    for _ in range(8):
        state = (state >> 1) ^ (0x82F63B78 if state & 1 else 0)
    return state


_TABLE = [_table_entry(byte) for byte in range(256)]


def framed(events: Iterable[Any]) -> bytes:
    parts = []
    for event in events:
        body = event.SerializeToString()
        length = struct.pack("<Q", len(body))
        parts += [length, _checksum(length), body, _checksum(body)]
    return b"".join(parts)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as the format demands."""
    state, done = _through_lanes(data) if len(data) > 100 * _LANE else (_ONES, 0)
    for byte in data[done:]:
        state = _TABLE[(state ^ byte) & 255] ^ (state >> 8)
    crc = state ^ _ONES
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & _ONES)


def _through_lanes(data: bytes) -> tuple[int, int]:
    """Return the state after the whole lanes in `data`, and their length.

    A CRC is linear, so lanes are summed side by side from zero, and then chained: the state after a lane is
    its own sum, plus what a lane of zeros would make of each byte of the state before it.
    """
    lanes = np.frombuffer(data, np.uint8, len(data) // _LANE * _LANE).reshape(-1, _LANE)
    single_bytes = [byte << shift for shift in (0, 8, 16, 24) for byte in range(256)]
    carried = _advance(single_bytes, np.zeros((1024, _LANE), np.uint8))
    state = _ONES
    for start in range(0, len(lanes), _LANES_AT_ONCE):
        some = lanes[start : start + _LANES_AT_ONCE]
        for own in _advance([0] * len(some), some):
            low = carried[state & 255] ^ carried[256 + (state >> 8 & 255)]
            state = own ^ low ^ carried[512 + (state >> 16 & 255)] ^ carried[768 + (state >> 24)]
    return state, lanes.size


def _advance(initial: list[int], lanes: Any) -> list[int]:
    table, states = np.array(_TABLE, np.uint32), np.array(initial, np.uint32)
    for column in np.ascontiguousarray(lanes.T):
        states = table.take(states.astype(np.uint8) ^ column) ^ (states >> 8)
    return list(states.tolist())
