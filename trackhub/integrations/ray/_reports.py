"""What Ray Train and Ray Tune share: logging a report's values and checkpoint, and rewinding to a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import ray

from trackhub import Run
from trackhub._base.messages import describe
from trackhub._run.controls import controls
from trackhub._values.base import Value
from trackhub._values.scalars import number, whole_number
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.tracking import Tracking, moved

RAY = Framework("ray", ray, oldest="2.61", below="3")


def step_in(report: Mapping[str, Any]) -> int | None:
    """Return a report's "step". Ray's own Lightning and Transformers callbacks put the optimizer steps there."""
    return whole_number(report.get("step"))


def values_in(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return a report's numbers, strings and rich values under flat names. Other objects are left out."""
    values = dict(_loggable(report, ""))
    if step_in(report) is not None:
        del values["step"]
    return values


def _loggable(report: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in report.items():
        if isinstance(value, Mapping):
            yield from _loggable(value, f"{prefix}{key}/")
        elif isinstance(value, (str, Value)):
            yield f"{prefix}{key}", value
        else:
            try:
                yield f"{prefix}{key}", number(value)
            except (TypeError, ValueError, RuntimeError):
                continue


def log_report(run: Run, values: Mapping[str, Any], step: int) -> None:
    if texts := {name: value for name, value in values.items() if isinstance(value, str)}:
        run.log_summary(texts)
    log_at(run, {name: value for name, value in values.items() if name not in texts}, step)


def log_at(run: Run, values: Mapping[str, Any], step: int) -> None:
    if step > run.global_step:
        run.step(values, step=step)
    else:
        run.log(values, step=step)


def go_back(run: Run, step: int) -> None:
    """Rewind an open run to the step from which Ray trains again."""
    Tracking(run, {}).begin(step=step, resume=moved(run.state_dict(), step=step, epoch=0))


def criterion_of(own: Criterion, config: Any) -> Criterion:
    """Return the adapter's own criterion if it has one, and otherwise that of Ray's `CheckpointConfig`."""
    if own.metric or not config.checkpoint_score_attribute:
        return own
    return Criterion(config.checkpoint_score_attribute, config.checkpoint_score_order)


def log_checkpoint(
    run: Run, checkpoint: Any, values: Mapping[str, Any], step: int, criterion: Criterion
) -> None:
    """Log a checkpoint from any storage."""
    if not controls(run).records:
        return
    criterion.warn_if_missing(run)
    try:
        with checkpoint.as_directory() as folder:
            criterion.promise(run, values, step=step)(folder)
    except OSError as error:
        run.warn(f"A checkpoint is not logged ({describe(error)}).")
