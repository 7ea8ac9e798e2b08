"""Counting steps and epochs, and giving each logged value its step."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import time as now
from typing import Any, Protocol

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._journal.records import Kind, Record
from trackhub._run.logging.backlog import Backlog, LateCall
from trackhub._run.logging.clock import Clock
from trackhub._run.logging.recorder import Recorder
from trackhub._run.logging.shared_rankings import SharedRankings
from trackhub._run.logging.training import TrainingStart
from trackhub._run.opening.resume import History
from trackhub._values.base import Value
from trackhub._values.computing import Computing, Element
from trackhub._values.limits import MOST_KEYS
from trackhub._values.params import plain
from trackhub._values.reduced import Shares, may_be_in_use, parted, shares_of
from trackhub._values.scalars import Normaliser, whole_number

# Looking up an enum's member is slow enough to show in the time of a call.
_STEP, _LOG = Kind.STEP, Kind.LOG
_PLACED_CALLS = 1000
"""How many calls with a `step=` are remembered, to score the checkpoints of those steps."""


class _OtherRanks(Protocol):
    """The same run on the other ranks."""

    def is_shared(self) -> bool: ...

    def share(self, values: Shares, step: int, when: float | None) -> None: ...

    def settle(self, name: str | None = None) -> None: ...

    def going_back(self) -> AbstractContextManager[None]: ...


class Timeline:
    peers: _OtherRanks

    def __init__(
        self, recorder: Recorder, history: History, rankings: SharedRankings, warn: WarnOnce
    ) -> None:
        self.starts_over = False
        """The run was opened with `id=` alone, so its first epoch is epoch 0 again."""
        self.counts_on = True
        """Whether steps continue from where this process found the run. False once the trainer has set the count."""
        self.is_fork = False
        """The run was forked in this attempt."""
        self.training = TrainingStart(recorder, history.pending, rankings, history.furthest)
        self.logged_step = history.logged_step
        """The highest `step=` so far. It is the position of a run that counts neither steps nor epochs."""
        self.given_step = 0
        """The `step=` of the last call that had one."""
        self.has_step_zero = history.has_step_zero
        """An earlier attempt has values at step 0, which a training from scratch must take back too."""
        self.backlog = Backlog(recorder, self.log_late, warn)
        self._own_step_zero: tuple[dict[str, float], dict[str, Value]] = {}, {}
        self._recorder = recorder
        self._warn = warn
        self._normaliser = Normaliser(warn)
        self.epochs_ended = self._loops = 0
        self._has_stepped = False
        self._epoch_is_open = self._epoch_was_left = self._epoch_is_logged = False
        self._names_step = -1
        self._names: Collection[str] = ()
        """The names logged so far at `_names_step`."""
        self._placed: deque[tuple[int, Mapping[str, float]]] = deque(maxlen=_PLACED_CALLS)
        self._latest = history.latest
        self._newest: dict[str, float] = {}
        """The last call's scalars, which `_latest` lacks: most often the next call replaces them all."""
        self._newest_names: list[str] | None = None
        """Their names, if that call had plain numbers and a step of its own."""

    @property
    def latest(self) -> dict[str, float]:
        """The last value of each scalar. It waits for those that are still being computed."""
        self.backlog.wait()
        with self._recorder.lock:
            self._latest |= self._newest
            self._newest = {}
            return self._latest

    @property
    def has_trained(self) -> bool:
        """Whether this process has counted a step or an epoch."""
        return self._has_stepped or self.epochs_ended > 0

    def value_at(self, name: str, step: int) -> float | None:
        """Return the value that a recent call has logged under `name` with that `step=`, if any."""
        self.backlog.wait()
        with self._recorder.lock:
            return next((row[name] for at, row in reversed(self._placed) if at == step and name in row), None)

    def log(self, values: Any, step: Any, time: float | None = None, is_step: bool = False) -> None:
        """Record values at `step`, or where the clock stands. With `is_step`, the clock moves first.

        `time` is a Unix time for values that were first logged earlier. Every form of call comes through
        here, and after a training step the CPU's caches are cold, so the usual one calls few functions.
        """
        recorder, media = self._recorder, None
        scalars = names = shares = None
        late: tuple[dict[str, float], Computing | None] | None = None
        if type(values) is dict and len(values) <= MOST_KEYS:
            # Floats and ints under names that have been checked before need only be copied.
            scalars = values.copy()
            for value in scalars.values():
                if type(value) is not float and not (type(value) is int and -(2**63) <= value < 2**63):
                    scalars = None
                    break
            else:
                if (is_step or step is not None) and (names := [*scalars]) == (newest := self._newest_names):
                    names = newest
                elif not self._normaliser.good_names.issuperset(scalars):
                    scalars = names = None
        if scalars is None and (scalars := self._normaliser.numbers(values)) is None:
            if may_be_in_use():
                values, shares = self._take_shares(values)
            unfinished: dict[str, Element] = {}
            scalars, media = self._split(values, unfinished=unfinished if self._may_defer() else None)
            if unfinished:
                late = self.backlog.take_followers(scalars), Computing(unfinished)
        if self.backlog.names and not late and (followers := self.backlog.take_followers(scalars)):
            late, names = (followers, None), None
        if is_step and self._epoch_was_left:
            self.epoch_end(None)
        if step is not None and not (type(step) is int and 0 <= step < 2**63):
            step = self._checked(step, "step")
        lock = recorder.lock
        try:
            # Quicker than `with`. It is within the `try`, so that Ctrl-C cannot leave the lock held.
            lock.acquire()
            if is_step:
                clock, recorder.leader = recorder.clock, None
                if self.training.is_awaited and step != clock.step:
                    self.training.begin()
                if step is None:
                    step = clock.step + 1
                else:
                    self.counts_on = False
                clock.step = step
                if not (clock.stepped and self._has_stepped):
                    clock.stepped = self._has_stepped = True
                self._names_step, self._names = step, scalars
            elif step is None and recorder.leader:
                step = (
                    recorder.position()
                )  # Repeats are no mistake here: a loader's worker may log each sample.
            elif step is None:
                step = recorder.clock.position
                self._notice_repeats(
                    {**scalars, **late[0], **(late[1].elements if late[1] else {})} if late else scalars, step
                )
            else:
                self.given_step = step
                self._placed.append((step, scalars))
                if step > self.logged_step:
                    if self.training.is_awaited and not recorder.clock.has_moved:
                        self.training.begin()
                    self.logged_step = step
            if not step and self.has_step_zero:
                self._note_step_zero(scalars, media)
            if media:
                self._write_media(media, step, time)
            if shares:
                self.peers.share(shares, step, time)
            if scalars or is_step:
                if names is None or names is not self._newest_names:
                    self._latest |= self._newest
                    self._newest_names = names
                self._newest = scalars
                if "epoch" in scalars:
                    self._epoch_is_logged = True
                recorder.append(_STEP if is_step else _LOG, scalars, step, time)
            if late:
                self._defer(LateCall(*late, step, now() if time is None else time, recorder.clock.epoch))
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # The wait for it was interrupted.
                pass
        if recorder.plugins or (recorder.trackers and recorder.trackers.need_each_call):
            recorder.settle(wait=is_step)

    def log_late(self, scalars: dict[str, float], step: int, time: float, epoch: int | None) -> None:
        """Record values at the step of an earlier call, from any thread. Callbacks get them at the next call."""
        if not scalars:
            return
        with self._recorder.lock:
            if not step and self.has_step_zero:
                self._note_step_zero(scalars, None)
            self._placed.append((step, scalars))
            self._latest |= self._newest | scalars
            self._newest = {}
            if "epoch" in scalars and epoch == self._recorder.clock.epoch:
                self._epoch_is_logged = True
            self._recorder.append_late(Record(_LOG, float(time), step, epoch, scalars))

    def summarise(self, values: Mapping[str, Any]) -> None:
        summary, media = self._split(values, allow_text=True)
        with self._recorder.lock:
            if "stop_reason" in summary:
                self.training.pending.stop_reason = False
            if summary:
                self._recorder.write(Kind.SUMMARY, plain(summary, self._warn))
            self._write_media(media, self._recorder.position(), None)
        self._recorder.settle(wait=False)

    def mark(self, event: Kind) -> None:
        if self._epoch_was_left:
            self.epoch_end(None)
        with self._recorder.lock:
            if event is Kind.TRAIN_START:
                self.training.announce()
            self._recorder.write(event, {})
        self._recorder.settle()

    def next_loop(self, count: int) -> range:
        self.epoch_end(None)
        with self._recorder.lock:
            self._start_over()
            self._loops += 1
            self._recorder.leader = None
            self.training.announce()
            clock = self._recorder.clock
            epochs = clock.loop(self._loops - 1, count)
        # A job that comes back with all of its epochs done has made no mistake.
        is_surprise = epochs.start > epochs.stop or (self.is_fork and self._loops == len(clock.loop_starts))
        if count > 0 and not epochs and is_surprise:
            self._warn(
                f"epochs({count}) has no epoch left, since the run goes on from a state with {clock.epochs_begun} "
                f"done. The count includes those: for {count} more, ask for "
                f"{clock.epochs_begun - clock.loop_starts[-1] + count}."
            )
        self._recorder.settle()
        return epochs

    def leave_loop(self) -> None:
        # A `break` and an exception look the same from here, so the epoch is closed by whatever comes next.
        self._epoch_was_left = self._epoch_is_open

    def epoch_start(self, epoch: Any) -> None:
        recorder = self._recorder
        if epoch is not None:
            epoch = self._checked(epoch, "epoch")
        if self._epoch_is_open and epoch == recorder.clock.epoch:
            return  # A trainer that recovers from an error begins the same epoch again.
        self.epoch_end(None)
        with recorder.lock:
            if not epoch:
                self._start_over()
            self.starts_over, recorder.leader = False, None
            if self.training.is_awaited:
                self.training.begin()
            recorder.clock.epochs_begun = (recorder.clock.epochs_begun if epoch is None else epoch) + 1
            self._epoch_is_open, self._epoch_is_logged = True, False
            recorder.write(Kind.EPOCH_START, {})
        recorder.settle()

    def epoch_end(self, values: Mapping[str, Any] | None) -> None:
        recorder = self._recorder
        if values is not None:
            self.log(values, None)
        self.backlog.wait()
        if self._epoch_is_open:
            self.epochs_ended += 1
            if recorder.plugins and recorder.plugins.need_values:
                self.peers.settle()
        with recorder.lock:
            if not self._epoch_is_open:
                return
            self._epoch_is_open = self._epoch_was_left = False
            if not (self._epoch_is_logged or recorder.joiner):
                recorder.write(Kind.LOG, {"epoch": recorder.clock.epoch})
            recorder.write(Kind.EPOCH_END, {})
        recorder.settle()

    def go_back_to(self, clock: Clock, step: int) -> None:
        """Have the next training take back what lies after `step`. Call it before the clock is set back."""
        self.backlog.wait()
        training = self.training
        stood_at = self._recorder.clock.position_or(self.logged_step)
        training.furthest = max(training.furthest, self.logged_step, stood_at)
        self.logged_step = min(self.logged_step, step)
        training.go_back_to(clock, step, stood_at)

    def move_to(self, clock: Clock, *, rewind: bool) -> None:
        """Set the clock to the counts that a trainer keeps itself."""
        with self._recorder.lock, self.peers.going_back() if rewind else nullcontext():
            self.starts_over = self._epoch_is_open = self._epoch_was_left = False
            if rewind and not clock.position:
                self._go_back_to_scratch(clock)
            elif rewind:
                self.go_back_to(clock, clock.position)
            self._recorder.clock, self._recorder.leader, self.counts_on = clock, None, False
        self._recorder.settle()

    def saved_clock(self, epoch_done: bool) -> Clock:
        clock = self._recorder.clock
        repeats = self._epoch_is_open and not epoch_done
        return msgspec.structs.replace(clock, epochs_begun=clock.epochs_begun - repeats)

    def _split(
        self, values: Any, *, allow_text: bool = False, unfinished: dict[str, Element] | None = None
    ) -> tuple[dict[str, Any], dict[str, Value]]:
        return self._normaliser.split(
            values, allow_text=allow_text, read_devices=self._recorder.needs_values, unfinished=unfinished
        )

    def _may_defer(self) -> bool:
        """Whether values may wait in the backlog. A copy may exit without `finish()`, and a rewind would pass them."""
        recorder = self._recorder
        is_read = recorder.plugins and recorder.plugins.need_values
        return recorder.is_owner and not (is_read or recorder.closed or self.training.pending.rewind)

    def _defer(self, call: LateCall) -> None:
        if call.step == self._names_step and call.computing:
            self._names = {*self._names, *call.computing.elements}
        self.backlog.add(call)

    def _take_shares(self, values: Any) -> tuple[Any, Shares | None]:
        """Separate the values that are reduced over ranks from the rest. With one rank, they are just plain values."""
        values, reductions = parted(values)
        if not reductions:
            return values, None
        own = {name: each.value for name, each in reductions.items()}
        if not self.peers.is_shared():
            return values | own, None
        return values, shares_of(reductions, self._normaliser.split(own)[0], self._warn)

    def _start_over(self) -> None:
        if self.starts_over:
            self.starts_over = False
            if self._has_stepped:
                self._recorder.clock.epochs_begun = 0
            else:
                with self.peers.going_back():
                    self._go_back_to_scratch(Clock())
                    self._recorder.clock, self.counts_on = Clock(), False

    def _go_back_to_scratch(self, clock: Clock) -> None:
        self.go_back_to(clock, -1 if self.has_step_zero else 0)
        self.logged_step = 0
        (scalars, media), self._own_step_zero = self._own_step_zero, ({}, {})
        if scalars or media:
            # The rewind cannot tell this attempt's values from the earlier ones, so they are logged again.
            self.training.begin()
            self._write_media(media, 0, None)
            self._recorder.append(_LOG, scalars, 0, None)

    def _note_step_zero(self, scalars: Mapping[str, float], media: Mapping[str, Value] | None) -> None:
        rewind = self.training.pending.rewind
        if rewind and rewind.step < 0:
            self.training.begin()
        elif self.starts_over:
            self._own_step_zero[0].update(scalars)
            self._own_step_zero[1].update(media or {})

    def _write_media(self, media: Mapping[str, Value], step: int, time: float | None) -> None:
        from trackhub._values import codec
        from trackhub._values.table import Table

        for name, value in media.items():
            try:
                if isinstance(value, Table) and value.append and not value.rows:
                    continue
                self._recorder.append(Kind.MEDIA, {"name": name, "value": codec.encode(value)}, step, time)
            except ValueError as error:
                self._warn(f"{name!r} is left out: {error}", key=("value", name))

    def _notice_repeats(self, scalars: Mapping[str, object], step: int) -> None:
        names = self._names if step == self._names_step else ()
        if not isinstance(names, set):  # A step's own dict is shared with the callbacks.
            names = set(names)
            self._names_step, self._names = step, names
        if not names.isdisjoint(scalars):
            self._warn(
                f"{min(names.intersection(scalars))!r} was logged twice at step {step}. Call run.step() once "
                "per optimizer step, or pass step=.",
                key="repeat",
            )
        names.update(scalars)

    def _checked(self, value: Any, argument: str) -> int | None:
        whole = whole_number(value)
        if whole is None:
            self._warn(
                f"{argument}= must be a whole number from 0 up; got {value!r}, which is ignored.",
                key=argument,
            )
        return whole
