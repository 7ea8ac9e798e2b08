"""Stopping when the loss is no longer a number."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from trackhub import Run, SetupError, hookimpl
from trackhub._base.public import public
from trackhub.callbacks import _checks
from trackhub.plugin import Row


@public("trackhub.callbacks")
class NanGuard:
    """Request a stop at the first NaN or infinite value of `metrics`: by default, any name with "loss" in it.

    The match ignores case. NanGuard warns when it stops a run, and at the end of a run that never logged what it
    watches. Without `metrics`, it ignores names that begin with a prefix in the tuple `run.extras["may_diverge"]`.
    The AdaNet adapter lists its candidates there.
    """

    def __init__(self, metrics: str | Iterable[str] | None = None) -> None:
        self._metrics = None if metrics is None else _checks.names(metrics, "metrics")
        if self._metrics == ():
            raise SetupError("NanGuard needs at least one metric. Leave the list out to watch every loss.")
        self._logged: dict[Run, set[str]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_logged": {}}  # A pickled or copied callback leaves its live runs behind.

    @hookimpl
    def on_open(self, run: Run) -> None:
        self._logged[run] = set()

    @hookimpl
    def on_scalars(self, run: Run, rows: Sequence[Row]) -> None:
        for row in rows:
            self._logged[run].update(row.values)
            if not math.isfinite(sum(row.values.values())):
                self._inspect(run, row)

    @hookimpl
    def on_train_end(self, run: Run) -> None:
        logged = self._logged[run]
        if run.rank or not logged:
            return
        if self._metrics is None and not any(map(self._watches, logged)):
            run.warn(
                'NanGuard guarded nothing, as no name has "loss" in it. Pass it the names to watch. '
                + _checks.list_logged("loss", logged)
            )
        for name in self._metrics or ():
            if name not in logged:
                run.warn(
                    f"NanGuard watches {name!r}, which was not logged. {_checks.list_logged(name, logged)}"
                )

    @hookimpl
    def on_close(self, run: Run) -> None:
        self._logged.pop(run, None)

    def _watches(self, name: str) -> bool:
        return "loss" in name.lower() if self._metrics is None else name in self._metrics

    def _inspect(self, run: Run, row: Row) -> None:
        # A search such as AdaNet's goes on when one candidate diverges. Its adapter lists those series.
        spared = () if self._metrics else run.extras.get("may_diverge", ())
        for name, value in row.values.items():
            if not math.isfinite(value) and self._watches(name) and not name.startswith(spared):
                run.request_stop(f"{name} was {value} at step {row.step}")
                # The warning leaves out the step, so that it is shown once however long the loop takes to stop.
                run.warn(f"{name} is {value}, so NanGuard has requested a stop.")
