"""Carrying one run's journal to one tracker. Workers, inline trackers and `trackhub sync` all use this."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
from collections.abc import Callable

import msgspec

from trackhub._base.errors import AccessDenied, RunRefused, SetupError
from trackhub._base.leases import Lease
from trackhub._base.messages import describe, encodable
from trackhub._base.secrets import mask_text
from trackhub._contract.info import Identity
from trackhub._delivery.back_off import BackOff
from trackhub._delivery.cursor import AttemptCursor, Cursor, write_cursor
from trackhub._delivery.heartbeats import Heartbeats
from trackhub._delivery.host import Host
from trackhub._delivery.instance import Instance
from trackhub._delivery.open_attempt import TURN_SECONDS, AttemptPhase, OpenAttempt
from trackhub._delivery.progress import DeliveryPhase, Progress
from trackhub._delivery.uploads import Uploads
from trackhub._journal.folder import RunFolder
from trackhub._journal.order import start_of_prelude
from trackhub._journal.replay import Phase
from trackhub._journal.silence import silence_of
from trackhub._setup.discovery import Installed, Plugin
from trackhub._setup.targets import Target, saved_targets

_IMPORT_SECONDS = 300.0
_TRIES_WHEN_DENIED = 4
"""How often refused credentials are tried once the trainer has ended. Nothing renews them then."""


class Delivery:
    def __init__(
        self,
        folder: RunFolder,
        target: Target,
        host: Host,
        *,
        for_trainer: bool,
        preload: Callable[[Plugin], None] = Plugin.preload,
        has_done_enough: Callable[[int], bool] = lambda step: False,
    ) -> None:
        """`for_trainer` is true if the trainer started this delivery. The trainer restores a removed run folder.

        `has_done_enough` is told the step of each record that is passed on, and can end the turn early.
        """
        self._preload, self._has_done_enough = preload, has_done_enough
        self.progress = Progress()
        self.last_fault: BaseException | None = None
        self._for_trainer = for_trainer
        self._acknowledged: bytes | None = None
        self._has_local_store = False
        self._folder = folder
        self._target = target
        self._host = host
        self._lock = Lease(self._target.folder_in(folder) / "lock")
        self._plugin: Plugin | None = None
        self._current: OpenAttempt | None = None
        self._uploads = Uploads(host, self._log)
        self._back_off = BackOff()
        self._failed_at = 0
        self._awaited_until = 0.0
        self.heartbeats, self._is_advancing = Heartbeats(folder, target), False
        self._lock.after_beat = self._beat_if_working
        self._final_sizes: dict[int, dict[str, int]] | None = None
        """The segments' sizes when the trainer ended. Guests may log for ever, and deliver the rest themselves."""

    @property
    def native(self) -> object:
        return getattr(self._current and self._current.instance.plugin, "native", None)

    @property
    def over(self) -> bool:
        # The lock must outlast the last upload, or a `trackhub sync` could send the same file beside it.
        return (self.progress.done or self.progress.refused) and not self._uploads.is_running

    @property
    def is_unacknowledged(self) -> bool:
        return bool(self._current and self._current.unacknowledged)

    @property
    def _is_awaited(self) -> bool:
        return not self._for_trainer or time.monotonic() < self._awaited_until

    def is_superseded(self) -> bool:
        """Whether only uploads are left, and a later attempt's delivery waits to take them over."""
        return bool(self._current and self._current.is_ending and not self._current.unacknowledged) and any(
            each.name == self._target.name and each.last_attempt > self._target.last_attempt
            for each in saved_targets(self._folder, lambda _: None, with_notifiers=True)
        )

    def hurry(self) -> None:
        self._awaited_until = time.monotonic() + TURN_SECONDS
        self._back_off.hurry()
        self._uploads.hurry()

    def note_cpu_wait(self, seconds: float) -> None:
        """Note how long the process has waited for a CPU core in all. That time does not count against an upload."""
        self._uploads.cpu_wait = seconds

    def advance(self, *, sends: bool = True) -> bool:
        """Deliver for about a second. Return whether there is more to do at once.

        Without `sends`, only ask the tracker how much of what it was given it has stored by now.
        """
        self.progress.is_uploading = self._uploads.is_working
        if self.progress.done or self.progress.refused or self._back_off.is_waiting:
            return False
        try:
            self._is_advancing = True
            if self._is_removed():
                return False
            if self._lock.is_lost:
                self._start_afresh()
            if not self._lock.acquire():
                # Another process is delivering the run, so report its progress as this delivery's.
                self._note(Cursor.load(self._folder, self._target))
                self.progress.is_uploading = self.heartbeats.is_holder_busy(self.progress.reach)
                return False
            if not self._current:
                self._open_next_attempt(Cursor.load(self._folder, self._target))
            if self._current and not sends:
                self._acknowledge(self._current)
            return bool(self._current and sends and self._pump(self._current))
        except (Exception, SystemExit) as error:
            self._fail(error)
            return False
        except BaseException:
            # After Ctrl-C it is unknown what an inline tracker has stored, so start again from the cursor.
            self._close_instance()
            raise
        finally:
            self._is_advancing, self.progress.is_upload_denied = False, self._uploads.denied
            if self.over:
                self.close()

    def close(self) -> None:
        self._close_instance()
        self._lock.release()

    def _beat_if_working(self) -> None:
        if (self._is_advancing or self.progress.is_uploading) and not self.progress.error:
            self.heartbeats.working.beat()

    def _segments(self) -> dict[int, dict[str, int]]:
        return self._final_sizes or self._folder.segments()

    def _is_removed(self) -> bool:
        folder, target = self._folder, self._target
        return self._for_trainer and not (folder.is_there(target.last_attempt) and target.is_saved(folder))

    def _start_afresh(self) -> None:
        """Recover from a lost lock: another node has delivered meanwhile, or the run's folder was removed."""
        folder, target = self._folder, self._target
        was_removed, self._final_sizes = not self._lock.path.exists(), None
        # `git clean` takes a tracker's own folder too, and then the journal has to fill it again.
        lost_store = was_removed and self._has_local_store and not _is_on_disk(target.location)
        if was_removed and not lost_store and self._current:
            with contextlib.suppress(Exception):
                self._acknowledge(self._current)
        self._close_instance()
        if lost_store:
            self._host.warn(f"{target.location} was removed too, so it gets the run's journal again.")
            Cursor(target.location, target.fingerprint).save(folder, target)
            self._host.abort()  # An SDK keeps its connections to the old store for as long as its process lives.
        elif was_removed and self._acknowledged:
            write_cursor(self._acknowledged, folder, target)
            cursor = Cursor.load(folder, target)
            cursor.forget_removed(folder.segments())
            cursor.save(folder, target)
        self._lock.release()

    def _open_next_attempt(self, cursor: Cursor) -> None:
        segments = self._segments()
        if not segments:
            raise RunRefused(f"The journal in {self._folder.path} is gone.")
        while (number := cursor.next_attempt(segments, self._target.last_attempt)) is not None:
            if identity := self._identity(number, segments[number]):
                self._note(cursor)
                if self._open(number, identity, cursor):
                    return
            cursor.attempts[number] = AttemptCursor(seen=sum(segments[number].values()), ended=True)
            cursor.save(self._folder, self._target)
        self._note(cursor)

    def _identity(self, number: int, sizes: dict[str, int]) -> Identity | None:
        if identity := self._folder.identity(number):
            return identity
        if next(self._folder.read(sizes, {}, self._host.warn), None):
            raise RunRefused(
                f"Both copies of the head of attempt {number} in {self._folder.path} are damaged."
            )
        return None

    def _open(self, number: int, identity: Identity, cursor: Cursor) -> bool:
        """Return False if the attempt has nothing for this plugin."""
        if not self._plugin:
            self._host.allow(_IMPORT_SECONDS)
            plugin = Installed().get(self._target.choice.plugin)
            self._preload(plugin)
            self._plugin = plugin
            self._host.allow(0)
        own_attempt = number == self._target.last_attempt
        hooks = self._plugin.build((self._target if own_attempt else self._target.as_stored()).options)
        edit_only = self._folder.is_edit_only(number)
        if edit_only and not hooks.has("on_edit") and not cursor.uploads:
            return False
        has_earlier_environment = identity != self._folder.identity_as_written(number)
        # Trackers store an attempt's command and commit only once. Until a reopened run trains it has the earlier
        # ones, so that part is shown as a separate attempt, which started a moment before.
        started = start_of_prelude(identity.started) if has_earlier_environment else identity.started
        shown = msgspec.structs.replace(identity, started=started)
        instance = Instance(hooks, self._folder, shown, self._target, cursor, self._host, number)
        self._current = OpenAttempt(self._folder, number, identity, cursor, instance)
        attempt = self._current.attempt
        if attempt.has_earlier_environment and not has_earlier_environment:
            attempt.so_far.phase = Phase.NEW
        elif edit_only and hooks.has("on_edit"):
            attempt.so_far.phase = Phase.TRAINED
        attempt.has_earlier_environment = has_earlier_environment
        instance.open()
        if (held := attempt.held_provenance) and not has_earlier_environment:
            attempt.held_provenance = None
            if record := self._folder.record(number, held):
                self._current.replay.feed(held, record)
        self._uploads.instance = instance
        self.progress.link = cursor.link
        self._acknowledge(self._current)
        return True

    def _pump(self, current: OpenAttempt) -> bool:
        attempt = current.attempt
        # Ask before reading, since the trainer may write its last records and end at any moment.
        over = attempt.ending is not None or not (self._folder.is_live(current.number) or self._is_removed())
        if not over:
            self._final_sizes = None
        elif not (self._final_sizes or self._is_removed() or self._folder.is_open(self._target.last_attempt)):
            self._final_sizes = self._folder.segments()
        sizes = self._segments().get(current.number, {})
        may_wait = not (over or self._is_awaited)
        more = not attempt.ended and current.feed(
            sizes, self._host, self._failed_at, self._has_done_enough, may_wait=may_wait
        )
        # An inline tracker is opened anew only at the end, since the trainer may hold the SDK's object.
        if current.phase is AttemptPhase.REOPENING and (
            self._host.hook_deadline is not None or (over and not more)
        ):
            self._acknowledge(current)
            self._close_instance()
            return True
        if not over:
            self._offer_console(current)
            if not more and current.instance.has("on_silence"):
                current.instance.call("on_silence", seconds=silence_of(self._folder, current.number))
        elif more and current.phase is AttemptPhase.FOLLOWING and self._for_trainer:
            current.send_status_ahead(self._host)
        self._uploads.holds_work = over and not current.is_ending
        self._uploads.advance()
        if over and not more and not attempt.ended:
            self._end(current)
        self._note_sent(current.cursor.seen + current.is_ending)
        self._watch_uploads(current)
        if current.unacknowledged and not self._acknowledge(current):
            return more
        if attempt.ended:
            self._close_instance()
            if current.cursor.uploads:
                # Pass on the same cursor object, so that an upload in flight is ticked off in it when it ends.
                self._open_next_attempt(current.cursor)
        return more or attempt.ended or (attempt.ending is not None and not current.is_ending)

    def _offer_console(self, current: OpenAttempt) -> None:
        is_under_way = any(each.is_console for each in list(current.cursor.uploads))
        if current.console and not is_under_way and current.console.is_due(over=False):
            if current.unacknowledged:  # First, so that a fault in `on_console` repeats no scalars.
                self._acknowledge(current)
            current.instance.take_console(over=False)
            current.unacknowledged = True

    def _end(self, current: OpenAttempt) -> None:
        """Send the end at once, and again whenever the uploads have settled after that."""
        attempt, uploads = current.attempt, self._uploads
        ending = attempt.ending or (self._folder.status_without_end(current.number), attempt.last_time)
        status, ended_at = ending
        if not current.is_ending:
            if current.unacknowledged and self._failed_at:
                self._acknowledge(current)
            current.replay.wind_up(status)
            if current.console and current.console.is_due(over=True):
                current.instance.take_console(over=True)
            uploads.advance()
        # Keep these lines in this order, since an upload's thread can end between any two of them.
        only_work_is_left = all(each.work for each in list(current.cursor.uploads)) and not uploads.is_running
        uploading = uploads.is_under_way
        standing = (uploading, 0 if uploading else uploads.completed)
        if not current.is_ending or standing != current.uploads_at_end:
            current.replay.end(status, ended_at, uploading=uploading)
            current.phase, current.uploads_at_end = AttemptPhase.ENDING, standing
            current.unacknowledged = True
            uploads.holds_work = False
            uploads.advance()  # The hook may have deferred work.
        if (only_work_is_left and not current.cursor.uploads) or self._has_successor(current):
            attempt.ended = current.unacknowledged = True

    def _has_successor(self, current: OpenAttempt) -> bool:
        """Whether a later attempt is still to be opened. Its instance takes over the pending uploads."""
        return any(
            not current.cursor.attempts.get(number, AttemptCursor()).ended and self._folder.identity(number)
            for number in range(current.number + 1, self._target.last_attempt + 1)
        )

    def _watch_uploads(self, current: OpenAttempt) -> None:
        cursor = current.cursor
        if not cursor.uploads:
            cursor.upload_error, self._uploads.denied = None, False
        standing = self._uploads.completed, cursor.upload_error
        if standing != current.uploads_acknowledged:
            current.uploads_acknowledged, current.unacknowledged = standing, True
        if overdue := self._uploads.overdue():
            for upload in [each for each in cursor.uploads if each.id == overdue]:
                upload.overruns += 1
                cursor.upload_error = f"{upload.label}: its upload took too long"
            try:
                self._acknowledge(current)
            finally:
                self._host.abort()

    def _acknowledge(self, current: OpenAttempt) -> bool:
        """Return whether the tracker has acknowledged everything."""
        if (cursor := current.instance.flush(awaited=self._is_awaited)) is None:
            return False
        self._acknowledged = cursor.encode()
        self._has_local_store = self._has_local_store or _is_on_disk(self._target.location)
        write_cursor(self._acknowledged, self._folder, self._target)
        current.unacknowledged = cursor is not current.cursor
        self._note_acknowledged(cursor)
        return not current.unacknowledged

    def _note(self, cursor: Cursor) -> None:
        self._note_acknowledged(cursor)
        if cursor.next_attempt(self._segments(), self._target.last_attempt) is None:
            self.progress.phase, self.progress.error = DeliveryPhase.DONE, None

    def _note_acknowledged(self, cursor: Cursor) -> None:
        progress = self.progress
        if cursor.seen > progress.acknowledged or self._uploads.completed > progress.completed_uploads:
            progress.phase, progress.error, progress.failures = DeliveryPhase.SENDING, None, 0
            self._back_off.reset()
        progress.pending_uploads, progress.upload_error = len(cursor.uploads), cursor.upload_error
        progress.completed_uploads = self._uploads.completed
        progress.acknowledged, progress.rejected, progress.link = cursor.seen, cursor.rejected, cursor.link
        self._note_sent(cursor.seen)

    def _note_sent(self, sent: int) -> None:
        self.progress.sent = max(self.progress.sent, sent)

    def _fail(self, error: BaseException) -> None:
        progress, self.last_fault = self.progress, error
        if self._is_removed():
            self._close_instance()
            return
        if describe(error) != progress.error:
            self._log(error)
        self._final_sizes = None
        self._failed_at = self._folder.size(self._target.last_attempt)
        self._close_instance()
        progress.error = describe(error)
        self._back_off.fail(error)
        progress.failures = self._back_off.failures
        if isinstance(error, AccessDenied):
            is_live = self._folder.is_live(self._target.last_attempt)
            has_hope = is_live or progress.failures < _TRIES_WHEN_DENIED
            progress.phase = DeliveryPhase.DENIED if has_hope else DeliveryPhase.REFUSED
        else:
            is_final = isinstance(error, (RunRefused, SetupError))
            progress.phase = DeliveryPhase.REFUSED if is_final else DeliveryPhase.RETRYING

    def _log(self, error: BaseException) -> None:
        self.last_fault = error
        try:
            with (self._target.folder_in(self._folder) / "worker.log").open("ab") as log:
                text = f"{time.ctime()}\n{''.join(traceback.format_exception(error))}\n"
                log.write(encodable(mask_text(text)).encode())
        except OSError:
            pass

    def _close_instance(self) -> None:
        current, self._current = self._current, None
        self._uploads.instance = None
        if current:
            current.instance.close()


def _is_on_disk(location: str) -> bool:
    """Whether a location is a path that exists, or a URI of one, such as `sqlite:////data/runs.db`."""
    path = location.rpartition("://")[2]
    return os.path.isabs(path) and os.path.exists(path)
