"""How far a delivery is, as the process that waits for it is told."""

from __future__ import annotations

import enum

import msgspec


class DeliveryPhase(enum.Enum):
    SENDING = "sending"
    RETRYING = "retrying"
    """The last try failed, and another follows after a pause."""
    DENIED = "denied"
    """Like `RETRYING`, but the server refuses the credentials, which the trainer may renew."""
    REFUSED = "refused"
    """Trying again cannot help. The rest waits for `trackhub sync`."""
    DONE = "done"


class Progress(msgspec.Struct, kw_only=True):
    phase: DeliveryPhase = DeliveryPhase.SENDING
    sent: int = 0
    """The furthest that the tracker has been fed, in bytes of journal."""
    acknowledged: int = 0
    error: str | None = None
    failures: int = 0
    """How many tries have failed since the last progress."""
    rejected: int = 0
    link: str | None = None
    pending_uploads: int = 0
    completed_uploads: int = 0
    upload_error: str | None = None
    is_upload_denied: bool = False
    is_uploading: bool = False
    """Whether an upload is in flight, and has taken no longer than its size explains, or another process is at work."""

    @property
    def done(self) -> bool:
        return self.phase is DeliveryPhase.DONE

    @property
    def refused(self) -> bool:
        return self.phase is DeliveryPhase.REFUSED

    @property
    def needs_credentials(self) -> bool:
        return self.phase is DeliveryPhase.DENIED or self.is_upload_denied

    @property
    def reach(self) -> int:
        """A number that grows with every kind of progress."""
        return self.sent + self.acknowledged + self.completed_uploads
