"""One open instance of a tracker plugin."""

from __future__ import annotations

import contextlib
import hashlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trackhub._base.errors import RecordRejected
from trackhub._base.messages import describe
from trackhub._base.secrets import mask_location
from trackhub._contract.data import RecordId
from trackhub._contract.hooks import Hooks
from trackhub._contract.info import Identity, TrackerRun
from trackhub._delivery.cursor import AttemptCursor, Cursor, Upload
from trackhub._delivery.host import Host
from trackhub._journal.console import console_of, printed
from trackhub._journal.folder import RunFolder
from trackhub._journal.freed import freed
from trackhub._journal.records import Edit, Record
from trackhub._journal.replay import Version, media_in
from trackhub._journal.snapshots import StoredFile, pinned
from trackhub._journal.tables import GrowingTable
from trackhub._setup.targets import Target, saved_targets

# An upload that is slower than this counts as hung.
_BYTES_PER_SECOND = 250_000


def seconds_to_upload(version: Version | None) -> float:
    return version.file.size / _BYTES_PER_SECOND if version else 0.0


class _Run(TrackerRun):
    def __init__(
        self, identity: Identity, folder: RunFolder, cursor: Cursor, host: Host, attempt: int
    ) -> None:
        super().__init__(identity, folder.path, cursor.state, host.warn)
        self._cursor = cursor
        self._attempt = attempt
        self._folder = folder
        self._edit_only = folder.is_edit_only(attempt)
        self.awaited = False
        self.acknowledged: Cursor | None = None

    @property
    def name(self) -> str:
        return self._edited().name

    @property
    def tags(self) -> tuple[str, ...]:
        return self._edited().tags

    @property
    def edit_only(self) -> bool:
        return self._edit_only

    @property
    def files_freed(self) -> bool:
        return bool(freed(self._folder))

    @property
    def keeps_status(self) -> bool:
        return self._folder.prior_outcome(self._attempt) is not None

    @property
    def links(self) -> Mapping[str, str]:
        targets = saved_targets(self._folder, lambda _: None)
        return {each.name: Cursor.load(self._folder, each).link or each.location for each in targets}

    @property
    def is_awaited(self) -> bool:
        return self.awaited

    def acknowledge_later(self) -> Callable[[], None]:
        cursor = Cursor.decode(self._cursor.encode())

        def acknowledge() -> None:
            self.acknowledged = cursor

        return acknowledge

    def _edited(self) -> Edit | Identity:
        attempt = self._cursor.attempts.get(self._attempt)
        return (attempt and attempt.so_far.edit) or self._identity

    def defer(self, label: str, work: Mapping[str, Any]) -> None:
        text = json.dumps(work)
        id = RecordId(hashlib.sha256(text.encode()).hexdigest()[:16], 0)
        if all(each.id != id for each in list(self._cursor.uploads)):
            self._cursor.uploads.append(Upload(self._attempt, id, label, work=text))

    def reject(self, reason: str) -> None:
        self._cursor.rejected += 1
        self.warn(f"A record is set aside, and stays in the journal: {reason}")


