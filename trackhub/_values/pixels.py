"""Arrays as pixels: the order of their axes, their brightness, and grids."""

from __future__ import annotations

import math
from typing import Any

MAX_FRAMES = 10_000
MAX_MOVING_PIXELS = 200_000_000
_CHANNELS = (1, 3, 4)
_GAP = 2


def channels_last(array: Any) -> Any:
    """Order the last three axes as (H, W, C), or return None if they are no picture."""
    if array.shape[-1] in _CHANNELS:
        return array
    return array.swapaxes(-3, -2).swapaxes(-2, -1) if array.shape[-3] in _CHANNELS else None


def grid_size(count: int, width: int, height: int) -> tuple[int, int]:
    if not (count and width and height):
        return 0, 0
    across = math.ceil(math.sqrt(count))
    return across * (width + _GAP) - _GAP, math.ceil(count / across) * (height + _GAP) - _GAP


def grid(pictures: Any) -> Any:
    """Lay (N, ..., H, W, C) out in rows, as (..., H, W, C)."""
    import numpy as np

    count, *between, height, width, channels = pictures.shape
    if count == 1:
        return pictures[0]
    whole_width, whole_height = grid_size(count, width, height)
    whole = np.zeros((*between, whole_height, whole_width, channels), np.uint8)
    for index, picture in enumerate(pictures):
        row, column = divmod(index, math.ceil(math.sqrt(count)))
        top, left = row * (height + _GAP), column * (width + _GAP)
        whole[..., top : top + height, left : left + width, :] = picture
    return whole


def to_bytes(array: Any) -> Any:
    import numpy as np

    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its array holds {array.dtype}. Pass numbers or booleans.")
    with np.errstate(all="ignore"):
        levels = array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32, order="C")
        finite = np.isfinite(levels)
        known = levels if finite.all() else levels[finite]
        black, white = _black_and_white(float(known.min()), float(known.max())) if known.size else (0, 1)
        levels -= black
        levels *= 255 / (white - black)
        levels += 0.5
        # Unlike clip(), fmin and fmax turn NaN into black.
        return np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels).astype(np.uint8)


def _black_and_white(low: float, high: float) -> tuple[float, float]:
    # Allow a margin, since resizing a picture or undoing its normalisation overshoots a little.
    if low >= -0.01 and high <= 1.01:
        return 0, 1
    # Values that all lie below 32 would give a black picture, so they are taken for class ids or the like.
    if low >= 0 and 32 <= high <= 255:
        return 0, 255
    return (low, high) if low < high else (min(low, 0), max(high, 0))
