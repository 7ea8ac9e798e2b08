"""What an event means, whether it comes from a file or from a live writer.

A captured script may have tensorboardX alone, so TensorBoard is imported only for what needs it.
"""

from __future__ import annotations

import importlib
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from trackhub import Audio, Curve, Histogram, Image, Table, Text, Video
from trackhub.sources import Damage, End, Item, LeftOut, Params, Values
from trackhub_tensorboard import _sdk

_MOST_BINS = 512
_MOST_TENSOR_ITEMS = 1_000_000
# Values of the format's enums: DT_STRING; DT_FLOAT, DT_DOUBLE, DT_INT32 and DT_INT64; STATUS_FAILURE.
_STRINGS = 7
_NUMBERS = {1: ("f", "float_val"), 2: ("d", "double_val"), 3: ("i", "int_val"), 9: ("q", "int64_val")}
_FAILURE = 2
_OTHER_EVENTS = {
    "graph_def": "graphs",
    "meta_graph_def": "graphs",
    "tagged_run_metadata": "profiles",
    "log_message": "log messages",
}
_OTHER_PLUGINS = {"mesh": "meshes", "custom_scalars": "dashboard layouts"}


class Decoder:
    """Decodes the events of one writer. `rename` gives a tag its name in the run, and `place` is for messages."""

    def __init__(self, place: object, rename: Callable[[str], str] = str) -> None:
        self._place = place
        self._rename = rename
        self._names: dict[str, str] = {}
        self._plugins: dict[str, str] = {}

    def decode(self, event: Any) -> list[Item]:
        items: list[Item] = []
        values: dict[str, Any] = {}
        for value in event.summary.value:
            tag = value.tag or value.node_name
            name = self._names.get(tag) or self._names.setdefault(tag, self._rename(tag))
            if name in values:
                items.append(Values(event.step, event.wall_time, values))
                values = {}
            if value.HasField("simple_value"):
                values[name] = value.simple_value
                continue
            try:
                for item in self._other(value, tag, name, event):
                    if isinstance(item, dict):
                        values |= item
                    else:
                        items.append(item)
            except (ValueError, TypeError, LookupError, ArithmeticError, DecodeError) as error:
                items.append(Damage(f"{self._place}: {tag!r} at step {event.step} cannot be read ({error})."))
        if values:
            items.append(Values(event.step, event.wall_time, values))
        elif kind := _OTHER_EVENTS.get(event.WhichOneof("what")):
            items.append(LeftOut(kind))
        return items

    def _other(self, value: Any, tag: str, name: str, event: Any) -> Iterator[Item | dict[str, Any]]:
        # TensorFlow 1 names the plugin only with a tag's first value.
        if plugin := value.metadata.plugin_data.plugin_name:
            self._plugins[tag] = plugin
        plugin, kind, tensor = self._plugins.get(tag, ""), value.WhichOneof("value"), value.tensor
        if plugin == "hparams":
            yield from _session(value.metadata.plugin_data.content, event)
        elif kind == "histo":
            histo = value.histo
            yield _histogram(name, list(histo.bucket), list(histo.bucket_limit), histo.min, histo.max)
        elif kind == "image":
            yield from _pictures(name, [value.image.encoded_image_string])
        elif kind == "audio":
            yield {name: Audio(value.audio.encoded_audio_string)}
        elif kind != "tensor":
            yield LeftOut("values of an unknown kind")
        elif plugin in ("scalars", "") and tensor.dtype != _STRINGS and _count(tensor) == 1:
            yield {name: _numbers(tensor)[0]}
        elif plugin == "histograms":
            # Each bin has its lower edge, its upper edge and its count.
            bins = _numbers(tensor)
            low, high = (bins[0], bins[-2]) if bins else (0, 0)
            yield _histogram(name, bins[2::3], bins[1::3], low, high)
        elif plugin == "images":
            yield from _pictures(name, tensor.string_val[2:])
        elif plugin == "audio":
            yield from ({each: Audio(clip)} for each, clip in _numbered(name, tensor.string_val[::2]))
        elif plugin == "text":
            yield {name.removesuffix("/text_summary") or name: _text(tensor)}
        elif plugin == "pr_curves":
            numbers, width = _numbers(tensor), tensor.tensor_shape.dim[1].size
            precision, recall = (numbers[row * width : (row + 1) * width][::-1] for row in (4, 5))
            yield {name: Curve(recall, precision, x_label="recall", y_label="precision")}
        else:
            yield LeftOut("graphs" if plugin.startswith("graph") else _OTHER_PLUGINS.get(plugin, "tensors"))


