"""The objects that a script logs, put into the form of W&B's files, which import's decoder reads."""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trackhub import Histogram, Image, Table
from trackhub.sources import Damage, Item, LeftOut, Values
from trackhub_wandb._format.values import DEEPEST, INTERNAL, RichValues
from trackhub_wandb._sdk import capture as _sdk

NUMBERS = frozenset({float, int, bool})
# W&B keeps a larger array only as a histogram of this many bins.
_LARGEST_ARRAY = 32


class Converter:
    def __init__(self, wandb: Any) -> None:
        self._wandb = wandb
        self._own_kind = wandb.data_types.WBValue
        self._rich = RichValues(Path(), Path.is_file)
        self._figure: Any = None
        self._rows_taken: dict[int, int] = {}  # of each incremental table
        self._casts: dict[type, Callable[[Any], Any]] = {kind: kind for kind in NUMBERS}

    def numbers(self, data: Mapping[str, Any]) -> dict[str, Any] | None:
        """The quick way, for a row of numbers whose types `split()` has met."""
        if not INTERNAL.isdisjoint(data):
            return None
        try:
            return {name: self._casts[type(value)](value) for name, value in data.items()}
        except (KeyError, RuntimeError, ValueError):  # The last two are for a tensor of several numbers.
            return None

    def note_figure(self, figure: Any, obj: Any) -> None:
        """When given `pyplot` itself, the SDK closes the current figure."""
        self._figure = figure if obj is sys.modules.get("matplotlib.pyplot") else None

    def split(
        self, data: Mapping[str, Any], step: int
    ) -> tuple[dict[str, Any], dict[str, str], list[tuple[str, Item]]]:
        """Return the numbers, the strings, and the rest under the names that `define_metric()` knows them by."""
        numbers, texts, items = {}, {}, list[tuple[str, Item]]()
        for name, value in _leaves({key: value for key, value in data.items() if key not in INTERNAL}):
            try:
                if (shape := _shape(value)) is not None and math.prod(shape) == 1:
                    value = self._number(value)
                if isinstance(value, (int, float)):
                    numbers[name] = value
                elif isinstance(value, str):
                    texts[name] = value
                elif value is not None:
                    items += [(name, item) for item in self._items(name, value, step)]
            except Exception as error:
                # The script's objects can raise anything, which must not cost the row's other values.
                items.append((name, Damage(f"{name!r} cannot be converted: {error}")))
        self._figure = None
        return numbers, texts, items

    def _number(self, value: Any) -> Any:
        if not hasattr(value, "item"):
            return value.numpy().item()
        number, kind = value.item(), type(value)
        if type(number) in NUMBERS and kind.__module__ in ("numpy", "torch") and kind.__name__ != "ndarray":
            self._casts[kind] = type(number) if kind.__module__ == "numpy" else kind.item
        return number

    def _items(self, name: str, value: Any, step: int) -> Iterator[Item]:
        library, now = getattr(value, "__name__", type(value).__module__).partition(".")[0], time.time()
        if library == "wandb" and hasattr(value, "spec"):
            # As W&B stores a chart.
            name, value = f"{name}_table" if hasattr(type(value.spec), "table_key") else name, value.table
        if isinstance(value, self._own_kind):
            yield from self._rich.convert(name, self._cell(value), step, now)
        elif isinstance(value, (list, tuple)) and all(isinstance(each, self._own_kind) for each in value):
            for index, each in enumerate(value):
                yield from self._items(f"{name}/{index}", each, step)
        elif library == "matplotlib":
            figure = (self._figure or value.gcf()) if hasattr(value, "gcf") else value
            yield Values(step, now, {name: Image(getattr(figure, "figure", None) or figure)})
        elif library == "plotly":
            yield from self._items(name, self._wandb.Plotly(value), step)
        elif library == "pandas" and hasattr(value, "columns"):
            yield Values(step, now, {name: Table(value)})
        elif math.prod(_shape(value) or ()) > _LARGEST_ARRAY:
            yield Values(step, now, {name: Histogram(value, bins=_LARGEST_ARRAY)})
        elif _shape(value) or isinstance(value, (list, tuple)):
            yield Values(step, now, {name: value})
        else:
            yield LeftOut(f"values of the type {type(value).__name__}")

    def _cell(self, value: Any) -> Any:
        if not isinstance(value, self._own_kind):
            return value
        if isinstance(value, self._wandb.Histogram):
            return value.to_json()
        if isinstance(value, self._wandb.Table):
            kind, start = "table", 0
            if getattr(value, "log_mode", None) == "INCREMENTAL":
                # A table cannot be hashed, so its count is kept under its id for as long as it lives.
                if id(value) not in self._rows_taken:
                    weakref.finalize(value, self._rows_taken.pop, id(value), None)
                kind, start = "incremental-table-file", self._rows_taken.get(id(value), 0)
                self._rows_taken[id(value)] = len(value.data)
            rows = [[self._cell(each) for each in row] for row in value.data[start:]]
            return {"_type": kind, "columns": value.columns, "data": rows}
        return _sdk.media_facts(value)


def _shape(value: Any) -> tuple[int, ...] | None:
    """Of an array, a tensor or a NumPy number."""
    return tuple(value.shape) if hasattr(value, "shape") and hasattr(value, "dtype") else None


def _leaves(data: Mapping[str, Any], above: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping) and depth < DEEPEST:
            yield from _leaves(value, f"{above}{key}/", depth + 1)
        else:
            yield f"{above}{key}", value
