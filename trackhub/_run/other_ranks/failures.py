"""The ranks' failures. Each rank reports its own, and rank 0 tells the first cause from the errors that followed."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from trackhub._journal.records import Kind
from trackhub._run.context.run_context import RunContext, traceback_of
from trackhub._run.logging.recorder import Recorder
from trackhub._run.other_ranks.messages import Failure

_LAST_BYTES = 4000
_EXCEPTION = re.compile(r"^(?!Traceback )\S.*", re.MULTILINE)
# gloo raises a plain RuntimeError, so a lost connection is recognised by its text.
_LOST_PEER = re.compile(r"^torch\.distributed\.Dist\w*Error|^RuntimeError: .*(?:gloo/transport|NCCL|by peer)")


class LastLines:
    """The end of what this process has printed. Ranks other than 0 keep this in place of a console file."""

    def __init__(self) -> None:
        self._lines = self._unfinished = b""

    def append(self, data: bytes) -> None:
        self._lines += data
        if len(self._lines) > _LAST_BYTES:
            self._lines = self._lines[-_LAST_BYTES:].partition(b"\n")[2]

    def set_unfinished(self, data: bytes) -> None:
        self._unfinished = data[-_LAST_BYTES:]

    def close(self) -> None:
        pass

    def __str__(self) -> str:
        return (self._lines + self._unfinished).decode(errors="ignore")


def failure_of(
    error: BaseException | None, rank: int, run: str | None = None, last_lines: str = ""
) -> Failure:
    traceback = traceback_of(error) or "The run was finished as failed, without an exception.\n"
    return Failure(run, rank, time.time(), traceback, last_lines)


def is_consequence(failure: Failure) -> bool:
    """Whether a rank only lost its connection. A chain's first exception counts, since cleaning up fails too."""
    first = _EXCEPTION.search(failure.traceback)
    return bool(first and _LOST_PEER.search(first[0]))


class Failures:
    """The failures of one run's ranks. Each is stored as it comes, since the launcher is about to kill this process."""

    def __init__(self, recorder: Recorder, context: RunContext) -> None:
        self.cause: Failure | None = None
        self._recorder, self._context = recorder, context
        self._ranks: set[int] = set()
        self._explained: tuple[int, Failure] | None = None
        """The `id()` of a launcher's exception, and the failure behind it."""

    @property
    def is_explained(self) -> bool:
        """Whether a rank has failed for a reason of its own."""
        return bool(self.cause and not is_consequence(self.cause))

    def add(self, failure: Failure) -> None:
        if failure.rank not in self._ranks:
            self._ranks.add(failure.rank)
            self._consider(failure)
            self._show(failure)

    def explain(self, error: BaseException | None, failures: Sequence[Failure]) -> None:
        """Note the ranks' failures behind a launcher's `error`. They fail the run only if that error ends it."""
        for failure in failures:
            self._show(failure)
        if error and failures:
            self._explained = id(error), min(failures, key=_order)

    def add_explanation_of(self, error: BaseException | None) -> None:
        if self._explained and self._explained[0] == id(error):
            self._consider(self._explained[1])

    def _consider(self, failure: Failure) -> None:
        recorder = self._recorder
        with recorder.lock:
            # A report of a lost connection can arrive before the report of the failure that caused it.
            if not recorder.closed and (not self.cause or _order(failure) < _order(self.cause)):
                self.cause, recorder.failure_counts = failure, True
                what = "lost touch with another rank" if is_consequence(failure) else "failed first"
                text = f"Rank {failure.rank} {what}:\n{failure.traceback}"
                recorder.write(Kind.ERROR, {"traceback": text})
                if recorder.folder:
                    recorder.folder.note_failure(recorder.attempt)

    def _show(self, failure: Failure) -> None:
        """The last lines go to the console alone, since trackers get that only if the user says so."""
        lines = (failure.last_lines + failure.traceback).splitlines()
        self._context.add_to_console("".join(f"[rank {failure.rank}] {line}\n" for line in lines))


def _order(failure: Failure) -> tuple[bool, float]:
    return is_consequence(failure), failure.time
