"""Curves of y against x, precision-recall and ROC among them."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import pairwise
from typing import Any

from trackhub._base.messages import encodable
from trackhub._base.public import public
from trackhub._values.base import Content, Value, refuse_past
from trackhub._values.inputs import numbers, same_length

# W&B draws a curve from at most this many points.
MAX_POINTS = 10_000
_MAX_THRESHOLDS = 2_000
_ONE_LINE = "Log one Curve per line."
_ONE_CLASS = "For class k, pass y_true == k and scores[:, k]."


class CurveContent(Content, frozen=True):
    x: list[float]
    y: list[float]
    x_label: str
    y_label: str

    def __post_init__(self) -> None:
        same_length(self.x, self.y, "x and y")
        refuse_past(MAX_POINTS, len(self.x), "points", "Log fewer.")
        if not all(map(math.isfinite, self.x + self.y)):
            raise ValueError("a point is NaN or infinite.")


@public("trackhub")
class Curve(Value):
    """A line through the points in the order given. Points with a NaN or infinite part are left out.

    `pr` and `roc` are for binary labels: 1 or True is positive, and 0, -1 or False is negative. They give the same
    points as scikit-learn, except that a curve with more than 2,000 thresholds is thinned.
    """

    __content_type__ = CurveContent

    def __init__(self, x: Any, y: Any, *, x_label: str = "x", y_label: str = "y") -> None:
        self._fill(_convert, x, y, x_label, y_label)

    @classmethod
    def pr(cls, y_true: Any, scores: Any) -> Curve:
        """Build a precision-recall curve. `y_true` is 1 or True for the class that high scores stand for."""
        return cls._build(_precision_recall, y_true, scores)

    @classmethod
    def roc(cls, y_true: Any, scores: Any) -> Curve:
        """Build a ROC curve: the true positive rate against the false positive rate. `y_true` is as for `pr`."""
        return cls._build(_roc, y_true, scores)

    @property
    def _own(self) -> CurveContent:
        content: CurveContent = self._checked()
        return content

    @property
    def x(self) -> list[float]:
        return self._own.x

    @property
    def y(self) -> list[float]:
        return self._own.y

    @property
    def x_label(self) -> str:
        return self._own.x_label

    @property
    def y_label(self) -> str:
        return self._own.y_label

    def _describe(self) -> str:
        return f"{self.y_label} against {self.x_label}, {len(self.x)} points"


def _pair(first: Any, second: Any, names: tuple[str, str], fix: str) -> tuple[Any, Any]:
    first, second = numbers(first, names[0], fix), numbers(second, names[1], fix)
    same_length(first, second, " and ".join(names))
    return first, second


def _picked(x: Any, y: Any, kept: Any, x_label: Any, y_label: Any) -> CurveContent:
    return CurveContent(
        x=[float(x[index]) for index in kept],
        y=[float(y[index]) for index in kept],
        x_label=encodable(str(x_label))[:1000],
        y_label=encodable(str(y_label))[:1000],
    )


def _convert(x: Any, y: Any, x_label: Any, y_label: Any) -> CurveContent:
    import numpy as np

    x, y = _pair(x, y, ("x", "y"), _ONE_LINE)
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if not len(x):
        raise ValueError("it has no finite point. Pass at least one that is neither NaN nor infinite.")
    return _picked(x, y, range(len(x)) if len(x) <= MAX_POINTS else _extremes(y), x_label, y_label)


def _extremes(y: Any) -> list[int]:
    """Thin a curve to its ends and the lowest and highest point of each stretch, so that no spike is lost."""
    kept = {0, len(y) - 1}
    stretches = MAX_POINTS // 2 - 1
    for start, end in pairwise(len(y) * index // stretches for index in range(stretches + 1)):
        part = y[start:end]
        kept.update((start + int(part.argmin()), start + int(part.argmax())))
    return sorted(kept)


def _precision_recall(y_true: Any, scores: Any) -> CurveContent:
    hits, misses = _positives_by_threshold(y_true, scores)
    if not hits[-1]:
        raise ValueError(f"y_true has no positive sample, so recall is undefined. {_ONE_CLASS}")
    recall = [hit / hits[-1] for hit in hits]
    precision = [hit / (hit + miss) if hit + miss else 1.0 for hit, miss in zip(hits, misses, strict=True)]
    return _picked(recall, precision, range(len(hits)), "recall", "precision")


def _roc(y_true: Any, scores: Any) -> CurveContent:
    hits, misses = _positives_by_threshold(y_true, scores)
    if not (hits[-1] and misses[-1]):
        raise ValueError("y_true has one class only, so a rate is undefined. Pass samples of both.")
    x, y = [miss / misses[-1] for miss in misses], [hit / hits[-1] for hit in hits]
    return _picked(x, y, range(len(hits)), "false positive rate", "true positive rate")


def _positives_by_threshold(y_true: Any, scores: Any) -> tuple[list[int], list[int]]:
    """Count the true and the false positives at each threshold, beginning above the highest score and going down."""
    import numpy as np

    y_true, scores = _pair(y_true, scores, ("y_true", "scores"), _ONE_CLASS)
    classes = set(np.unique(y_true)[:3].tolist())
    if not (classes <= {0, 1} or classes <= {-1, 1}):
        raise ValueError(f"y_true holds other values than 0 and 1. {_ONE_CLASS}")
    if np.isnan(scores).any():
        raise ValueError("scores holds NaN, which cannot be ranked. Leave those samples out.")
    order = np.argsort(scores)[::-1]
    scores = scores[order]
    ends = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
    positives = np.cumsum((y_true == 1)[order])[ends]
    hits, misses = np.append(0, positives), np.append(0, ends + 1 - positives)
    kept = slice(None) if len(hits) <= _MAX_THRESHOLDS else _thinned(hits, misses)
    return hits[kept].tolist(), misses[kept].tolist()


def _thinned(hits: Any, misses: Any) -> list[int]:
    """Pick thresholds evenly along each of the two rates, so that a rare class keeps its detail."""
    kept = {0, len(hits) - 1}
    marks = _MAX_THRESHOLDS // 4 - 1
    for counts in (hits, misses):
        for mark in range(1, marks + 1):
            index = bisect_left(counts, int(counts[-1]) * mark / marks)
            # Keep the previous point too, since tied scores make the curve jump.
            kept.update((max(index - 1, 0), index))
    return sorted(kept)
