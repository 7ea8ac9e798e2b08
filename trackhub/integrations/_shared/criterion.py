"""What ranks an adapter's checkpoints: its options `metric`, `mode` and `keep`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode, score_of
from trackhub._run.logging.file_log import StrPath
from trackhub._run.run import Run
from trackhub._values.scalars import number


class Criterion(NamedTuple):
    metric: str | None = None
    mode: Mode | None = None
    keep: int = 1

    @classmethod
    def checked(cls, metric: str | None, mode: Mode | None, keep: int = 1) -> Criterion:
        """Refuse before training what `log_checkpoint()` would refuse at the first save."""
        try:
            score_of(metric, mode, 0.0 if metric else None, keep, {})
        except ValueError as error:
            raise SetupError(str(error)) from None
        return cls(metric, mode, keep)

    def promise(
        self,
        run: Run,
        values: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        step: int | None = None,
    ) -> Callable[[StrPath], None]:
        """Fix a checkpoint's score and position now. The result logs its file, which may be written later.

        The score is in `values`, or without them it is what was logged since the previous checkpoint.
        A checkpoint that has no score can only be the last.
        """
        score = None
        if self.metric and (values is not None or self.metric not in controls(run).latest):
            try:
                score = number((values or {})[self.metric])
            except (KeyError, TypeError, ValueError):
                score = math.nan  # A checkpoint with this score is never among the best.
        return controls(run).promise_checkpoint(name, self.metric, self.mode, score, self.keep, step)

    def warn_if_missing(self, run: Run, names: Iterable[str] | None = None) -> None:
        """Warn once unless the metric is among `names`, which by default are all that the run has logged."""
        names = list(controls(run).latest if names is None else names)
        if self.metric and self.metric not in names and not run.rank:
            hint = suggest(self.metric, names)
            run.warn(f"No checkpoint is ranked, as there is no {self.metric!r}. {hint}")
