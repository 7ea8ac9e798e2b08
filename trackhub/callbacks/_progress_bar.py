"""Showing how far training has come."""

from __future__ import annotations

import datetime
import time
from collections.abc import Iterable, Mapping, Sequence

from trackhub import Run, hookimpl
from trackhub._base.public import public
from trackhub.callbacks import _checks
from trackhub.plugin import Row, Status

_SECONDS_PER_DRAWING = 0.1
_SECONDS_PER_LINE = 30.0
_SECONDS_PER_EPOCH_LINE = 1.0
_MOST_METRICS = 6


class _Meter:
    """One attempt's progress."""

    def __init__(
        self, run: Run, epochs: int | None, steps: int | None, metrics: Sequence[str] | None
    ) -> None:
        # Imported late, so that the other callbacks do not pay for rich.
        from trackhub.callbacks._display import Display

        self.display = Display()
        self.values: dict[str, float] = {}
        self.step = run.global_step
        self.epoch = run.epoch
        self.stop_reason: object = None
        self.due = self.epoch_line_due = 0.0
        self._label = f"{run.name}: " if run.parent else ""
        self._epochs, self._steps, self._metrics = epochs, steps, metrics
        self._epochs_done = 0 if run.epoch is None else run.epoch + 1
        self._epoch_began_at = self.step
        self._epoch_length = 0
        self._has_begun_epoch = False
        self.start_timing()

    def start_timing(self) -> None:
        """Measure the speed from now on, so that neither set-up nor the steps before a resume distort it."""
        self._began, self._first_step, self._first_share = time.monotonic(), self.step, self.share() or 0.0

    def begin_epoch(self, epoch: int, step: int) -> None:
        self.epoch = self._epochs_done = epoch
        self.step = self._epoch_began_at = step
        if not self._has_begun_epoch:
            self._has_begun_epoch = True
            self.start_timing()

    def end_epoch(self) -> None:
        self._epochs_done += 1
        self._epoch_length, self._epoch_began_at = self.step - self._epoch_began_at, self.step

    def share(self) -> float | None:
        shares = []
        if self._steps:
            shares.append(self.step / self._steps)
        if self._epochs:
            # An epoch is taken to be as long as the one before it.
            within = (
                min((self.step - self._epoch_began_at) / self._epoch_length, 1) if self._epoch_length else 0
            )
            shares.append((self._epochs_done + within) / self._epochs)
        return min(max(shares), 1.0) if shares else None

    def describe(self, *, ended: str | None = None) -> str:
        elapsed, share = time.monotonic() - self._began, self.share()
        parts = [f"{ended} after {_duration(elapsed)}"] if ended else []
        if self.epoch is not None:
            parts.append(f"epoch {_out_of(self.epoch + 1, self._epochs)}")
        if self.step:
            parts.append(f"step {_out_of(self.step, self._steps)}")
        if self.step > self._first_step and elapsed:
            speed = (self.step - self._first_step) / elapsed
            parts.append(f"{speed:,.1f} steps/s" if speed >= 1 else f"{1 / speed:,.1f} s/step")
        if not ended and share is not None and self._first_share < share < 1:
            parts.append(f"{_duration(elapsed * (1 - share) / (share - self._first_share))} left")
        parts += [f"{name}={self.values[name]:.4g}" for name in self._shown() if name in self.values]
        return self._label + "  ".join(parts)

    def _shown(self) -> Sequence[str]:
        if self._metrics is not None:
            return self._metrics
        return [name for name in self.values if name != "epoch" and not name.startswith("system/")][
            :_MOST_METRICS
        ]


@public("trackhub.callbacks")
class ProgressBar:
    """Show progress and the latest values on stderr: a bar on a terminal, occasional lines in a log file.

    It shows the epoch, the step and the speed. On a terminal, what your script prints goes above the bar. A log
    file or a notebook gets a plain line every 30 seconds. Either way there is a line per epoch (at most one a second),
    and a last line with the status or the reason for the stop. When one process has several runs at once, the first
    gets the bar and the others get lines.

    Args:
        epochs: How many epochs the run has in all. If this or `steps` is given, the time left is shown.
        steps: How many steps the run has in all.
        metrics: The names to show; by default the first six that are logged.
    """

    chief_only = True

    def __init__(
        self,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        metrics: str | Iterable[str] | None = None,
    ) -> None:
        self._epochs = None if epochs is None else _checks.count(epochs, "epochs")
        self._steps = None if steps is None else _checks.count(steps, "steps")
        self._metrics = None if metrics is None else _checks.names(metrics, "metrics")
        self._meters: dict[Run, _Meter] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_meters": {}}  # A pickled or copied callback leaves its live runs behind.

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        self._meter(run).start_timing()

    @hookimpl
    def on_train_epoch_start(self, run: Run, epoch: int) -> None:
        self._meter(run).begin_epoch(epoch, run.global_step)

    @hookimpl
    def on_scalars(self, run: Run, rows: Sequence[Row]) -> None:
        meter = self._meter(run)
        for row in rows:
            meter.values.update(row.values)
        # A script that only calls `log(step=)` fires no step or epoch hook, so a new step is noticed here.
        if not run.global_step and run.epoch is None and rows[-1].step > meter.step:
            self.on_train_batch_end(run, rows[-1].step)

    @hookimpl
    def on_train_batch_end(self, run: Run, step: int) -> None:
        meter, now = self._meter(run), time.monotonic()
        meter.step = step
        if now < meter.due:
            return
        if meter.display.has_bar:
            meter.due = now + _SECONDS_PER_DRAWING
            meter.display.draw(meter.share(), meter.describe())
        else:
            meter.due = now + _SECONDS_PER_LINE
            meter.display.write(meter.describe())

    @hookimpl
    def on_fit_epoch_end(self, run: Run) -> None:
        meter, now = self._meter(run), time.monotonic()
        meter.end_epoch()
        if now >= meter.epoch_line_due:
            meter.epoch_line_due = now + _SECONDS_PER_EPOCH_LINE
            meter.display.draw(meter.share(), meter.describe())
            meter.display.write(meter.describe())

    @hookimpl
    def on_summary(self, run: Run, summary: Mapping[str, float | str]) -> None:
        if "stop_reason" in summary:
            self._meter(run).stop_reason = summary["stop_reason"]

    @hookimpl
    def on_run_end(self, run: Run, status: Status) -> None:
        if meter := self._meters.pop(run, None):
            meter.display.close()
            stopped = status == "finished" and meter.stop_reason is not None
            meter.display.write(meter.describe(ended=f"stopped ({meter.stop_reason})" if stopped else status))

    def _meter(self, run: Run) -> _Meter:
        if run not in self._meters:
            self._meters[run] = _Meter(run, self._epochs, self._steps, self._metrics)
        return self._meters[run]


def _out_of(number: int, total: int | None) -> str:
    return f"{number}/{total}" if total else str(number)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e10))))
