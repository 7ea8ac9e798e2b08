"""What a delivery keeps in memory about the attempt that it is at."""

from __future__ import annotations

import enum

from trackhub._contract.data import Status
from trackhub._contract.info import Identity
from trackhub._delivery.console import ConsolePace
from trackhub._delivery.cursor import AttemptCursor, Cursor
from trackhub._delivery.instance import Instance
from trackhub._journal import frames
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind
from trackhub._journal.replay import Replay

_TAIL_BYTES = 4096


class AttemptPhase(enum.Enum):
    FOLLOWING = enum.auto()
    """Records are passed on as they come."""
    REOPENING = enum.auto()
    """The attempt went under the run's earlier command and has begun to train, so it needs a new instance."""
    CATCHING_UP = enum.auto()
    """The attempt is over with records still to send, and the tracker has been told its status ahead of them."""
    ENDING = enum.auto()
    """The tracker has been told of the end. Only uploads are left, unless a late record comes."""


class OpenAttempt:
    """One attempt on its way through one instance of the plugin."""

    def __init__(
        self, folder: RunFolder, number: int, identity: Identity, cursor: Cursor, instance: Instance
    ) -> None:
        self._folder = folder
        self.number = number
        self.identity = identity
        self.cursor = cursor
        self.attempt = cursor.attempts.setdefault(number, AttemptCursor())
        # An attempt that is opened after its end has had late records, and gets its end again after them.
        self.attempt.ended = False
        self.instance = instance
        self.replay = Replay(instance, cursor.so_far, self.attempt.so_far, identity.started)
        self.console = ConsolePace(folder, number) if instance.has("on_console") else None
        self.phase = AttemptPhase.FOLLOWING
        self.uploads_at_end: tuple[bool, int] | None = None
        """How the uploads stood when the tracker was last told of the end."""
        self.uploads_acknowledged: tuple[int, str | None] = (0, None)
        self.unacknowledged = True

    @property
    def is_ending(self) -> bool:
        return self.phase is AttemptPhase.ENDING

    def ending_ahead(self) -> tuple[Status, float]:
        """How and when an attempt that is over ended, without reading the records before its last."""
        path = self._folder.own_segment(self.number)
        facts = path.stat()
        for record, *_ in frames.read(
            path, max(facts.st_size - _TAIL_BYTES, 0), facts.st_size, lambda _: None
        ):
            if record.kind is Kind.END:
                return record.status, record.time
        return self._folder.status_without_end(self.number), facts.st_mtime
