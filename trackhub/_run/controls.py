"""What an adapter may do with a run, beyond the public `Run`. Adapters reach a run's parts through this alone."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trackhub._contract.axes import closest_pattern
from trackhub._contract.info import RunInfo
from trackhub._journal.records import Kind
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.logging.clock import Clock
from trackhub._run.logging.file_log import StrPath
from trackhub._run.logging.held_values import HeldValues
from trackhub._run.other_ranks.messages import Failure
from trackhub._run.parts import Parts
from trackhub._run.relay import Relay

# By the `id()` of the `Run`, which keeps its controls alive.
_controls: weakref.WeakValueDictionary[int, Controls] = weakref.WeakValueDictionary()


def controls(run: RunInfo) -> Controls:
    return _controls[id(run)]


class Controls:
    def __init__(self, run: RunInfo, parts: Parts) -> None:
        self._parts = parts
        _controls[id(run)] = self

    @property
    def records(self) -> bool:
        """Whether anything is stored. If not, an adapter can spare itself the work of saving a model."""
        return self._parts.setup.records

    @property
    def is_owner(self) -> bool:
        """False for a forked or unpickled copy, which logs to the run but never ends it."""
        return self._parts.recorder.is_owner

    @property
    def is_open(self) -> bool:
        return not self._parts.recorder.closed

    @property
    def strict(self) -> bool:
        return self._parts.setup.strict

    @property
    def has_callbacks(self) -> bool:
        return self._parts.recorder.plugins is not None

    @property
    def discovered(self) -> list[str]:
        """The trackers that are in use without having been named."""
        return [each.plugin for each in self._parts.setup.trackers if not each.named]

    @property
    def latest(self) -> Mapping[str, float]:
        """The last value of each scalar."""
        return self._parts.timeline.latest

    @property
    def held(self) -> HeldValues:
        """Where values can wait until their step is certain."""
        return self._parts.held

    def suggest_axis(self, name: str, axis: str) -> None:
        """Define a series' axis, unless a pattern has done so."""
        recorder = self._parts.recorder
        if not closest_pattern(name, recorder.so_far.axes):
            recorder.emit(Kind.AXES, {name: axis})

    @property
    def clock(self) -> Clock:
        """A copy of the run's step and epoch counters."""
        return copy.copy(self._parts.recorder.clock)

    @property
    def given_step(self) -> int:
        """The `step=` of the last `log()` that had one, or 0."""
        return self._parts.timeline.given_step

    @property
    def starts_over(self) -> bool:
        """Whether the run was opened with `id=` alone, so that the next training replaces the earlier ones."""
        return self._parts.timeline.starts_over

    def has_id(self, id: str) -> bool:
        """Whether this is the run's id, here or on rank 0, which saves the checkpoints."""
        return id == self._parts.identity.id or id == self._parts.peers.id_on_rank_zero()

    def move_to(self, clock: Clock, *, rewind: bool) -> None:
        """Set the clock to the trainer's own counts. With `rewind`, later steps are taken back once training begins."""
        self._parts.timeline.move_to(clock, rewind=rewind)

    def rewind_now(self) -> bool:
        """Apply a pending rewind now, for a trainer that is sure to train. Return False if none was pending."""
        recorder, training = self._parts.recorder, self._parts.timeline.training
        with recorder.lock:
            waits = training.pending.rewind is not None
            training.begin()
        recorder.settle()
        return waits

    def let_failure_count(self) -> None:
        """Have a failure become the status of a reopened run, even if this attempt does not train."""
        self._parts.recorder.failure_counts = True

    def count_steps(self) -> None:
        """Say that the trainer counts steps. Values before the first then land at step 0, not the epoch's number."""
        self._parts.recorder.clock.stepped = True

    def promise_checkpoint(
        self,
        name: str | None,
        metric: str | None,
        mode: Mode | None,
        score: Any,
        keep: int,
        step: int | None = None,
        *,
        ranks_anew: bool = False,
    ) -> Callable[[StrPath], None]:
        """Fix a checkpoint's score and position now. Return a function that logs its file once that is written.

        With `ranks_anew`, the checkpoint becomes the best whatever its score, for a trainer that picks its own best.
        """
        return self._parts.files.promise(name, metric, mode, score, keep, step, ranks_anew)

    def log_model(self, path: StrPath, step: int, alias: str, metadata: dict[str, Any]) -> None:
        """Log an artifact of the type "model" at the earlier step at which it was saved."""
        self._parts.files.artifact(path, None, "model", [alias], metadata, True, step)

    def log_from_any_rank(self, scalars: dict[str, float], step: int) -> None:
        """Log numbers that only this rank knows, by way of rank 0."""
        if self._parts.setup.rank:
            self._parts.peers.send_points(scalars, step)
        else:
            self._parts.timeline.log(scalars, step)

    def explain(self, error: BaseException | None, failures: Sequence[Failure]) -> None:
        """Record the failures of ranks that have no run. If `error` ends the run, the first becomes its cause."""
        self._parts.peers.failures.explain(error, failures)

    def state_json(self) -> bytes:
        """`Run.state_dict()` as JSON, for an adapter that needs it after every step."""
        return self._parts.state_json(epoch_done=True)

    def agreed_stop(self) -> bool:
        """Whether any rank wants to stop. In a `torch.distributed` group, every rank must ask at the same point."""
        return self._parts.stop.agree()

    def relay(self) -> Relay:
        return Relay(self._parts)

    def start_arguments(self) -> dict[str, Any]:
        """Return the arguments with which `start()` opens this run again, in the trackers that it has now."""
        identity, setup = self._parts.identity, self._parts.setup
        trackers = {
            each.name: {**each.options, "plugin": each.plugin, "inline": each.inline}
            for each in setup.trackers
        }
        return {
            "project": identity.project,
            "id": identity.id,
            "name": identity.name,
            "group": identity.group,
            "tags": identity.tags or None,
            "dir": setup.root,
            "trackers": trackers,
            "disabled": not setup.records,
        }
