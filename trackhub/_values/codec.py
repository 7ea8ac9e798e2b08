"""Rich values as the journal's plain data. The kinds and their fields are a permanent format."""

from __future__ import annotations

from typing import Any

import msgspec

from trackhub._values.audio import Audio, AudioContent
from trackhub._values.base import Content, Value
from trackhub._values.confusion import ConfusionContent, ConfusionMatrix
from trackhub._values.curve import Curve, CurveContent
from trackhub._values.histogram import Histogram, HistogramContent
from trackhub._values.image import Image, ImageContent
from trackhub._values.table import Table, TableContent
from trackhub._values.text import Text, TextContent
from trackhub._values.video import Video, VideoContent

_KINDS: dict[str, tuple[type[Value], type[Content]]] = {
    "image": (Image, ImageContent),
    "histogram": (Histogram, HistogramContent),
    "table": (Table, TableContent),
    "confusion_matrix": (ConfusionMatrix, ConfusionContent),
    "curve": (Curve, CurveContent),
    "text": (Text, TextContent),
    "audio": (Audio, AudioContent),
    "video": (Video, VideoContent),
}
KIND_NAMES = frozenset(_KINDS)


def encode(value: Value) -> dict[str, Any]:
    """Return plain data that msgpack can hold, or raise `ValueError` for a value built from bad input."""
    content = value.__content__()
    for kind, (_, content_type) in _KINDS.items():
        if isinstance(content, content_type):
            data = {"kind": kind, **msgspec.structs.asdict(content)}
            # A table's `images` and `append` are stored only if used. Older journals lack both fields, and an import
            # must find the same table equal to the stored one.
            if images := data.pop("images", None):
                data["images"] = msgspec.to_builtins(list(images), builtin_types=(bytes,))
            if not data.get("append"):
                data.pop("append", None)
            return data
    raise ValueError(f"{type(value).__name__} is no kind of value that trackhub knows. Convert it to one.")


def decode(data: Any) -> Value:
    """Undo `encode`, or raise `ValueError`. The data is validated, as it may be untrusted. Extra fields are ignored."""
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"Unknown kind of value {kind!r:.40}. A newer trackhub may be able to read it.")
    value_type, content_type = _KINDS[kind]
    try:
        return value_type.__from_content__(msgspec.convert(data, content_type, builtin_types=(bytes,)))
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(f"Malformed {kind}: {error}") from None
