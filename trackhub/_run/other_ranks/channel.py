"""Carrying messages from each rank to rank 0, through the key-value store that `torch.distributed` has already.

Each key has one writer. A rank keeps the batches that rank 0 has not yet acknowledged under its own key, and rank 0
reads all of those keys in one request. So nothing blocks, no rank's death leaves a gap, and the store does not grow.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from trackhub._run.other_ranks.messages import Message

# A TCPStore refuses a value of more than 8 MiB.
_MAILBOX_BYTES = 2**20
_BACKLOG_BYTES = 2**26
_BATCH_MESSAGES = 100
# The store was there before, so a connection that takes longer means that it has gone.
_CONNECT_TIMEOUT = datetime.timedelta(seconds=2)
_ANSWER_TIMEOUT = datetime.timedelta(minutes=5)
_IMPORTED_AT = time.time()


class _Mailbox(msgspec.Struct, array_like=True):
    writer: str
    restart: str
    written: float
    first: int
    """The number of the first batch."""
    batches: list[msgspec.Raw]


_mailbox = msgspec.msgpack.Decoder(_Mailbox)
_batch = msgspec.msgpack.Decoder(list[Message])


class Job(NamedTuple):
    """This process's place among the ranks, and their store."""

    rank: int
    size: int
    address: tuple[str, int] | None
    """None for a store without a server, as with `init_method="file://..."`."""

    @classmethod
    def find(cls) -> Job | None:
        """None while this process is in no job of several ranks."""
        # The script may be importing PyTorch, or setting up or destroying its group, in another thread.
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
            if store := default_store():
                distributed = sys.modules["torch.distributed"]
                address = (store.host, store.port) if isinstance(store, distributed.TCPStore) else None
                job = cls(distributed.get_rank(), distributed.get_world_size(), address)
                return job if job.size > 1 else None
        return None

    @property
    def has_lasting_store(self) -> bool:
        """torchrun's agent has the store, which then outlives the process group and every rank."""
        return bool(self.address) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    def connect(self) -> Any:
        """Open a separate connection to the store, since the group's own is blocked while one of its calls waits."""
        if not self.address:
            return default_store()
        store = sys.modules["torch.distributed"].TCPStore(*self.address, timeout=_CONNECT_TIMEOUT)
        store.set_timeout(_ANSWER_TIMEOUT)
        return store

    def id_on_rank_zero(self, run: str) -> str | None:
        """None if rank 0 has opened no run with this key."""
        with contextlib.suppress(AttributeError, RuntimeError):
            store = self.connect()
            store.wait([_id_key(run)], _CONNECT_TIMEOUT)
            return str(store.get(_id_key(run)).decode())
        return None


def default_store() -> Any:
    """The default process group's store without its prefixes, or None."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if not (c10d and c10d.is_initialized()):
        return None
    store = c10d._get_default_store()  # noqa: SLF001 (a public way came only with PyTorch 2.6)
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    return store


class Sender:
    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._key, self._receipt_key = _key(rank), _receipt_key(rank)
        self._writer = os.urandom(8).hex()
        self._batches: deque[bytes] = deque()
        self._first = self._stored_until = self._bytes = 0
        store.set(self._receipt_key, b"-")

    @property
    def is_stored(self) -> bool:
        """Whether all that was sent would outlive this process."""
        return self._stored_until >= self._first + len(self._batches)

    @property
    def is_received(self) -> bool:
        return not self._batches

    def send(self, messages: Sequence[Message]) -> None:
        """Add to the mailbox, and drop from it what rank 0 has read."""
        for start in range(0, len(messages), _BATCH_MESSAGES):
            self._batches.append(msgspec.msgpack.encode(messages[start : start + _BATCH_MESSAGES]))
            self._bytes += len(self._batches[-1])
        writer, _, count = self._store.get(self._receipt_key).decode().partition("-")
        received = int(count) if writer == self._writer else 0
        while self._batches and (self._first < received or self._bytes > _BACKLOG_BYTES):
            self._bytes -= len(self._batches.popleft())
            self._first += 1
        fitting, size = list[msgspec.Raw](), 0
        for batch in self._batches:
            if size > _MAILBOX_BYTES:
                break
            fitting.append(msgspec.Raw(batch))
            size += len(batch)
        if self._first + len(fitting) > self._stored_until or not fitting:
            mailbox = _Mailbox(self._writer, _restart(), time.time(), self._first, fitting)
            self._store.set(self._key, msgspec.msgpack.encode(mailbox))
            self._stored_until = self._first + len(fitting)


class Receiver:
    def __init__(self, store: Any, size: int) -> None:
        self._store = store
        self._keys = [_key(rank) for rank in range(1, size)]
        self._read: dict[str, int] = {}
        """How many batches have been read from each writer."""
        self._before = [b""] * len(self._keys)
        self._ids: dict[str, str] = {}
        for key in self._keys:
            store.append(key, b"")  # Reading a key that is not there would wait for it.

    def publish(self, ids: dict[str, str]) -> None:
        """Let the other ranks look up the id of each open run, by its key."""
        for run, id in ids.items() - self._ids.items():
            self._store.set(_id_key(run), id)
        self._ids = ids

    def receive(self) -> Iterator[tuple[int, Message]]:
        """Yield each message that has come since the last call, with its sender's rank."""
        now, receipts = self._store.multi_get(self._keys), {}
        before, self._before = self._before, now
        for rank, (data, old) in enumerate(zip(now, before, strict=True), 1):
            if data == old or _is_from_before_restart(mailbox := _mailbox.decode(data)):
                continue
            unread = mailbox.batches[max(0, self._read.get(mailbox.writer, 0) - mailbox.first) :]
            count = self._read[mailbox.writer] = mailbox.first + len(mailbox.batches)
            for batch in unread:
                yield from ((rank, message) for message in _batch.decode(batch))
            if unread:
                receipts[_receipt_key(rank)] = f"{mailbox.writer}-{count}"
        # Receipts go last: a rank that has failed exits on its receipt, and the launcher then kills this process.
        if receipts:
            self._store.multi_set([*receipts], [*receipts.values()])


def _is_from_before_restart(mailbox: _Mailbox) -> bool:
    """torchrun's store outlives a restart. Each node counts its own restarts, so the time must be checked too."""
    return mailbox.restart != _restart() and mailbox.written < _IMPORTED_AT


def _restart() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "")


def _key(rank: int) -> str:
    return f"trackhub/from/{rank}"


def _id_key(run: str) -> str:
    return f"trackhub/id/{run}"


def _receipt_key(rank: int) -> str:
    return f"trackhub/to/{rank}"
