"""Which column of a run's rows is each series' step. W&B's own `_step` often just counts the calls of `log()`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from trackhub_wandb._format.values import FAULTS, key_of, value_of

# Those of Lightning, Transformers and `sync_tensorboard`, and the one that scripts use most.
_COLUMNS = ("trainer/global_step", "train/global_step", "global_step", "step")
_MOST_KEYS = 100_000


def whole(value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**63 else None


class Definitions:
    """What `define_metric()` has said of names and of their beginnings. It joins nested keys with a dot."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._starts: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._names or self._starts)

    def add(self, pattern: str, said: str) -> None:
        (self._starts if pattern.endswith("*") else self._names)[pattern.removesuffix("*")] = said

    def get(self, *spellings: str) -> str | None:
        if exact := next(filter(None, map(self._names.get, spellings)), None):
            return exact
        starts = [start for start in self._starts if any(name.startswith(start) for name in spellings)]
        return self._starts[max(starts, key=len)] if starts else None


class Steps:
    """Learns from the records that it follows. A column serves a key only if it does so in each of the key's rows."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.last = -1
        """The first and the highest `_step`."""
        self._axes = Definitions()
        self._defined: set[str] = set()
        self._usable: dict[str, dict[str, int]] = {}
        """For each key, the columns that can still be its step, the best first, with their latest values."""

    def follow(self, record: Any) -> None:
        kind = record.WhichOneof("record_type")
        if kind == "metric" and (metric := record.metric).step_metric:
            self._axes.add(metric.glob_name or metric.name, metric.step_metric)
        elif kind == "history":
            self._follow_row({"/".join(key_of(item)): item for item in record.history.item}, record.history)

    def column(self, key: tuple[str, ...]) -> str | None:
        """None stands for `_step`. A rich value is known by its `_type`, and an old file's dict by its top key."""
        name = "/".join(key)
        for known in (name, f"{name}/_type", key[0]):
            if known in self._usable:
                return next(iter(self._usable[known]), None)
        return None

    def _follow_row(self, items: Mapping[str, Any], row: Any) -> None:
        steps: dict[str, int | None] = {}

        def step_in(column: str) -> int | None:
            if column not in steps:
                steps[column] = None
                with contextlib.suppress(*FAULTS):
                    steps[column] = whole(value_of(items[column])) if column in items else None
            return steps[column]

        own = step_in("_step")
        own = (row.step.num if row.HasField("step") else self.last + 1) if own is None else own
        self.first, self.last = own if self.first is None else self.first, max(self.last, own)
        for name, item in items.items():
            if (usable := self._usable.get(name)) is None:
                if len(self._usable) >= _MOST_KEYS:
                    continue
                if defined := self._axes.get(".".join(key := key_of(item)), key[0]):
                    self._defined.add(name)
                usable = self._usable[name] = dict.fromkeys([defined] if defined else _COLUMNS, 0)
            for column, before in list(usable.items()):
                step = step_in(column)
                # A column that nobody declared, and that falls, may count the batches of each epoch.
                if step is None or (step < before and name not in self._defined):
                    del usable[column]
                else:
                    usable[column] = step
