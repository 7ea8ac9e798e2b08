"""A logger for Lightning's Trainer and for Fabric."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from trackhub import Run, Table
from trackhub._contract.names import safe_name
from trackhub._run.opening.resume import Draft
from trackhub._setup import settings
from trackhub._values.params import text_of
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments
from trackhub.integrations.lightning._base import LIGHTNING, Logger
from trackhub.integrations.lightning._callers import Caller
from trackhub.integrations.lightning._fabric import FabricSteps
from trackhub.integrations.lightning._media import named_images
from trackhub.integrations.lightning._run import LateRun
from trackhub.integrations.lightning._settings import as_tuned
from trackhub.integrations.lightning._trainer import TrackhubHooks

__all__ = ["TrackhubLogger"]

_EARLY_CALL = "a request for logger.experiment while the Trainer sets up"


class TrackhubLogger(Logger):
    """Pass it as `Trainer(logger=...)` or `Fabric(loggers=...)`. It needs no callback beside it.

    Args:
        run: A `Run`, which stays open, or the name of a project.
        checkpoints: Log what each `ModelCheckpoint` saves.
        start_arguments: Those of `trackhub.start()`.
    """

    _has_inner_trainer = False
    """Another Trainer with this logger is evaluating in the middle of a training."""

    @takes_start_arguments
    def __init__(self, run: RunOrProject = None, *, checkpoints: bool = True, **start_arguments: Any) -> None:
        super().__init__()
        LIGHTNING.check_version()
        tracking = Tracking(run, start_arguments)
        self._late = LateRun(tracking)
        self._fabric = FabricSteps(self._late)
        self._hooks: TrackhubHooks | None = None
        self._checkpoints = checkpoints
        known = {"project": run.project, "id": run.id} if isinstance(run, Run) else tracking.arguments
        self._name = text_of(known.get("project") or "lightning_logs")
        self._version = text_of(known.get("id") or _name_new_run(tracking))

    @property
    def run(self) -> Run | None:
        """The run, or None before this process has opened it."""
        return self._late.tracking.run

    @property
    def experiment(self) -> Run:
        """The run, which is opened if need be."""
        # The Trainer reads this while it sets up, and ignores the value. That is the logger's only chance to add
        # its callback before a checkpoint is loaded. The run stays closed, as the checkpoint may say which it is.
        if trainer := Caller("experiment").trainer:
            self._attach(trainer)
            return self.run  # type: ignore[return-value]
        return self._late.open()

    @property
    def name(self) -> str:
        """The project. Checkpoints without a `dirpath` go to `<default_root_dir>/<name>/<version>`."""
        return self._name

    @property
    def version(self) -> str:
        """The run's id if that was given. Otherwise a new run's default name, after its `name` if it has one."""
        return self._version

    @property
    def save_dir(self) -> str | None:
        # `trainer.log_dir` is this value, and profilers and LightningCLI need it to be a folder.
        return getattr(Caller("save_dir").trainer or self._late.trainer, "default_root_dir", None)

    @LIGHTNING.guarded
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if self._has_inner_trainer:
            return
        if self._late.trainer and isinstance(params, Mapping):
            with LIGHTNING.guard(self._tracking, lost="the params are those from before any tuning"):
                params = as_tuned(params, self._late.trainer)
        self._late.log_params(params)

    @LIGHTNING.guarded
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._hooks:
            (self._hooks.take_from_inner_trainer if self._has_inner_trainer else self._hooks.take)(
                metrics, step
            )
            return
        caller = Caller("log_metrics")
        if caller.is_lightning and not self._late.has_trainer:
            LIGHTNING.lacks(
                _EARLY_CALL,
                lost="steps are counted from 0, no checkpoint is logged, a stop is ignored and a resume is a new run",
            )
        if self._late.has_trainer and step is None:
            self._late.open().log_summary(metrics)
        else:
            self._fabric.take(metrics, step, is_from_fabric=caller.is_fabric)

    @LIGHTNING.guarded
    def log_image(
        self,
        key: str,
        images: Any,
        step: int | None = None,
        *,
        caption: Iterable[str | None] | str | None = None,
        **others: Any,
    ) -> None:
        """Log a list of images as `key/0`, `key/1` and so on, or a single one as `key`. `caption` has one for each."""
        if self._late.rank:
            return
        self._log_media(named_images(key, images, caption), step)
        if others:
            self._late.open().warn(f"log_image() does not take {min(others)}=, which is left out.")

    @LIGHTNING.guarded
    def log_table(
        self,
        key: str,
        columns: Iterable[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log `columns` and the rows in `data`, or a `dataframe`, as a `Table`."""
        if not self._late.rank:
            self._log_media({key: Table(data if dataframe is None else dataframe, columns=columns)}, step)

    def log_text(
        self,
        key: str,
        columns: Iterable[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log rows of text, as `log_table()` does."""
        self.log_table(key, columns, data, dataframe, step)

    @LIGHTNING.guarded
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Log nothing. If the Trainer has not read `experiment` while setting up, the logger attaches to it here."""
        if not self._hooks and Caller("log_graph").is_lightning:
            LIGHTNING.lacks(_EARLY_CALL, lost="a resumed training continues its run only with id=")
            if hooks := self._attach(model.trainer):
                hooks.on_fit_start(model.trainer, model)

    @LIGHTNING.guarded
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._hooks and not self._has_inner_trainer:
            self._hooks.after_save(checkpoint_callback)

    @LIGHTNING.guarded
    def finalize(self, status: str) -> None:
        """Finish a run of the logger's own. The Trainer calls this; with Fabric, you may."""
        hooks = self._hooks
        if self._has_inner_trainer:
            self._has_inner_trainer = False
            return
        if hooks and status == "finished":
            return  # SLURM's requeue signal. A checkpoint follows, and training goes on until SIGTERM.
        self._fabric.settle_held_row()
        self._hooks = None
        error = hooks.detach() if hooks else None
        if status == "failed":
            self._late.close(error or sys.exc_info()[1] or RuntimeError())
        else:
            self._late.close(None)

    def state_dict(self) -> dict[str, Any]:
        """For Fabric, which saves and loads the logger as part of a state: `{"trackhub": logger, ...}`."""
        self._fabric.count_held_row()
        return (self.run or self._late.open()).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the run of `state`, unless this logger has logged values already."""
        self._fabric.resume(state)

    def __getstate__(self) -> dict[str, Any]:
        # The hooks are left out, since a copy of the logger gets new ones from its own Trainer.
        return vars(self) | {
            "_late": self._late.for_pickle(),
            "_fabric": self._fabric.names_at_step,
            "_hooks": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_late"], dict):
            self._late = LateRun.from_pickle(state["_late"])
            self._fabric = FabricSteps(self._late)
            self._fabric.names_at_step.update(state["_fabric"])

    @property
    def _tracking(self) -> Tracking:
        return self._late.tracking

    @LIGHTNING.guarded
    def _attach(self, trainer: Any) -> TrackhubHooks | None:
        if self._hooks and self._hooks.is_interrupted_by(trainer):
            self._has_inner_trainer = True
            return None
        self._hooks = TrackhubHooks(self, self._late, trainer, checkpoints=self._checkpoints)
        return self._hooks

    def _log_media(self, values: Mapping[str, Any], step: int | None) -> None:
        if self._hooks:
            self.log_metrics(values, step)
        else:  # Unlike Fabric's numbers, a picture or a table begins no step.
            self._late.open().log(values, step=step)


def _name_new_run(tracking: Tracking) -> str:
    """Lightning needs its folder's name before the run can open. Two launches with one `name` get two folders."""
    draft = tracking.draft = Draft()
    if name := settings.load(name=tracking.arguments.get("name")).name:
        word = safe_name(name, lambda text: re.sub(r"[^\w.-]+", "_", text), max_bytes=100)
        return f"{word}-{draft.name}"
    return draft.name
