"""Keeps the SDK's run open for an attempt, learns what the run already holds, and ends it."""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import wandb

from trackhub.plugin import Attempts, Status, TrackerRun, in_worker
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import EPOCH, LEDGER, RECEIPT, STEP
from trackhub_wandb._format.records import BLOCK
from trackhub_wandb._sdk import runs
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store import limits, resuming
from trackhub_wandb._store.config import Config
from trackhub_wandb._store.ledger import Labels, StoredRun
from trackhub_wandb._store.offline import OfflineStore, mark_synced
from trackhub_wandb._store.online import OnlineStore, note_existence, try_look
from trackhub_wandb._store.receipts import Receipts

# By W&B's id. The SDK goes on trying after its session is closed, and until then the id is in use.
_finishing: dict[str, Future[bool]] = {}
# Before wandb 0.19.10 a process has one run at a time, so its sessions take turns.
_turn_lock = threading.RLock()
_has_the_turn: list[Session] = []


class Phase(enum.Enum):
    IDLE = "The SDK has no run open for this session, and the store holds everything."
    OPEN = "The SDK's run takes data."
    FINISHING = "The SDK is sending the rest, and then the exit code."
    CHECKING = "The SDK is done, and only the store can tell whether it succeeded."
    CLOSED = "The instance is over."


