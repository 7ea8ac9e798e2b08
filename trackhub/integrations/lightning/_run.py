"""The logger's run, which opens only once a checkpoint has had the chance to say which run it is."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from trackhub import Run, SetupError
from trackhub._base.messages import warn
from trackhub._contract.names import flatten, merge
from trackhub._journal.folder import RunFolder
from trackhub._journal.status import status_after
from trackhub._run.controls import controls
from trackhub._setup import settings
from trackhub._values.params import plain_params
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.tracking import State, Tracking, goes_on_from, with_params
from trackhub.integrations.lightning._base import rank_zero_only


class LateRun:
    first_scores: Mapping[str, float] = MappingProxyType({})
    """The scores of a `trainer.validate()` since the last training. A training from step 0 logs them there."""

    def __init__(self, tracking: Tracking) -> None:
        self.tracking = tracking
        self.saved: State | None = None
        """The state in the checkpoint that was loaded for training, until the run has gone back to it."""
        self.trainer: Any = None
        """The Trainer, while one of its methods runs."""
        self.has_trainer = False
        self.validated: set[str] = set()
        """The names that `trainer.validate()` has put in the summary."""
        self._params: dict[str, Any] = {}
        self._home = os.getpid()
        # A spawned or forked rank 0 writes the run's state here, since Lightning does not send its logger back.
        self._note = Path(tempfile.gettempdir(), f"trackhub-{os.urandom(16).hex()}.json")
        weakref.finalize(self, _remove, self._note, self._home)

    def for_pickle(self) -> dict[str, Any]:
        return vars(self) | {"tracking": self.tracking.for_pickle(), "trainer": None}

    @classmethod
    def from_pickle(cls, saved: Mapping[str, Any]) -> LateRun:
        late = cls.__new__(cls)
        vars(late).update(saved)
        if isinstance(saved["tracking"], dict):
            late.tracking = Tracking.from_pickle(saved["tracking"])
        return late

    def attach(self, trainer: Any) -> None:
        self.trainer, self.has_trainer = trainer, True
        self._follow_child()

    def open(self) -> Run:
        tracking = self.tracking
        if not tracking.is_open:
            self._follow_child()
            opened = tracking.open(resume=with_params(self.saved, self._settings), rank=self.rank)
            if os.getpid() != self._home:
                state_file.write(opened, self._note, {"id": opened.id})
                # A forked process runs no `atexit` handlers, and Lightning reports exceptions only in the parent.
                multiprocessing.util.Finalize(None, self._close_with_process, exitpriority=0)
        run = tracking.open()
        if self.trainer:
            run.extras.update(model=self.trainer.lightning_module, trainer=self.trainer)
        params, self._params = self._params, {}
        run.log_params(params)
        return run

    def begin(self, step: int, epoch: int) -> Run:
        tracking, saved = self.tracking, self.saved
        run = self.open()
        is_chosen = not tracking.owns_run or tracking.arguments.keys() & {"id", "resume", "fork"}
        if saved and not (is_chosen or run.rank or goes_on_from(run, saved)):
            run.warn(
                "The logger's run was used before the checkpoint was loaded, so this is a new run and not "
                f"{saved['run']['id']}. Use it from on_fit_start on, or give the logger an id=."
            )
        self.saved = None
        return tracking.begin(step=step, epoch=epoch, resume=saved, counts_steps=True, rank=self.rank)

    def log_params(self, params: Any, *, as_defaults: bool = False) -> None:
        plain = plain_params(params, warn)
        self._params = merge(plain, self._params) if as_defaults else merge(self._params, plain)
        if self.tracking.is_open:
            self.open()

    def close(self, error: BaseException | None) -> None:
        if self._params and not (error or self.has_trainer or self._note.exists()):
            self.open()
        if isinstance(error, Exception) and not self.tracking.is_open and os.getpid() == self._home:
            self._reopen_childs_run()
        run = self.tracking.run
        if run and self.tracking.is_open:
            self.saved = None
            self.tracking.close(error)
            if os.getpid() != self._home:
                note = {"id": run.id, "state": run.state_dict(), "status": status_after(error)}
                note["first_scores"] = dict(self.first_scores)
                state_file.write(run, self._note, note)

    @property
    def rank(self) -> int:
        return int(self.trainer.global_rank if self.trainer else rank_zero_only.rank)

    def _settings(self) -> dict[str, Any]:
        """The params that are not logged yet, without the checkpoints' folder, which changes at each launch."""
        return {
            name: value for name, value in flatten(self._params).items() if name != "trainer/checkpoint_dir"
        }

    def _follow_child(self) -> None:
        if (note := state_file.read(self._note)) and "state" in note:
            self.tracking.follow(note["state"])
            self.first_scores = note.get("first_scores", {})
            self.validated.update(self.first_scores)
            _remove(self._note, self._home)

    def _reopen_childs_run(self) -> None:
        """Mark the run as failed. When a rank crashes, the launcher kills the others, so only this process knows."""
        note = state_file.read(self._note)
        if not note or note.get("status") == "failed" or self.tracking.arguments.get("resume"):
            return
        folder = RunFolder(settings.load(dir=self.tracking.arguments.get("dir")).dir / note["id"])
        try:
            if folder.status_without_end(folder.newest()[0]) == "failed":
                return  # The rank has reported it.
            self._follow_child()
            controls(self.tracking.open(id=note["id"], rank=self.rank)).let_failure_count()
        except SetupError as error:
            warn(f"The run {note['id']} is not marked as failed. {error}")

    def _close_with_process(self) -> None:
        # PyTorch's launcher turns an exception into `sys.exit(1)`, and swallows Ctrl-C.
        self.close(as_ending(sys.exc_info()[1]) or (KeyboardInterrupt() if self.trainer else None))


def as_ending(error: BaseException | None) -> BaseException | None:
    """Lightning's exception for SIGTERM is an exit without a code, which would be taken for a success."""
    return KeyboardInterrupt() if type(error).__name__ == "SIGTERMException" else error


def _remove(note: Path, home: int) -> None:
    if os.getpid() == home:
        with contextlib.suppress(OSError):
            note.unlink()