def _count(tensor: Any) -> int:
    return math.prod(int(dimension.size) for dimension in tensor.tensor_shape.dim)


def _numbers(tensor: Any) -> list[Any]:
    count = _count(tensor)
    # A tensor can state any shape and hold one value, which is then repeated.
    if not 0 <= count <= _MOST_TENSOR_ITEMS:
        raise ValueError(f"its tensor has more than {_MOST_TENSOR_ITEMS:,} items")
    if tensor.dtype in _NUMBERS:
        code, field = _NUMBERS[tensor.dtype]
        if len(tensor.tensor_content) == count * struct.calcsize(code):
            return list(struct.unpack(f"<{count}{code}", tensor.tensor_content))
        if len(listed := getattr(tensor, field)) == count:
            return list(listed)
    return _sdk.tensor_values(tensor)


def _session(content: bytes, event: Any) -> Iterator[Item]:
    is_x = event.DESCRIPTOR.file.package == "tensorboardX"
    module = (
        "tensorboardX.proto.plugin_hparams_pb2" if is_x else "tensorboard.plugins.hparams.plugin_data_pb2"
    )
    data = importlib.import_module(module).HParamsPluginData.FromString(content)
    if hparams := data.session_start_info.hparams:
        yield Params({name: _param(hparams[name]) for name in sorted(hparams)})
    if data.session_end_info.status == _FAILURE:
        yield End("failed", event.wall_time)


def _param(value: Any) -> Any:
    kind = value.WhichOneof("kind")
    if kind == "number_value":
        # The format has floats only, and a batch size of 32.0 would not line up with other runs.
        number = value.number_value
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return getattr(value, kind) if kind in ("string_value", "bool_value") else None


def _histogram(
    name: str, counts: list[float], limits: list[float], low: float, high: float
) -> LeftOut | dict[str, Any]:
    """`limits` has each bin's upper edge. The outer bins can reach far beyond the data, or have no width."""
    filled = [index for index, count in enumerate(counts) if count]
    if not filled or not math.isfinite(high - low):
        return LeftOut("histograms without finite values")
    if low >= high:
        margin = max(0.5, abs(low) * 1e-6)
        return {name: Histogram.from_counts([sum(counts)], [low - margin, low + margin])}
    together = math.ceil((filled[-1] + 1 - filled[0]) / _MOST_BINS)
    edges, merged = [low], [0.0]
    for position, index in enumerate(range(filled[0], filled[-1] + 1), 1):
        merged[-1] += counts[index]
        if index < filled[-1] and not position % together and edges[-1] < limits[index] < high:
            edges.append(limits[index])
            merged.append(0.0)
    return {name: Histogram.from_counts(merged, [*edges, high])}


def _numbered(name: str, parts: Sequence[bytes]) -> list[tuple[str, bytes]]:
    return [(f"{name}/{index}" if len(parts) > 1 else name, part) for index, part in enumerate(parts)]


def _pictures(name: str, pictures: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    for each, data in _numbered(name, pictures):
        # add_video() writes a GIF in the place of an image.
        yield {each: Video(data) if data.startswith(b"GIF8") else Image(data)}


def _text(tensor: Any) -> Text | Table:
    cells = [cell.decode(errors="replace") for cell in tensor.string_val]
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if len(shape) == 2 and 1 < len(cells) == math.prod(shape):
        rows = [cells[start : start + shape[1]] for start in range(0, len(cells), shape[1])]
        return Table(rows, columns=[str(index) for index in range(shape[1])])
    return Text("\n".join(cells))
