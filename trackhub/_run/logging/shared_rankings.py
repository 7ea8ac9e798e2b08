"""One ranking per criterion, whichever process logs a checkpoint.

The journal has the rankings too, but the newest could be in any segment. So a small file keeps the newest of each.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import msgspec

from trackhub._base.files import without_fsync, write_atomically
from trackhub._base.leases import Lease
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind
from trackhub._run.logging.checkpoints import Checkpoints, Ranking
from trackhub._run.logging.recorder import Recorder

_PATIENCE_SECONDS = 10.0
"""After this long, go on without the lock. A process that was suspended while holding it must not stop training."""
_Stored = dict[str, tuple[float, Ranking]]


class SharedRankings:
    def __init__(self, recorder: Recorder, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints
        self._recorder = recorder
        self._is_changing = False

    def refresh(self) -> _Stored:
        """Take over what other processes have changed."""
        stored: _Stored = {}
        if folder := self._recorder.folder:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                if folder.rankings.is_file():
                    stored = msgspec.msgpack.decode(folder.rankings.read_bytes(), type=_Stored)
        own = self.checkpoints
        with self._recorder.lock:
            for name, (changed, ranking) in stored.items():
                if changed > own.changed.get(name, 0.0):
                    own.changed[name], own.rankings[name] = changed, ranking
        return stored

    @contextlib.contextmanager
    def changing(self) -> Iterator[Checkpoints]:
        """Yield the newest rankings, which no other thread or process changes until the block has ended."""
        recorder, own = self._recorder, self.checkpoints
        with recorder.lock:
            # A signal handler may log a checkpoint in the middle of another.
            if self._is_changing or recorder.closed or not (folder := recorder.folder_written_to()):
                yield own
                return
            lease = Lease(folder.rankings.with_suffix(".lock"))
            try:
                self._is_changing = True
                _acquire(lease)
                stored = self.refresh()
                yield own
                if own.changed != {name: changed for name, (changed, _) in stored.items()}:
                    self._store(folder)
            finally:
                self._is_changing = False
                lease.release()

    def record(self, ranking: Ranking, *, has_new_best: bool, step: int | None = None) -> None:
        """Write a ranking to the journal. Call it while `changing`."""
        changed = self.checkpoints.changed
        # Guests' records are merged by their time, and the clocks of two nodes differ.
        when = changed[ranking.name] = max(time.time(), changed.get(ranking.name, 0.0) + 1e-6)
        self._recorder.write(Kind.CHECKPOINT, ranking.as_record(), step, when)
        if has_new_best and (best := ranking.summary()):
            self._recorder.write(Kind.SUMMARY, best, step, when)

    def _store(self, folder: RunFolder) -> None:
        own = self.checkpoints
        data = msgspec.msgpack.encode(
            {name: (when, own.rankings[name]) for name, when in own.changed.items()}
        )
        with contextlib.suppress(OSError), without_fsync():
            write_atomically(folder.rankings, data)


def _acquire(lease: Lease) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(OSError):
        while not lease.acquire() and time.monotonic() < deadline:
            time.sleep(0.005)
