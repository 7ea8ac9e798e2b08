"""What a run exchanges with the same run on the other ranks: values to reduce, progress and failures."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._contract.data import Status
from trackhub._run.context.run_context import RunContext
from trackhub._run.ending import signals
from trackhub._run.logging.recorder import Recorder
from trackhub._run.logging.timeline import Timeline
from trackhub._run.other_ranks.channel import Job
from trackhub._run.other_ranks.failures import Failures, failure_of
from trackhub._run.other_ranks.link import link
from trackhub._run.other_ranks.messages import (
    NOT_HERE,
    PER_REWIND,
    RUN_IS_OVER,
    Failure,
    Message,
    Points,
    Progress,
    Share,
)
from trackhub._run.other_ranks.reducing import Reducer
from trackhub._run.ranks import in_process_group
from trackhub._values import reduced

_GRACE_SECONDS = 2.0
"""How long rank 0 waits for a message that may never come: the cause of a lost connection, or a last value."""


class Peers:
    def __init__(
        self,
        rank: int,
        timeout: float,
        recorder: Recorder,
        timeline: Timeline,
        context: RunContext,
        warn: WarnOnce,
    ) -> None:
        self.key = self.id = ""
        """The key names the run on every rank. Both are empty until the run is open, and in a copy."""
        self.failures = Failures(recorder, context)
        self._rank, self._timeout, self._warn = rank, timeout, warn
        self._recorder, self._timeline = recorder, timeline
        self._series = ""
        self._reducer: Reducer | None = None
        self._sent_progress: int | None = None
        self._opening_count = self._found_at = self._rewinds = self._rewound_to = 0
        self._idle_count: int | None = None
        """The rank has not moved while `_count()` is this: since the run opened, or while a rewind is prepared."""
        self._has_shared = self._is_over = self._gives_up = self._has_failed = False
        timeline.peers = self

    def open(self, id: str, series: str, *, with_console: bool) -> None:
        """Ranks make up their own ids and names, so runs are matched by their order within a `series`."""
        self.id, self._series, self.key = id, series, f"{series}#{link.runs_opened[series]}"
        link.runs_opened[series] += 1
        self._found_at = self._recorder.clock.step
        self._opening_count = self._idle_count = self._count()
        link.keeps_lines = with_console
        link.open(self)

    @property
    def job(self) -> Job | None:
        """None if the run is this process's alone, as with `rank=0` on every rank."""
        job = link.job or link.find_job()
        return job if job and job.rank == self._rank and self.key and self._recorder.is_owner else None

    # What training calls

    def is_shared(self) -> bool:
        if self.job:
            return not self._is_over
        if not self._recorder.is_owner and in_process_group():
            self._warn("A copy of a run reduces nothing over the ranks. Call trackhub.start() on each rank.")
        return False

    def share(self, values: reduced.Shares, step: int, when: float | None) -> None:
        """Queue this rank's part of a reduction. Call it under the recorder's lock."""
        if not self._has_shared and not self._rank:
            link.hold_store()
        self._has_shared = True
        clock, progress = self._recorder.clock, self._own_progress()
        link.outbox.append(
            Share(
                self.key,
                step,
                clock.epoch,
                when or time.time(),
                progress,
                values,
                self._origin(),
                step == clock.step,
            )
        )

    def send_points(self, values: Mapping[str, float], step: int) -> None:
        if self.job:
            clock = self._recorder.clock
            link.outbox.append(
                Points(
                    self.key, step, clock.epoch, time.time(), dict(values), self._origin(), step == clock.step
                )
            )

    def settle(self, name: str | None = None, at_most: float = math.inf) -> None:
        """On rank 0, wait for the reductions that are under way. With `name`, wait only for those of that series."""
        if self._rank:
            link.hurry()
        elif self._has_shared and self.job and not self._is_over:
            mine = self._own_progress()
            with signals.set_aside(self._recorder.lock):
                self._wait_while_ranks_move(lambda reducer: not reducer.waits_for(mine, name), at_most)

    @contextlib.contextmanager
    def going_back(self) -> Iterator[None]:
        """Set the clock back within this block, under the recorder's lock."""
        # Only rank 0 has the journal, so a rewind before the first step may happen there alone.
        self._rewinds += self._timeline.has_trained
        self._idle_count = self._count()
        self.settle()  # A point that was logged after the rewind would not be taken back.
        yield
        clock = self._recorder.clock
        self._idle_count, self._found_at, self._rewound_to = None, clock.step, clock.position

    def id_on_rank_zero(self) -> str:
        """The run's id in the journal and in checkpoints. Without `id=` or a state, each rank makes up its own."""
        return (self._rank and (job := self.job) and job.id_on_rank_zero(self.key)) or self.id

    def end(self, status: Status, error: BaseException | None) -> Status:
        """Exchange the last messages, and return the status that the run has on all ranks together."""
        self._has_failed = status != "finished"
        try:
            if status == "failed":
                self.failures.add_explanation_of(error)
            if link.find_job() and self.job:
                self._is_over = True
                if self._rank:
                    self._end_other_rank(status, error)
                else:
                    self._end_rank_zero(status, error)
        finally:
            self._is_over = True
            self._close()
        # Ctrl-C and a preemption also break the ranks' connections, which is no failure.
        has_failed = self.failures.is_explained if status == "killed" else self.failures.cause
        return "failed" if has_failed else status

    # What the link's thread calls

    def progress(self) -> Progress | None:
        if not (reduced.may_be_in_use() and self.job):
            return None
        with self._recorder.lock:
            count = self._own_progress() if not self._is_over else RUN_IS_OVER if self._is_used else NOT_HERE
            origin = (
                self._origin() if NOT_HERE < count < RUN_IS_OVER and self._recorder.clock.has_moved else None
            )
        if count == self._sent_progress:
            return None
        self._sent_progress = count
        return Progress(self.key, count, origin)

    def take(self, rank: int, message: Message) -> None:
        if not (job := self.job):
            return
        if not isinstance(message, Failure):
            message = self._on_own_axis(message)
        if isinstance(message, Failure):
            self.failures.add(message)
        elif isinstance(message, Points):
            self._timeline.log_late(message.values, message.step, message.time, message.epoch)
        else:
            self._reducer = self._reducer or Reducer(
                job.size, self._timeout, self._timeline.log_late, self._warn
            )
            if isinstance(message, Progress):
                self._reducer.advance(rank, message.count)
            elif not self._is_taken_back(message):
                self._reducer.add(rank, message)

    def after_turn(self) -> None:
        if self._reducer:
            self._reducer.log_ready(give_up=self._gives_up)

    def _end_other_rank(self, status: Status, error: BaseException | None) -> None:
        if status == "failed":
            link.report(error, self.key)
        elif reduced.may_be_in_use() or link.outbox:
            link.flush()

    def _end_rank_zero(self, status: Status, error: BaseException | None) -> None:
        failures, mine, grace_ends = self.failures, self._own_progress(), time.monotonic() + _GRACE_SECONDS

        def has_all(reducer: Reducer) -> bool:
            if reducer.waits_for(RUN_IS_OVER):
                return False
            # Some scripts finish the run on rank 0 alone, while the others wait at a barrier.
            is_level = not reducer.has_values or reducer.have_all_reached(mine)
            return reducer.have_all_reached(RUN_IS_OVER) or (is_level and time.monotonic() > grace_ends)

        if status == "finished":
            self._wait_while_ranks_move(has_all)
        else:
            own = failure_of(error, 0)
            link.wait(_GRACE_SECONDS)
            if status == "failed" and self._recorder.final_status(status) == status:
                failures.add(own)
                if not failures.is_explained:
                    link.wait(_GRACE_SECONDS, lambda: failures.is_explained)
        if self._reducer and self._reducer.waits_for(RUN_IS_OVER):
            self._gives_up = True
            link.wait(_GRACE_SECONDS)

    def _wait_while_ranks_move(self, is_done: Callable[[Reducer], bool], at_most: float = math.inf) -> None:
        """Wait for slow ranks, but give up once a rank has failed, or none has moved for the run's `timeout`."""
        began = time.monotonic()

        def is_over() -> bool:
            reducer = self._reducer
            if not reducer or self.failures.cause or is_done(reducer):
                return True
            return time.monotonic() > max(began, reducer.last_move()) + self._timeout

        while (left := began + at_most - time.monotonic()) > 0:
            if not link.wait(min(left, self._timeout + _GRACE_SECONDS), is_over) or is_over():
                return

    def _close(self) -> None:
        if not self.key:
            return
        link.close(self, is_final=self._is_used)
        # A run that one rank opens alone, as to prepare data, gives its key back, so later runs still match.
        if not self._is_used and self.key == f"{self._series}#{link.runs_opened[self._series] - 1}":
            link.runs_opened[self._series] -= 1

    @property
    def _is_used(self) -> bool:
        return self._has_shared or self._has_failed or self._count() != self._opening_count

    def _is_taken_back(self, share: Share) -> bool:
        """Whether a slow rank's value comes after the rewind that would have taken it back."""
        is_earlier = share.progress // PER_REWIND < self._rewinds and self._idle_count is None
        return is_earlier and share.step > self._rewound_to and not self._timeline.training.pending.rewind

    def _origin(self) -> int | None:
        """The step at which this rank began to count. None if the trainer sets the steps itself."""
        return self._found_at if self._timeline.counts_on else None

    def _on_own_axis(self, message: Share | Progress | Points) -> Share | Progress | Points:
        """Shift a rank's steps to rank 0's count.

        Ranks can open a run at different steps, since only rank 0 reads the journal, and it alone may have the state.
        """
        if message.origin is None or not (ahead := self._found_at - message.origin):
            return message
        if isinstance(message, Progress):
            return Progress(message.run, message.count and message.count + ahead)
        if isinstance(message, Share) and message.progress:
            message = msgspec.structs.replace(message, progress=message.progress + ahead)
        return msgspec.structs.replace(message, step=message.step + ahead * message.is_relative)

    def _own_progress(self) -> int:
        """See `Progress.count`."""
        count = self._count()
        return self._rewinds * PER_REWIND + (0 if count == self._idle_count else count)

    def _count(self) -> int:
        timeline = self._timeline
        return self._recorder.clock.position_or(timeline.logged_step) + timeline.epochs_ended
