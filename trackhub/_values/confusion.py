"""Confusion matrices. Only the counts are stored, so the size does not depend on the number of samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

from trackhub._base.messages import encodable
from trackhub._base.public import public
from trackhub._values.base import Content, Value, distinct, refuse_past
from trackhub._values.inputs import as_counts, as_list, check_counts, plain, same_length, vector

MAX_CLASSES = 4_096
_ONE_CLASS_EACH = "Pass one class per sample: scores.argmax(-1) for scores, .flatten() for masks."

Labels = Iterable[Any] | Mapping[Any, Any] | None


class ConfusionContent(Content, frozen=True):
    labels: list[str]
    counts: list[list[int | float]]
    normalize: bool

    def __post_init__(self) -> None:
        size = len(self.counts)
        refuse_past(MAX_CLASSES, size, "classes", "Merge some.")
        if set(map(len, self.counts)) != {size}:
            raise ValueError("its counts are not square. Pass one row and one column per class.")
        if not len(set(self.labels)) == len(self.labels) == size:
            raise ValueError(f"it has {size} classes and {len(set(self.labels))} labels. Pass one per class.")
        for row in self.counts:
            check_counts(row)


@public("trackhub")
class ConfusionMatrix(Value):
    """How often each true class was predicted as each class. Pass one class per sample; only counts are stored.

    For class ids, `labels` has their names, as a list or as a dict by id. For classes that are strings, `labels`
    fixes their order, and can add classes that do not occur. By default the labels are the classes that occur,
    sorted. A repeated label is numbered: `crane`, `crane (2)`.

    With `normalize`, trackers show each count as a fraction of its row, that is, of its true class.
    """

    __content_type__ = ConfusionContent

    def __init__(self, y_true: Any, y_pred: Any, *, labels: Labels = None, normalize: bool = False) -> None:
        self._fill(_convert, y_true, y_pred, labels, normalize)

    @classmethod
    def from_counts(cls, counts: Any, *, labels: Labels = None, normalize: bool = False) -> ConfusionMatrix:
        """Build one from a square matrix of counts, with a row per true class and a column per predicted class."""
        return cls._build(_from_counts, counts, labels, normalize)

    @property
    def _own(self) -> ConfusionContent:
        content: ConfusionContent = self._checked()
        return content

    @property
    def labels(self) -> list[str]:
        """The names of the classes, in the order of the rows and columns. No two are the same."""
        return self._own.labels

    @property
    def counts(self) -> list[list[float]]:
        """The counts, as `counts[true][predicted]`. They are ints, unless `from_counts` was given fractions."""
        return self._own.counts

    @property
    def normalize(self) -> bool:
        return self._own.normalize

    @property
    def cells(self) -> list[list[float]]:
        """The numbers to show: the counts, or with `normalize` their fractions of each row. Computed on each access."""
        if not self.normalize:
            return self.counts
        totals = [sum(row) or 1 for row in self.counts]
        return [[count / total for count in row] for row, total in zip(self.counts, totals, strict=True)]

    def _describe(self) -> str:
        return f"{len(self.labels)} classes"


def _convert(y_true: Any, y_pred: Any, labels: Labels, normalize: Any) -> ConfusionContent:
    true, predicted = _samples(y_true, "y_true"), _samples(y_pred, "y_pred")
    same_length(true, predicted, "y_true and y_pred")
    seen = _classes_in(true, "y_true") | _classes_in(predicted, "y_pred")
    if len({isinstance(each, str) for each in seen}) > 1:
        raise ValueError("its classes are partly strings and partly numbers. Pass one kind in both.")
    classes, names = _name_classes(seen, labels)
    refuse_past(MAX_CLASSES, len(classes), "classes", "Merge some.")
    index = {each: position for position, each in enumerate(classes)}
    for each in sorted(seen - index.keys()):
        raise ValueError(
            f"class {each!r:.40} is not among its {len(classes)} labels. "
            "Pass a label for every class, or leave those samples out."
        )
    counts = _count(true, predicted, {each: index[each] for each in sorted(seen)}, len(classes))
    return ConfusionContent(labels=_texts(names), counts=counts, normalize=bool(normalize))


def _samples(data: Any, name: str) -> Any:
    import numpy as np

    samples = vector(data, name, _ONE_CLASS_EACH)
    # Use dtype object, or NumPy would turn the numbers in a mixed list into strings.
    return np.array(samples, dtype=object) if isinstance(samples, list) else samples


def _classes_in(samples: Any, name: str) -> set[Any]:
    import numpy as np

    classes = set()
    for each in set(samples) if samples.dtype == object else np.unique(samples)[: MAX_CLASSES + 1].tolist():
        if isinstance(each, float) and each.is_integer():
            each = int(each)
        if not isinstance(each, (int, str)):
            raise ValueError(f"{name} holds {each!r:.40}, which is no class id or name. {_ONE_CLASS_EACH}")
        classes.add(each)
    refuse_past(MAX_CLASSES, len(classes), "classes", "Merge some.")
    return classes


def _name_classes(seen: set[Any], labels: Labels) -> tuple[list[Any], list[Any]]:
    if labels is None:
        return sorted(seen), sorted(seen)
    if isinstance(labels, Mapping):
        classes = list(labels) if any(isinstance(each, str) for each in labels) else sorted(labels)
        return classes, [labels[each] for each in classes]
    names = _listed(labels)
    if all(isinstance(name, str) for name in names) and not any(isinstance(each, str) for each in seen):
        return list(range(len(names))), names
    return names, names


def _listed(labels: Any) -> list[Any]:
    return [plain(label) for label in as_list(labels, "labels", MAX_CLASSES, "classes")]


def _texts(names: list[Any]) -> list[str]:
    return distinct([encodable(str(name))[:1000] for name in names])


def _count(true: Any, predicted: Any, index: dict[Any, int], size: int) -> list[list[float]]:
    """Count the (true, predicted) pairs. `index` maps each class that occurs to its row, and is sorted by class."""
    import numpy as np

    classes, positions = np.array(list(index)), np.array(list(index.values()))
    flat = np.zeros(size * size, dtype=np.int64)
    chunk = 1 << 22
    for start in range(0, len(true), chunk):
        rows, columns = (
            positions[np.searchsorted(classes, each[start : start + chunk].astype(classes.dtype, copy=False))]
            for each in (true, predicted)
        )
        flat += np.bincount(rows * size + columns, minlength=size * size)
    return cast("list[list[float]]", flat.reshape(size, size).tolist())


def _from_counts(matrix: Any, labels: Labels, normalize: Any) -> ConfusionContent:
    rows = as_list(matrix, "counts", MAX_CLASSES, "classes") if not hasattr(matrix, "iloc") else matrix.values
    counts = [as_counts(row, MAX_CLASSES, "classes") for row in rows]
    own_names = getattr(matrix, "columns", range(len(counts)))
    _, names = _name_classes(set(), own_names if labels is None else labels)
    return ConfusionContent(labels=_texts(names), counts=counts, normalize=bool(normalize))
