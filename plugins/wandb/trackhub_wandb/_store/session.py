"""Opens one W&B run for an attempt, learns what it already holds, and ends it once all is stored."""

from __future__ import annotations

import contextlib
import glob
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trackhub.plugin import AccessDenied, Attempts, RunRefused, Status, TrackerRun
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import EPOCH, LEDGER, OWN, RECEIPT, STEP
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store import limits
from trackhub_wandb._store.config import Config
from trackhub_wandb._store.file_outlet import FileOutlet
from trackhub_wandb._store.ledger import Held, Labels, Ledger, decode_marks
from trackhub_wandb._store.offline import OfflineStore, mark_synced
from trackhub_wandb._store.outlet import Outlet
from trackhub_wandb._store.receipts import Receipts

if TYPE_CHECKING:
    from trackhub_wandb._sdk import RowStream
    from trackhub_wandb._store.online import OnlineStore

# A server needs seconds to confirm, and limits the rate of questions.
_CONFIRM_ONLINE_EVERY = 15.0
_LONGEST_PAUSE = 4.0
_ONLINE_POLL = 0.5
_OFFLINE_POLL = 0.02


class Session:
    """`users_run` is the SDK's run that the user has opened, if that is to be joined."""

    outlet: Outlet

    def __init__(self, run: TrackerRun, target: Target, users_run: Any = None) -> None:
        self.run = run
        self.target = target
        self.joined = users_run is not None
        self.online = target.mode == "online"
        self.poll = _ONLINE_POLL if self.online else _OFFLINE_POLL
        self.lock = threading.RLock()
        """For each use of the outlet or the store, since an offline artifact is written from another thread."""
        self.ended = self.closed = False
        self.fresh = False
        """Whether it was written to since the last flush, or is about to be. The store need not be asked then."""
        self._users_run = users_run
        self._cleanup = contextlib.ExitStack()
        self._stream: RowStream | None = None
        self._is_open = self._ending = False
        self._paused_at = time.monotonic()
        self._looked_at = 0.0

    def open(self) -> None:
        run = self.run
        self.store = self._open_store()
        held = self._users_view() if self.joined else self.store.look()
        attempts = Attempts(run, {} if self.joined else {"attempt": held.ledger.started})
        self.is_late = attempts.is_late
        self.receipts = Receipts(run, self.target, held, self.store.summary() if self.is_late else {})
        self.is_first_opening = not (self.is_late or run.edit_only) and held.ledger.started != run.started
        if self.is_first_opening:
            self.receipts.ledger.started, self.receipts.ledger.status = run.started, None
        self.config = Config(run, held, attempts)
        self._labels = _labels.at_opening(
            run, self.target, held.labels, keep_held=self.is_late or self.joined
        )

        if not self.joined:
            self._refuse_if_deleted(held)
        if self.is_late and held.running and held.ledger.status is None:
            # Two writers would overwrite each other's rows.
            raise ConnectionError(f"A newer attempt is writing the W&B run {self.target.id}. Sync after it.")
        # A server that lags does not show a run that was begun a moment ago.
        folders = Path(self.target.folder).glob(f"run-*/run-{glob.escape(str(self.target.id))}.wandb")
        may_exist = self.online and (held.exists or run.started != run.created or any(folders))
        self._open_outlet()
        if self.joined:
            self.label(self._labels)
        elif self.online:
            from trackhub_wandb._sdk import RowStream

            if may_exist:
                self._check_up_to_date(held)
            self._stream = RowStream(self.outlet.native)
            mark_synced(Path(self.target.folder), str(self.target.id), run)
        if not (self.joined or self.is_late or run.edit_only):
            self.outlet.describe_trainer()
        self.receipts.send(self.outlet)

    def open_again(self, store: OfflineStore) -> None:
        """Add a folder, for a copy that failed before the end. trackhub then sends the end once more."""
        store.load(repair=False)
        self._open_outlet()
        self._ending = self.ended = False
        self.receipts.send(self.outlet)

    def _open_store(self) -> OnlineStore | OfflineStore:
        if self.online:
            from trackhub_wandb._store.online import connect

            return connect(self.run, self.target)
        store = OfflineStore(Path(self.target.folder), str(self.target.id))
        if not self.joined:
            store.lock(self._cleanup)
            # The user's own process may still be writing a run that was once joined.
            store.load(repair=not self.target.joined)
        return store

    def _open_outlet(self) -> None:
        opened = time.time()
        if isinstance(self.store, OfflineStore) and limits.in_worker():
            self.outlet = FileOutlet(self.run, self.target, self.store, self.config.values, self._labels)
        else:
            from trackhub_wandb import _sdk
            from trackhub_wandb._store import sdk_outlet

            native = self._users_run or _sdk.open_run(self.run, self.target, self.config.values, self._labels)
            self.outlet = sdk_outlet.SdkOutlet(self.run, native)
        self._is_open = True
        if isinstance(self.store, OfflineStore):
            self.store.follow(self.outlet.file, opened)
        for axis in (STEP, EPOCH):
            self.outlet.define(axis, None)
        # `wandb sync` leaves a run with the summary and the x axes of its last folder alone.
        if isinstance(self.store, OfflineStore) and not self.joined:
            for name, axis in self.store.axes().items():
                self.outlet.define(name, axis)
            earlier = self.store.summary().items()
            self.outlet.summary(
                {key: value for key, value in earlier if key not in (LEDGER, RECEIPT, "_wandb")}
            )

    def _users_view(self) -> Held:
        """Ask the user's SDK run and not the store, since it will still send whatever it has been given."""
        native = self._users_run
        summary = dict(native.summary)
        return Held(
            ledger=Ledger.decode(summary.get(LEDGER)),
            last_row=decode_marks(summary.get(OWN)),
            config=dict(native.config),
            labels=Labels(native.name, list(native.tags), native.notes),
        )

    def _check_up_to_date(self, held: Held) -> None:
        """Once the server shows the config that the opening sent, it shows what earlier connections sent too."""
        deadline = time.monotonic() + limits.LAG
        while not self.config.is_in(now := self.store.look()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.target.location} has stored nothing for {limits.LAG:.0f} s.")
            time.sleep(self.poll)
        if (now.row_count, now.ledger) != (held.row_count, held.ledger):
            raise ConnectionError("Rows from an earlier connection were still arriving.")

    def _refuse_if_deleted(self, held: Held) -> None:
        if self.online and not held.exists and self.run.state.get("created") == self.target.id:
            raise RunRefused(f"The W&B run {self.target.id} has been deleted.")

    @property
    def labels(self) -> Labels:
        """Inline, the user can change them through the SDK's run too."""
        native = self.outlet.native
        return Labels(native.name, list(native.tags), native.notes) if native else self._labels

    def label(self, labels: Labels) -> None:
        self._labels = labels
        self.outlet.label(labels)
        self.config.send(self.outlet)
        self.wrote()

    def wrote(self) -> None:
        self.fresh = True
        self.receipts.wrote()

    def flush(self) -> bool:
        """Tell whether everything is stored."""
        with self.lock:
            if self.receipts.confirmed and not self._ending:
                return True
            fresh, self.fresh = self.fresh, False
            overdue = not self.online or time.monotonic() - self._paused_at > _CONFIRM_ONLINE_EVERY
            # The store lags behind steady logging, so a worker waits for it now and then. A trainer never does.
            if limits.in_worker() and overdue:
                self._pause()
            elif not fresh and time.monotonic() - self._looked_at >= self.poll:
                # The SDK goes on retrying for a joined run, and reopening could not help it.
                with contextlib.suppress(*([OSError, AccessDenied] if self.joined else [])):
                    self._check()
            if self._stream and not self.receipts.confirmed:
                self._stream.check()
            self._finish_when_due()
            return self.receipts.confirmed

    def end(self, status: Status, *, uploading: bool) -> None:
        with self.lock:
            if self.ended:
                return
            ledger = self.receipts.ledger
            # W&B lets a later point of the same name replace a summary value.
            self.outlet.summary(self.run.state.get("summary", {}))
            if not (self.is_late or self.joined or (self.run.edit_only and ledger.status)):
                ledger.status = status
            self.receipts.send(self.outlet)
            if self.joined:
                self.receipts.confirmed = True  # The user's own `finish()` delivers the rest.
            # Offline, the run file stays open for the copies, or they would need another folder.
            elif self.online or not uploading:
                self._ending = True
                self._pause()

    def close(self) -> None:
        with self.lock, self._cleanup:
            self.closed = True
            if self._is_open and not self.joined and not self.ended:
                self.ended = True
                # Whatever does not arrive now was never acknowledged, so it comes again.
                with contextlib.suppress(Exception):
                    if self.receipts.is_due:
                        self.receipts.send(self.outlet)
                with contextlib.suppress(Exception):
                    self.outlet.end(self.receipts.ledger.status)

    def _finish_when_due(self) -> None:
        # Online, the SDK's finish has a fixed deadline, which a backlog would exceed.
        if self._ending and (not self.online or self.receipts.has_all_rows):
            self.receipts.send(self.outlet)
            self._ending, self.ended = False, True
            # It also returns normally after giving up, so the store is asked for that receipt.
            self.outlet.end(self.receipts.ledger.status)

    def _pause(self) -> None:
        """Wait for the store, but not for so long that a server which lags holds up new points."""
        deadline = time.monotonic() + _LONGEST_PAUSE
        while True:
            self._finish_when_due()
            if (self._check() and not self._ending) or time.monotonic() > deadline:
                break
            time.sleep(self.poll)
        self._paused_at = time.monotonic()

    def _check(self) -> bool:
        if self.receipts.is_due and not self.ended:
            self.receipts.send(self.outlet, with_ledger=False)
        self._looked_at = time.monotonic()
        held = self.store.look()
        if held.exists:
            self.run.state["created"] = self.target.id
        self._refuse_if_deleted(held)
        if confirmed := self.receipts.compare(held, has_config=self.config.is_in(held)):
            self._paused_at = time.monotonic()
        return confirmed
