"""A callback that keeps what it is told."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trackhub import hookimpl
from trackhub._base.public import public
from trackhub.plugin import Artifact, Input, Media, Row, Status


@public("trackhub.testing")
class Call(NamedTuple):
    """One call of a hook, with every argument but `run`."""

    hook: str
    arguments: Mapping[str, Any]


@public("trackhub.testing")
class Recorder:
    """Pass it in `plugins=`, then look at `calls`. Given to several runs, it keeps the calls of all."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    @property
    def hooks(self) -> list[str]:
        """The name of each call, in order."""
        return [call.hook for call in self.calls]

    def series(self, name: str) -> list[tuple[int, float]]:
        """Return every (step, value) of a scalar, in the order logged. A rewind removes none."""
        rows = (row for call in self.calls if call.hook == "on_scalars" for row in call.arguments["rows"])
        return [(row.step, row.values[name]) for row in rows if name in row.values]

    def _keep(self, hook: str, **arguments: Any) -> None:
        self.calls.append(Call(hook, arguments))

    @hookimpl
    def on_open(self) -> None:
        self._keep("on_open")

    @hookimpl
    def on_pretrain_routine_start(self) -> None:
        self._keep("on_pretrain_routine_start")

    @hookimpl
    def on_pretrain_routine_end(self) -> None:
        self._keep("on_pretrain_routine_end")

    @hookimpl
    def on_train_start(self, params: Mapping[str, Any]) -> None:
        self._keep("on_train_start", params=params)

    @hookimpl
    def on_train_epoch_start(self, epoch: int) -> None:
        self._keep("on_train_epoch_start", epoch=epoch)

    @hookimpl
    def on_train_batch_end(self, step: int, metrics: Mapping[str, float]) -> None:
        self._keep("on_train_batch_end", step=step, metrics=metrics)

    @hookimpl
    def on_fit_epoch_end(self, epoch: int, step: int, metrics: Mapping[str, float]) -> None:
        self._keep("on_fit_epoch_end", epoch=epoch, step=step, metrics=metrics)

    @hookimpl
    def on_train_end(self, summary: Mapping[str, float | str]) -> None:
        self._keep("on_train_end", summary=summary)

    @hookimpl
    def on_run_end(self, status: Status, time: float) -> None:
        self._keep("on_run_end", status=status, time=time)

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        self._keep("on_params", params=params)

    @hookimpl
    def on_scalars(self, rows: Sequence[Row]) -> None:
        self._keep("on_scalars", rows=rows)

    @hookimpl
    def on_media(self, media: Media) -> None:
        self._keep("on_media", media=media)

    @hookimpl
    def on_artifact(self, artifact: Artifact) -> None:
        self._keep("on_artifact", artifact=artifact)

    @hookimpl
    def on_input(self, input: Input) -> None:
        self._keep("on_input", input=input)

    @hookimpl
    def on_summary(self, summary: Mapping[str, float | str], step: int, time: float) -> None:
        self._keep("on_summary", summary=summary, step=step, time=time)

    @hookimpl
    def on_axes(self, axes: Mapping[str, str]) -> None:
        self._keep("on_axes", axes=axes)

    @hookimpl
    def on_rewind(self, step: int, time: float, checkpoints: Sequence[tuple[str, str]]) -> None:
        self._keep("on_rewind", step=step, time=time, checkpoints=checkpoints)

    @hookimpl
    def on_alert(self, text: str, step: int, time: float) -> None:
        self._keep("on_alert", text=text, step=step, time=time)

    @hookimpl
    def on_error(self, traceback: str, step: int, time: float) -> None:
        self._keep("on_error", traceback=traceback, step=step, time=time)

    @hookimpl
    def on_edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        self._keep("on_edit", name=name, tags=tags, note=note)

    @hookimpl
    def on_flush(self) -> None:
        self._keep("on_flush")

    @hookimpl
    def on_close(self) -> None:
        self._keep("on_close")
