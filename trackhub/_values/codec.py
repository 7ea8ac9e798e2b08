"""Rich values as the journal's plain data. The kinds and their fields are a permanent format."""

from __future__ import annotations

from typing import Any

import msgspec

from trackhub._values.audio import Audio
from trackhub._values.base import Value
from trackhub._values.confusion import ConfusionMatrix
from trackhub._values.curve import Curve
from trackhub._values.histogram import Histogram
from trackhub._values.image import Image
from trackhub._values.table import Table
from trackhub._values.text import Text
from trackhub._values.video import Video

_KINDS: dict[str, type[Value]] = {
    "image": Image,
    "histogram": Histogram,
    "table": Table,
    "confusion_matrix": ConfusionMatrix,
    "curve": Curve,
    "text": Text,
    "audio": Audio,
    "video": Video,
}
KIND_NAMES = frozenset(_KINDS)


def encode(value: Value) -> dict[str, Any]:
    """Return plain data that msgpack can hold, or raise `ValueError` for a value built from bad input."""
    content = value.__content__()
    for kind, value_type in _KINDS.items():
        if isinstance(content, value_type.__content_type__):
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
    try:
        return _KINDS[kind].__from_data__(data)
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(f"Malformed {kind}: {error}") from None