class Instance:
    def __init__(
        self,
        hooks: Hooks,
        folder: RunFolder,
        identity: Identity,
        target: Target,
        cursor: Cursor,
        host: Host,
        attempt: int,
    ) -> None:
        self.cursor = cursor
        self._attempt = attempt
        self.plugin = hooks.plugin
        self.warn = host.warn
        self._hooks = hooks
        if hooks.batcher:
            hooks.batcher.started = (folder.identity(attempt) or identity).started
        # A tracker may have both: one method that notes a rich value in order, and one that uploads it.
        self._media_in_order, self._media_apart = (
            hooks.part("on_media", background=each) if hooks.has("on_media") else None
            for each in (False, True)
        )
        self._folder = folder
        self._target = target
        self._host = host
        self._run = _Run(identity, folder, cursor, host, attempt)
        self._reject = self._run.reject
        self._tables_sent: dict[str, list[RecordId]] = {}

    def has(self, hook: str) -> bool:
        return self._hooks.has(hook) and (hook != "on_artifact" or self._target.takes_files)

    def open(self) -> None:
        link = self._hooks.call("on_open", run=self._run)
        self.cursor.link = mask_location(str(link)) if link else self.cursor.link

    def flush(self, *, awaited: bool) -> Cursor | None:
        """Return what the tracker acknowledges: this instance's cursor, an earlier state of it, or nothing."""
        run = self._run
        run.awaited, run.acknowledged = awaited, None
        return run.acknowledged if self._hooks.call("on_flush", run=run) is False else self.cursor

    def close(self) -> None:
        try:
            self._hooks.call("on_close", run=self._run)
        except Exception as error:
            self.warn(f"Closing failed ({describe(error)}).")

    def call(self, hook: str, **arguments: Any) -> None:
        if self._hooks.batcher and not self._hooks.batcher.admits(self._run, hook):
            return
        try:
            self._hooks.call(hook, run=self._run, **arguments)
        except RecordRejected as error:
            if len(arguments.get("rows", ())) > 1:
                for row in arguments["rows"]:
                    self.call(hook, rows=[row])
            else:
                self._reject(describe(error))

    def take_file(self, version: Version) -> None:
        if not self._hooks.in_background("on_artifact"):
            self._host.allow(seconds_to_upload(version))
            self._send_file(version)
            return
        uploads, label = self.cursor.uploads, version.file.name
        replaced = []
        if version.slot:
            label = f"{label} ({version.slot})"
            # A slot holds one checkpoint, so an older checkpoint that still waits need not be sent.
            replaced = [
                each for each in uploads[:] if each.label == label and each.version and each.version.slot
            ]
        # Add before removing, or deferred work could find nothing pending in between, and start.
        uploads.append(Upload(self._attempt, version.id, label, version))
        for older in replaced:
            self.forget(older)

    def take_media(self, id: RecordId, record: Record) -> None:
        if self._hooks.batcher:
            self._hooks.batcher.note_media(record.time)
        if self._media_in_order and not self._send_media(self._media_in_order, self._attempt, id, record):
            return
        if self._media_apart:
            label = f"{record.body.get('name')} at step {record.step}"
            self.cursor.uploads.append(Upload(self._attempt, id, label))

    def take_table(self, name: str) -> None:
        if not self._hooks.in_background("on_table"):
            self._send_table(name)
            return
        # The new upload reads the journal when its turn comes, so it replaces those that still wait.
        replaced = [each for each in self.cursor.uploads[:] if each.table == name]
        id = RecordId(f"table.{name}", max((each.id.position for each in replaced), default=0) + 1)
        self.cursor.uploads.append(Upload(self._attempt, id, f"the table {name}", table=name))
        for older in replaced:
            self.forget(older)

    def take_console(self, *, over: bool) -> None:
        if not self._hooks.in_background("on_console"):
            self._send_console(self._attempt, over=over)
            return
        # An upload reads the console when its turn comes.
        id = RecordId(f"console.{self._attempt}", int(over))
        if all(each.id != id for each in list(self.cursor.uploads)):
            self.cursor.uploads.append(Upload(self._attempt, id, "the console", is_console=True))

    def upload(self, upload: Upload) -> None:
        if upload.is_console:
            self._send_console(upload.attempt, over=bool(upload.id.position))
        elif upload.version:
            self._send_file(upload.version)
        elif upload.table is not None:
            self._send_table(upload.table)
        elif upload.work is not None:
            self.call("on_deferred", work=json.loads(upload.work))
        elif record := self._folder.record(upload.attempt, upload.id):
            self._send_media(self._media_apart or self._hooks, upload.attempt, upload.id, record)
        else:
            self._reject(f"{upload.label} cannot be read from the journal")
        self.forget(upload)

    def forget(self, upload: Upload) -> None:
        # A checkpoint can be replaced while its own upload is ending in another thread.
        with contextlib.suppress(ValueError):
            self.cursor.uploads.remove(upload)

    def _send_console(self, number: int, *, over: bool) -> None:
        folder, attempt = self._folder, self.cursor.attempts.get(number, AttemptCursor())
        own = printed(folder, number).finished() if over else printed(folder, number)
        first = next(filter(None, map(folder.identity_as_written, folder.segments())), None)
        self.call(
            "on_console",
            text=console_of(folder, number, sent_only=True),
            new=own.since(attempt.console),
            position=own.end,
            since=first.started if first else self._run.started,
            time=attempt.last_time if over else time.time(),
        )
        attempt.console = max(attempt.console, own.end)

    def _send_table(self, name: str) -> None:
        table = GrowingTable(self._folder, name)
        # With a backlog, the first call has already read the rows for which the later ones are made.
        if self._tables_sent.get(name) != table.records:
            with tempfile.TemporaryDirectory() as scratch:
                self.call("on_table", name=name, path=table.write(Path(scratch)))
            self._tables_sent[name] = table.records

    def _send_media(self, hooks: Hooks, attempt: int, id: RecordId, record: Record) -> bool:
        """Return whether the tracker took the rich value."""
        if not (media := media_in(id, record, self.warn)):
            return False
        if batcher := self._hooks.batcher:
            # An upload can be left over from an earlier attempt.
            earlier = self._folder.identity(attempt) if attempt != self._attempt else None
            if batcher.is_rewound(media, earlier.started if earlier else batcher.started):
                return False
        try:
            hooks.call("on_media", run=self._run, media=media)
        except RecordRejected as error:
            self._reject(describe(error))
            return False
        return True

    def _send_file(self, version: Version) -> None:
        with self._open_file(version.file, replaceable=version.slot is not None) as path:
            if path:
                self.call("on_artifact", artifact=version.as_artifact(path))
                if version.file.original and path.exists() and version.file.has_changed(path):
                    self._reject(f"{path} changed while the tracker read it, so that version may be damaged")

    @contextlib.contextmanager
    def _open_file(self, file: StoredFile, *, replaceable: bool) -> Iterator[Path | None]:
        path = file.path_in(self._folder.path)
        if file.original and file.fingerprint != self._folder.fingerprint():
            self._reject(f"{file.name} was logged by reference, so it did not move with the run")
            yield None
            return
        pin = replaceable and not file.original
        scratch = self._target.folder_in(self._folder) / "uploading"
        with (
            pinned(path, scratch) if pin else contextlib.nullcontext(path if path.exists() else None) as found
        ):
            if not found and file.token in freed(self._folder):
                self._reject(
                    f"{file.name} was freed by trackhub clean; only the trackers that had it then hold it"
                )
            elif not found and not pin:
                self._reject(f"{path} is gone")
            elif found and file.has_changed(found):
                self._reject(f"{path} has changed since it was logged")
                found = None
            yield found
