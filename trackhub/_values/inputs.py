"""Reading lists, arrays and tensors. NumPy is imported late, so that a run of scalars never pays for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from typing import Any

from trackhub._values.base import refuse_past

MAX_SAMPLES = 200_000_000
_PLAIN = {bool, int, float, str}


def as_array(data: Any) -> Any:
    """Return an array or tensor as a numpy array, which may share its memory. Otherwise return None."""
    if not hasattr(data, "__array__"):
        return None
    import numpy as np

    if hasattr(data, "detach"):
        data = data.detach().cpu()
        if getattr(data, "is_sparse", False):
            data = data.to_dense()
        # numpy has no bfloat16 or float8.
        data = (data.float() if "float" in str(data.dtype) and data.element_size() < 4 else data).numpy()
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        data = np.ma.filled(data.astype(float), np.nan)
    array = np.asarray(data)
    # JAX brings its own small float types.
    return array.astype(np.float32) if array.dtype.kind == "V" and "float" in array.dtype.name else array


def as_stacked_array(data: Any) -> Any:
    """Like `as_array`, and also for a list of numbers, rows, tensors or Pillow images."""
    if not isinstance(data, (list, tuple)):
        return as_array(data)
    import numpy as np

    try:
        return np.array([item if (array := as_array(item)) is None else array for item in data])
    except ValueError:
        raise ValueError("the items of its list differ in shape. Pass items of one shape.") from None


def plain(item: Any) -> Any:
    """Turn a numpy scalar or a one-element tensor into Python's own type, and leave the rest alone."""
    shape = getattr(item, "shape", None)
    return item.item() if shape is not None and hasattr(item, "item") and math.prod(shape) == 1 else item


def is_collection(data: Any) -> bool:
    return isinstance(data, Iterable) and not isinstance(data, (str, bytes, Mapping))


def as_list(data: Any, name: str, limit: int = MAX_SAMPLES, what: str = "samples") -> list[Any]:
    """Copy any iterable to a list. Reading stops just past `limit`, so that an endless iterator cannot hang."""
    if not is_collection(data):
        raise ValueError(f"{name} is of type {type(data).__name__}. Pass a list, an array or a tensor.")
    if isinstance(data, Sized):
        refuse_past(limit, len(data), what, "Log a part of them.")
    items = list(islice(data.tolist() if hasattr(data, "tolist") else data, limit + 1))
    refuse_past(limit, len(items), what, "Log a part of them.")
    return items


def vector(data: Any, name: str, fix: str) -> Any:
    """Return one value per sample: a 1-d array of numbers if `data` is one, otherwise a list."""
    array = as_array(data)
    if array is not None:
        refuse_past(MAX_SAMPLES, array.size, "samples", "Log a part of them.")
        if array.ndim > 1 and array.size != array.shape[0]:
            raise ValueError(f"{name} has shape {array.shape}, and not one value per sample. {fix}")
        data = array.reshape(-1)
        if data.dtype.kind in "biuf":
            return data
    items = as_list(data, name)
    if not set(map(type, items)) <= _PLAIN:
        items = [plain(item) for item in items]
        if any(map(is_collection, items)):
            raise ValueError(f"{name} is nested, and not one value per sample. {fix}")
    return items


def floats(items: Iterable[Any], name: str) -> list[float]:
    result = []
    for item in items:
        if not hasattr(item, "__float__") or isinstance(item, str):
            raise ValueError(f"{name} holds {item!r:.40}, which is not a number. Pass numbers only.")
        result.append(float(item))
    return result


def numbers(data: Any, name: str, fix: str) -> Any:
    """Return one number per sample, as an array."""
    import numpy as np

    values = vector(data, name, fix)
    return np.array(floats(values, name)) if isinstance(values, list) else values


def same_length(first: Sized, second: Sized, names: str) -> None:
    if len(first) != len(second):
        raise ValueError(f"{names} have {len(first):,} and {len(second):,} values. Pass as many of each.")
    if not len(first):
        raise ValueError(f"{names} are empty. Pass at least one value.")


def as_counts(data: Any, limit: int, what: str) -> list[float]:
    """Read a row of counts. Whole numbers become ints, and weighted counts stay floats."""
    items = as_list(data, "counts", limit, what)
    if set(map(type, items)) == {int} and max(items) < 2**63 and min(items) >= 0:
        return items
    counts = floats(map(plain, items), "counts")
    return [int(count) if count.is_integer() and abs(count) < 2**63 else count for count in counts]


def check_counts(counts: list[float]) -> None:
    if counts and not (math.isfinite(sum(counts)) and min(counts) >= 0):
        raise ValueError("a count is negative, NaN or infinite. Pass finite counts from 0 up.")
