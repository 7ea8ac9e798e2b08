"""Histograms. Only the bins are stored, so the size does not depend on the number of samples."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from trackhub._base.public import public
from trackhub._values.base import Content, Value, refuse_past
from trackhub._values.inputs import as_array, as_counts, as_list, check_counts, floats, is_collection, plain

# W&B refuses a histogram with more bins.
MAX_BINS = 512
_CHUNK = 1 << 18
_NOTHING_FINITE = "it has no finite value. Pass at least one number that is neither NaN nor infinite."


class HistogramContent(Content, frozen=True):
    edges: list[float]
    counts: list[int | float]
    min: float
    max: float
    sum: float
    sum_squares: float

    def __post_init__(self) -> None:
        _check_bins(self.counts, self.edges)
        if not (math.isfinite(self.min) and math.isfinite(self.max) and self.min <= self.max):
            raise ValueError("its min and max are not a finite range.")


@public("trackhub")
class Histogram(Value):
    """The distribution of `values`, of any shape, in equal bins. NaN and infinite values are left out.

    `values` can also be an iterable of tensors, such as `model.parameters()`. Constant input gives one bin.
    """

    __content_type__ = HistogramContent

    def __init__(self, values: Any, *, bins: int = 64) -> None:
        self._fill(_convert, values, bins)

    @classmethod
    def from_counts(cls, counts: Any, edges: Any) -> Histogram:
        """Build a histogram from n counts and n + 1 rising edges, as `numpy.histogram` returns them.

        `min`, `max`, `sum` and `sum_squares` are then estimated from the bins.
        """
        return cls._build(_from_counts, counts, edges)

    @property
    def _own(self) -> HistogramContent:
        content: HistogramContent = self._checked()
        return content

    @property
    def edges(self) -> list[float]:
        return self._own.edges

    @property
    def counts(self) -> list[float]:
        """The count in each bin. Counts are ints, unless `from_counts` was given fractions."""
        return self._own.counts

    @property
    def min(self) -> float:
        return self._own.min

    @property
    def max(self) -> float:
        return self._own.max

    @property
    def sum(self) -> float:
        return self._own.sum

    @property
    def sum_squares(self) -> float:
        return self._own.sum_squares

    def _describe(self) -> str:
        return f"{len(self.counts)} bins from {self.min:g} to {self.max:g}"


def _check_bins(counts: list[float], edges: list[float]) -> None:
    refuse_past(MAX_BINS, len(counts), "bins", "Use fewer.")
    if not counts or len(edges) != len(counts) + 1:
        raise ValueError(
            f"it has {len(counts)} counts and {len(edges)} edges. Pass n counts and n + 1 edges."
        )
    if not all(map(math.isfinite, edges)) or any(left >= right for left, right in pairwise(edges)):
        raise ValueError("its edges do not rise, or are not finite. Pass the counts first, then the edges.")
    check_counts(counts)


def _convert(values: Any, bins: Any) -> HistogramContent:
    if not hasattr(bins, "__index__") or not 1 <= plain(bins) <= MAX_BINS:
        raise ValueError(f"bins is {bins!r:.40}. Pass a whole number from 1 to {MAX_BINS}.")
    parts = list(_parts(values))
    ranges = [(float(chunk.min()), float(chunk.max())) for chunk in _finite_chunks(parts)]
    if not ranges:
        raise ValueError(_NOTHING_FINITE)
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    edges = _edges(low, high, operator.index(bins))
    counts: list[float] = [0] * (len(edges) - 1)
    total = squares = 0.0
    for chunk in _finite_chunks(parts):
        more, chunk_total, chunk_squares = _count(chunk, edges)
        counts = list(map(operator.add, counts, more))
        total += chunk_total
        squares += chunk_squares
    return HistogramContent(edges=edges, counts=counts, min=low, max=high, sum=total, sum_squares=squares)


def _parts(values: Any) -> Iterator[Any]:
    """Yield the flat arrays within nested input, such as `model.parameters()`."""
    import numpy as np

    array = as_array(values)
    if array is not None and array.dtype.kind in "biuf":
        yield array.reshape(-1)
        return
    loose = []
    for item in as_list(values, "values"):
        item = item if type(item) is float else plain(item)
        if type(item) is not float and is_collection(item):
            yield from _parts(item)
        else:
            loose.append(item)
    yield np.array(floats(loose, "values"))


def _finite_chunks(parts: list[Any]) -> Iterator[Any]:
    """Yield the finite values in chunks, so that a big tensor is never copied whole."""
    import numpy as np

    for part in parts:
        for start in range(0, len(part), _CHUNK):
            chunk = part[start : start + _CHUNK]
            finite = np.isfinite(chunk)
            if finite.any():
                yield chunk if finite.all() else chunk[finite]


def _edges(low: float, high: float, bins: int) -> list[float]:
    if low == high:
        margin = max(0.5, abs(low) * 1e-6)
        return [max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)]
    # Work with halves, so that `high - low` cannot overflow. The set drops the equal edges of a tiny range.
    width = (high / 2 - low / 2) / bins
    inner = {2 * (low / 2 + width * index) for index in range(1, bins)}
    return [low, *sorted(edge for edge in inner if low < edge < high), high]


def _count(chunk: Any, edges: list[float]) -> tuple[list[int], float, float]:
    import numpy as np

    with np.errstate(all="ignore"):
        ordered = np.sort(chunk).astype(np.float64)
        counts = np.diff(np.searchsorted(ordered, edges[1:-1]), prepend=0, append=len(ordered))
        return counts.tolist(), float(ordered.sum()), float(np.square(ordered).sum())


def _from_counts(given_counts: Any, given_edges: Any) -> HistogramContent:
    edges = floats(map(plain, as_list(given_edges, "edges", MAX_BINS + 1, "edges")), "edges")
    counts = as_counts(given_counts, MAX_BINS, "bins")
    _check_bins(counts, edges)
    filled = [index for index, count in enumerate(counts) if count] or [0, len(counts) - 1]
    middles = [left / 2 + right / 2 for left, right in pairwise(edges)]
    return HistogramContent(
        edges=edges,
        counts=counts,
        min=edges[filled[0]],
        max=edges[filled[-1] + 1],
        sum=sum(count * middle for count, middle in zip(counts, middles, strict=True)),
        sum_squares=sum(count * middle * middle for count, middle in zip(counts, middles, strict=True)),
    )
