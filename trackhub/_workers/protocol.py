"""The messages between a trainer or a command and its workers: one line of JSON each, over a pair of pipes."""

from __future__ import annotations

import signal

import msgspec

from trackhub._delivery.progress import Progress
from trackhub._setup.targets import Target

HELD_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
"""A worker starts with these blocked, since a signal that came before its handlers are set would kill it."""


class Deliver(msgspec.Struct, tag=True):
    key: int
    """Names the delivery in later messages."""
    folder: str
    target: Target
    timeout: float
    for_trainer: bool


class Hurry(msgspec.Struct, tag=True):
    """Someone is waiting: look at the journal now, cut any back-off short, and do not rest."""


class Renew(msgspec.Struct, tag=True):
    """The trainer has new credentials."""

    variables: dict[str, str]


class Ask(msgspec.Struct, tag=True):
    question: bytes
    """A `Question`. The worker answers each with a `Reply`."""


class Reply(msgspec.Struct, tag=True):
    answer: bytes


class Alive(msgspec.Struct, tag=True):
    serving: int | None = None
    """The key of the delivery whose turn it is."""
    extra_seconds: float = 0.0
    """How much longer than usual the next step may take, for example to import an SDK or upload a file."""


class Waited(msgspec.Struct, tag=True):
    """The worker has had to wait for a core, which is no sign that it hangs."""

    seconds: float


class Report(msgspec.Struct, tag=True):
    key: int
    progress: Progress


class Notice(msgspec.Struct, tag=True):
    key: int
    message: str


ToWorker = Deliver | Hurry | Renew | Ask
FromWorker = Alive | Waited | Report | Notice | Reply


def line(message: ToWorker | FromWorker) -> bytes:
    return msgspec.json.encode(message) + b"\n"
