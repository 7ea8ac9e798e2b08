"""Recording what series are drawn against."""

from __future__ import annotations

from collections.abc import Callable, Collection

from trackhub._base.messages import suggest
from trackhub._contract.axes import axis_series
from trackhub._journal.records import Kind
from trackhub._run.logging.recorder import Recorder
from trackhub._values.params import text_of


def define_axis(recorder: Recorder, pattern: str, axis: str) -> None:
    if not (isinstance(pattern, str) and isinstance(axis, str) and pattern and axis) or "*" in axis:
        raise ValueError(
            'define_axis() takes a pattern and the name of one series, as in define_axis("train/*", "tokens"); '
            f"got {pattern!r} and {axis!r}."
        )
    if recorder.so_far.axes.get(text_of(pattern)) != text_of(axis):
        recorder.emit(Kind.AXES, {text_of(pattern): text_of(axis)})


def warn_of_missing_axes(recorder: Recorder, logged: Collection[str], warn: Callable[[str], None]) -> None:
    # No warning if the run has other processes, since one of those may have logged the axis.
    if recorder.folder and logged and not (recorder.has_copies or (recorder.folder.path / "roles").exists()):
        for axis in sorted(axis_series(recorder.so_far.axes) - set(logged)):
            warn(
                f"The axis {axis!r} was never logged, so nothing can be drawn against it. {suggest(axis, logged)}"
            )
