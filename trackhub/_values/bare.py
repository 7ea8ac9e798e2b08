"""Pictures and lists of rich values that the user logs without wrapping them in a `Value`."""

from __future__ import annotations

from typing import Any

from trackhub._values.base import Value
from trackhub._values.image import Image, is_picture

MAX_GALLERY = 256


class _TooMany(Value):
    def __content__(self) -> Any:
        raise ValueError(
            f"its list has more than {MAX_GALLERY} rich values. Log a part of it, or stack pictures into "
            "one Image, which is a grid."
        )


def rich_values(name: str, leaf: Any) -> dict[str, Value]:
    """Return a figure or a Pillow image as an Image, and a list's rich values as `name/0`, `name/1`...

    Return an empty dict for anything else. This never raises: a bad value reports its problem when it is encoded.
    """
    if _is_rich(leaf):
        return {name: _wrapped(leaf)}
    if not isinstance(leaf, (list, tuple)) or not leaf or not all(map(_is_rich, leaf[:MAX_GALLERY])):
        return {}
    if len(leaf) > MAX_GALLERY:
        return {name: _TooMany()}
    return {f"{name}/{index}": _wrapped(item) for index, item in enumerate(leaf)}


def _is_rich(item: Any) -> bool:
    return isinstance(item, Value) or is_picture(item)


def _wrapped(item: Any) -> Value:
    return item if isinstance(item, Value) else Image(item)
