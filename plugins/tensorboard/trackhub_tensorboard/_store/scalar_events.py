"""Rows of scalars as serialised events. Building them with protobuf would be most of the worker's time."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event


class ScalarEvent(NamedTuple):
    """As much of an `Event` as writing one takes."""

    wall_time: float
    step: int
    first_tag: str
    body: bytes

    def SerializeToString(self) -> bytes:
        return self.body


class Layout:
    """Events with the same tags differ only in time, step and the last four bytes of each value."""

    def __init__(self, tags: Sequence[str]) -> None:
        event = Event()
        sizes = [event.summary.value.add(tag=tag, simple_value=0).ByteSize() for tag in tags]
        # A value is preceded by a byte for its field, and its size in digits of seven bits.
        sizes = [1 + (size.bit_length() + 6) // 7 + size for size in sizes]
        data = event.SerializeToString()
        sizes[0] += len(data) - sum(sizes)
        shape = struct.Struct("<" + "".join(f"{size - 4}sf" for size in sizes))
        self._pack = shape.pack
        self._parts: list[Any] = list(shape.unpack(data))
        self._first_tag = tags[0]

    def event(self, time: float, step: int, values: Iterable[float]) -> ScalarEvent:
        # An array rounds what is too large for float32 to infinity, where struct would raise.
        self._parts[1::2] = array("f", values)
        body = Event(wall_time=time, step=step).SerializeToString() + self._pack(*self._parts)
        return ScalarEvent(time, step, self._first_tag, body)
