"""What a live run is made of. `Run` and `Controls` are two views of the same parts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._contract.data import Status
from trackhub._contract.info import Identity
from trackhub._delivery.state import DeliveryState
from trackhub._journal.records import Kind, alert_text
from trackhub._journal.replay import RunSoFar
from trackhub._run.context.run_context import RunContext
from trackhub._run.ending.stop import Stop
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.logging.file_log import FileLog, StrPath
from trackhub._run.logging.held_values import HeldValues
from trackhub._run.logging.input_log import InputLog
from trackhub._run.logging.recorder import Recorder
from trackhub._run.logging.shared_rankings import SharedRankings
from trackhub._run.logging.timeline import Timeline
from trackhub._run.opening.resume import History, SavedState, without_files
from trackhub._run.other_ranks.peers import Peers
from trackhub._setup.targets import Choice
from trackhub._values.scalars import whole_number
from trackhub._workers.process import Context
from trackhub._workers.trackers import Trackers

_STATE_WAITS_SECONDS = 1.0
"""How long `state_dict()` waits for other ranks' values. It is short, since they may be at a barrier until the save."""


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """A run's resolved settings, which its children and its copies inherit."""

    root: Path
    rank: int
    records: bool
    strict: bool
    timeout: float
    trackers: list[Choice]
    resolved: dict[str, dict[str, Any]] = {}
    """Each tracker's resolved options, so that a child goes where its parent went, whatever has changed since."""
    context: Context | None
    console: bool = True
    send_diff: bool = False
    send_console: bool | None = None

    def portable(self) -> Setup:
        """Return a copy to pickle. It lacks the environment and notifiers, which hold secrets, and inline trackers."""
        return msgspec.structs.replace(
            self,
            context=None,
            trackers=[each for each in self.trackers if not (each.inline or each.notifies)],
        )


class Parts:
    def __init__(
        self, identity: Identity, setup: Setup, recorder: Recorder, history: History, warn: WarnOnce
    ) -> None:
        self.identity = identity
        self.names = history.names
        """The names that the run has had."""
        self.setup = setup
        self.recorder = recorder
        self.warn = warn
        self.dir = setup.root / identity.id
        self.rankings = SharedRankings(recorder, history.checkpoints)
        self.timeline = Timeline(recorder, history, self.rankings, warn)
        self.held = HeldValues(recorder, self.timeline, warn)
        self.files = FileLog(recorder, self.dir, self.rankings, self.timeline, warn)
        self.stop = Stop(self.timeline, is_recorded=not recorder.joiner)
        self.inputs = InputLog(recorder, warn)
        self.context = RunContext(recorder)
        self.peers = Peers(setup.rank, setup.timeout, recorder, self.timeline, self.context, warn)
        recorder.so_far = RunSoFar(history.so_far.params, history.so_far.summary)
        self.status: Status | None = None
        """The status that was written to the journal, or None until the attempt has ended."""
        self.error: BaseException | None = None
        """The exception that is ending the run, if that is not the one being handled."""
        self.waiter: Trackers | None = None
        """If set, `finish()` does not wait for delivery or print its last line. Whoever set this does both later."""
        self.plugin_states: dict[str, dict[str, Any]] = {}
        self.parent: Parts | None = None
        """Set while the parent is open in this process, and so will wait for this run's delivery."""
        self.open_children: list[Callable[[Status], object]] = []
        """The `finish` method of each open child run."""
        self._saved_identity: tuple[Identity | None, Any] = None, None

    def alert(self, text: str) -> None:
        text = alert_text(text)
        if self.setup.rank:
            self.warn(f"Only rank 0 records an alert. Rank {self.setup.rank} says: {text}", key="alert")
        self.recorder.emit(Kind.ALERT, {"text": text})

    def log_checkpoint(
        self,
        path: StrPath,
        name: str | None,
        metric: str | None,
        mode: Mode | None,
        score: float | None,
        keep: int,
        step: int | None,
    ) -> None:
        if self.setup.rank and metric not in self.timeline.latest and score is None:
            return  # Often only rank 0 validates.
        if metric and score is None:
            self.peers.settle(metric)
        if step is not None:
            if (whole := whole_number(step)) is None:
                raise ValueError(f"step= must be a whole number from 0 up; got {step!r}.")
            step = whole
            if metric and score is None:
                score = self.timeline.value_at(metric, step)
        self.files.promise(name, metric, mode, score, keep, step, is_late=step is not None)(path)

    def wait_for_trackers(self, timeout: float | None) -> dict[str, DeliveryState]:
        self.timeline.backlog.wait()
        began = time.monotonic()
        self.peers.settle(at_most=math.inf if timeout is None else timeout)
        timeout = timeout and max(timeout - (time.monotonic() - began), 0)
        self.recorder.restore_folder()
        trackers = self.recorder.guest.delivery if self.recorder.guest else self.recorder.trackers
        return trackers.wait(timeout) if trackers else {}

    def state_dict(self, epoch_done: bool) -> dict[str, Any]:
        self.peers.settle(at_most=_STATE_WAITS_SECONDS)
        self.rankings.refresh()
        return dict(msgspec.json.decode(self.state_json(epoch_done)))

    def state_json(self, epoch_done: bool) -> bytes:
        with self.recorder.lock:
            if self._saved_identity[0] is not self.identity:
                without_environment = msgspec.structs.replace(self.identity, environment={})
                self._saved_identity = self.identity, msgspec.Raw(msgspec.json.encode(without_environment))
            latest, clock = self.timeline.latest, self.timeline.saved_clock(epoch_done)
            if not math.isfinite(sum(latest.values())):
                latest = {name: value for name, value in latest.items() if math.isfinite(value)}
            saved = SavedState(
                run=self._saved_identity[1],
                clock=clock,
                latest=latest,
                checkpoints=[*map(without_files, self.rankings.checkpoints.rankings.values())],
                plugins=self.plugin_states,
                former_names=sorted(self.names - {self.identity.name}),
                repeats_epoch=clock != self.recorder.clock,
                logged_step=self.timeline.logged_step,
            )
            return msgspec.json.encode(saved)