class Session:
    """`users_run` is the SDK's run that the user has opened, if that is to be joined."""

    native: Any = None

    def __init__(self, run: TrackerRun, target: Target, users_run: Any = None) -> None:
        self.run = run
        self.target = target
        self.joined = users_run is not None
        self.online = target.mode == "online"
        self.phase = Phase.IDLE
        self.lock = threading.RLock() if runs.RUNS_SIDE_BY_SIDE else _turn_lock
        """Hold it for each use of the SDK's run or the store, since artifacts come from another thread."""
        self.store: OnlineStore | OfflineStore = (
            OnlineStore(target, patient=False)
            if self.online
            else OfflineStore(Path(target.folder), str(target.id))
        )
        self.defined: set[str] = set()
        """The series and charts that this opening has declared."""
        self._users_run = users_run
        self._cleanup = contextlib.ExitStack()
        self._is_loaded = False
        self._stopped = threading.Event()
        self._looked_at = self._pushed_at = 0.0

    def open(self) -> Any:
        """Return the SDK's run. The run is opened again for what comes after the end, such as a file that failed."""
        if self.phase is Phase.CLOSED:
            raise ConnectionError("The W&B run has been closed.")
        if self.phase is not Phase.OPEN:
            self._wait_until_idle()
            held = self._join() if self.joined else self._resume() if self.online else self._begin_folder()
            self._begin(held)
        return self.native

    def _join(self) -> StoredRun:
        """Ask the user's SDK run and not the store, since it will still send whatever it has been given."""
        self.native = self._users_run
        return resuming.sdk_view(self.native)

    def _resume(self) -> StoredRun:
        assert isinstance(self.store, OnlineStore)
        run, target = self.run, self.target
        if before := try_look(run, target, self.store):
            resuming.check_resumable(run, target, self.store, before)
        self._start_sdk(Labels(None, [], None))
        try:
            held = resuming.after_resume(run, target, self.store, self.native, before)
        except Exception:
            with contextlib.suppress(Exception):
                self._finish_sdk(resuming.sdk_view(self.native).ledger.status)
            raise
        mark_synced(Path(target.folder), str(target.id), run)
        return held

    def _begin_folder(self) -> StoredRun:
        assert isinstance(self.store, OfflineStore)
        if not self._is_loaded:
            self.store.lock(self._cleanup)
            # The user's own process may still be writing a run that was once joined.
            self.store.load(repair=not self.target.joined)
            self._is_loaded = True
        self.store.check_clock()
        held = self.store.look()
        keep_held = held.ledger.started > self.run.started
        self._start_sdk(_labels.at_opening(self.run, self.target, held.labels, keep_held=keep_held))
        return held

    def _start_sdk(self, labels: Labels) -> None:
        if (earlier := _finishing.get(str(self.target.id))) and wait([earlier], limits.PATIENCE).not_done:
            raise ConnectionError(f"The SDK is still trying to reach {self.target.location}.")
        if not runs.RUNS_SIDE_BY_SIDE:
            while _has_the_turn:
                _has_the_turn.pop().pause()
            if wandb.run is not None:
                raise ConnectionError(f"wandb {wandb.__version__} cannot open a run beside yours.")
            _has_the_turn.append(self)
        self._stopped.clear()
        self.native = runs.open_run(self.run, self.target, labels, on_stop=self._stopped.set)

    def _begin(self, held: StoredRun) -> None:
        run, native = self.run, self.native
        attempts = Attempts(run, {} if self.joined else {"attempt": held.ledger.started})
        self.is_late = attempts.is_late
        self.is_first_opening = not (self.is_late or run.edit_only) and held.ledger.started != run.started
        self.config = Config(run, native, held, attempts)
        self.receipts = Receipts(run, native, held, self.config, is_late=self.is_late)
        if self.is_first_opening:
            self.receipts.ledger.started, self.receipts.ledger.status = run.started, None
        self.phase, self.defined, self._looked_at = Phase.OPEN, set(), time.monotonic()
        if isinstance(self.store, OfflineStore):
            self.store.follow(Path(native.settings.sync_file))
            self._writes_late = getattr(native.settings, "x_transaction_log_flush_interval", 15) > 1
        if not (self.online or self.joined):
            self._repeat_earlier_folders(held)
        for axis in (STEP, EPOCH):
            native.define_metric(axis, hidden=True)
        self._set_labels(
            _labels.at_opening(run, self.target, held.labels, keep_held=self.is_late or self.joined)
        )
        self.config.send(None)
        self.receipts.send()

    def _repeat_earlier_folders(self, held: StoredRun) -> None:
        """`wandb sync` leaves a run with the summary and the x axes of its last folder alone."""
        assert isinstance(self.store, OfflineStore)
        for name, axis in self.store.axes.items():
            self.native.define_metric(name, step_metric=axis, step_sync=False)
        self.native.summary.update(
            {
                key: value
                for key, value in held.summary.items()
                if key not in (LEDGER, RECEIPT, "_wandb", "_runtime")
            }
        )

    @property
    def labels(self) -> Labels:
        """Inline, the user can change the labels through the SDK's run too."""
        return Labels(self.native.name, list(self.native.tags or ()), self.native.notes)

    def label(self, labels: Labels) -> None:
        self._set_labels(labels)
        self.config.send()
        self.receipts.wrote()

    def _set_labels(self, labels: Labels) -> None:
        # Each assignment is a request.
        native, before = self.native, self.labels
        if labels.name not in (None, before.name):
            native.name = labels.name
        if labels.tags != before.tags:
            native.tags = labels.tags
        if labels.notes not in (None, before.notes):
            native.notes = labels.notes

    def flush(self) -> bool:
        """Tell whether everything is stored."""
        with self.lock:
            if self.phase is Phase.FINISHING:
                self._await_sdk(0.2)
            if self.phase is Phase.FINISHING and (held := self._look_when_due()):
                # The look shows progress, and notices a deleted run, which the SDK would retry for ever.
                self.receipts.compare(held)
            if self.phase is Phase.CHECKING:
                self._check_end()
            if self.phase is not Phase.OPEN:
                return self.phase is Phase.IDLE
            receipts, awaited = self.receipts, self.run.is_awaited
            if self._stopped.is_set():
                self._explain_stop()
            if receipts.confirmed:
                return True
            if receipts.is_due and (awaited or not 0 <= time.time() - receipts.last.time < 1):
                receipts.send(with_ledger=False)
            if not receipts.is_due:
                receipts.await_last(spacing=10 if self.online else 1)
            if self.online:
                self._watch_server()
            else:
                self._watch_file()
            return receipts.confirmed

    def _watch_file(self) -> None:
        now, receipts, awaited = time.monotonic(), self.receipts, self.run.is_awaited
        if self._writes_late:
            if awaited or now - receipts.waiting_since > limits.LAG:
                self.push_file()
            patience = limits.LAG + limits.PATIENCE
        else:
            patience = limits.PATIENCE
        if awaited or now - self._looked_at >= 1:
            self._looked_at = now
            receipts.compare(self.store.look())
            if not (receipts.confirmed or self.joined) and now - receipts.waiting_since > patience:
                raise TimeoutError(
                    f"The SDK has written nothing to {self.target.location} for {patience:.0f} s."
                )

    def push_file(self) -> None:
        """Older releases write the run file only in whole blocks, so fill the block."""
        if self._writes_late and self._pushed_at != self.receipts.last.time:
            self._pushed_at = self.receipts.last.time
            self.native.summary["_trackhub_filler"] = " " * BLOCK
            del self.native.summary["_trackhub_filler"]

    def _watch_server(self) -> None:
        """A late or missing answer only delays the acknowledgement. The SDK does its own retrying."""
        if in_worker():
            self.native.status()  # This call raises if wandb-core has died.
        if not (held := self._look_when_due()):
            return
        self.receipts.compare(held)
        silent_for = time.monotonic() - self.receipts.waiting_since
        if not self.receipts.confirmed and silent_for > limits.LAG:
            message = f"{self.target.location} has shown nothing new for over {limits.LAG:.0f} s."
            if not (runs.REPORTS_LOST_STREAM or self.joined) and silent_for > 3 * limits.LAG:
                raise TimeoutError(message)
            self.run.warn(f"{message} The SDK goes on sending.")
            self.config.send()  # The SDK gives up on the config long before it does on the rows.

    def _look_when_due(self) -> StoredRun | None:
        assert isinstance(self.store, OnlineStore)
        now = time.monotonic()
        pause = (
            min(1 + (now - self.receipts.waiting_since) / 4, 10) if self.run.is_awaited else limits.ASK_EVERY
        )
        if now - self._looked_at < pause:
            return None
        held = try_look(self.run, self.target, self.store)
        # A query that hangs must not take most of the time.
        self._looked_at = time.monotonic() + 5 * (time.monotonic() - now) * (held is None)
        return held

    def _explain_stop(self) -> None:
        """The SDK reports W&B's stop button and the loss of its stream in the same way."""
        assert isinstance(self.store, OnlineStore)
        self._stopped.clear()
        with contextlib.suppress(ConnectionError):
            note_existence(self.run, self.target, self.store.look())
            if self.store.state()[1]:
                return self.run.warn("A stop was requested in W&B. It does not reach the trainer.")
        raise ConnectionError(f"{self.target.location} has refused the run's rows.")

    def foresee_end(self, status: Status) -> None:
        """Note the status for the case that delivery is interrupted. The SDK can send it only after the last row."""
        with self.lock:
            if self.phase is Phase.OPEN and not (self.is_late or self.joined):
                self.receipts.ledger.status = status
                self.receipts.send()

    def end(self, status: Status, *, keep_open: bool) -> None:
        """`keep_open`: files are under way that go through the SDK's run. The hook fires again after them."""
        with self.lock:
            ledger = self.receipts.ledger
            is_mine = not (self.is_late or self.joined or (self.run.edit_only and ledger.status))
            if self.phase is not Phase.OPEN and not (is_mine and ledger.status != status):
                return
            # W&B lets a later point of the same name replace a summary value.
            self.open().summary.update(self.run.state.get("summary", {}))
            if is_mine:
                self.receipts.ledger.status = status
            self.receipts.send()
            if self.joined:
                self.receipts.confirmed = True  # The user's own `finish()` delivers the rest.
            elif not keep_open:
                self.config.send()
                self._finish_sdk(self.receipts.ledger.status)

    def pause(self) -> None:
        """End the SDK's run, until there is more for it."""
        if self.phase is Phase.OPEN:
            self.receipts.send()
            self._finish_sdk(self.receipts.ledger.status)
        if self.phase is not Phase.CLOSED:
            self._wait_until_idle()

    def close(self) -> None:
        # Whatever does not arrive now was never acknowledged, so it comes again.
        with self.lock, self._cleanup, contextlib.suppress(Exception):
            was, self.phase = self.phase, Phase.CLOSED
            if was is Phase.OPEN and not self.joined:
                with contextlib.suppress(Exception):
                    self.receipts.send()
                self._finish_sdk(self.receipts.ledger.status)
                self.phase = Phase.CLOSED
                wait([self._finished], limits.PATIENCE)

    def _finish_sdk(self, status: Status | None) -> None:
        """`finish()` lasts as long as an outage does, and a worker has other runs to serve."""
        native, wandb_id = self.native, str(self.target.id)
        finished = self._finished = _finishing[wandb_id] = Future[bool]()

        def finish() -> None:
            try:
                finished.set_result(runs.finish(native, status))
            except BaseException as error:
                finished.set_exception(error)
                if isinstance(error, KeyboardInterrupt):
                    raise
            finally:
                _finishing.pop(wandb_id, None)

        if self.phase is Phase.OPEN:
            self.phase, self._looked_at = Phase.FINISHING, time.monotonic()
        if in_worker() and self.online:
            threading.Thread(target=finish, name="trackhub-wandb-finish", daemon=True).start()
        else:
            finish()

    def _await_sdk(self, seconds: float) -> None:
        if wait([self._finished], seconds).done:
            self.phase = Phase.IDLE if self._finished.result() else Phase.CHECKING
            self._looked_at, self.receipts.waiting_since = 0.0, time.monotonic()

    def _wait_until_idle(self) -> None:
        deadline = time.monotonic() + limits.PATIENCE
        while self.phase is not Phase.IDLE:
            if time.monotonic() > deadline:
                raise ConnectionError(f"{self.target.location} does not show the end of the run yet.")
            if self.phase is Phase.FINISHING:
                self._await_sdk(0.2)
            else:
                self._looked_at = 0.0
                self._check_end()
                time.sleep(self.online and self.phase is Phase.CHECKING)

    def _check_end(self) -> None:
        if isinstance(self.store, OfflineStore):
            # Some releases complete the file only after `finish()` has returned.
            while self.store.look() and not self.store.has_ended:
                if time.monotonic() - self.receipts.waiting_since > limits.PATIENCE:
                    raise TimeoutError(f"The SDK has not completed its file in {self.target.location}.")
                time.sleep(0.02)
            self.phase = Phase.IDLE
        elif time.monotonic() - self._looked_at >= 2:
            self._looked_at = time.monotonic()
            self.phase = Phase.IDLE if self._server_has_the_end(self.store) else Phase.CHECKING

    def _server_has_the_end(self, store: OnlineStore) -> bool:
        """Ask the server, since the SDK has reported a stop or is too old to report one."""
        try:
            note_existence(self.run, self.target, held := store.look())
        except ConnectionError:
            if runs.REPORTS_LOST_STREAM:
                raise
            return True  # The SDK's word is all there is.
        self.receipts.compare(held)
        # The summary shares the stream with the rows, and the SDK sends it last.
        if held.receipt == self.receipts.last:
            return True
        was_refused = runs.REPORTS_LOST_STREAM and not store.state()[1]
        if was_refused or time.monotonic() - self.receipts.waiting_since > limits.LAG:
            raise ConnectionError(f"{self.target.location} has refused the run's last rows.")
        return False
