"""`Run`: everything that a trainer calls."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, get_args

from trackhub._base.messages import describe
from trackhub._base.public import public
from trackhub._contract.data import Status
from trackhub._contract.info import RunInfo
from trackhub._delivery.state import DeliveryState
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind
from trackhub._journal.roles import Joiner
from trackhub._journal.status import status_after
from trackhub._run import notebook, ranks
from trackhub._run.controls import Controls, controls
from trackhub._run.ending import closing, signals
from trackhub._run.ending.exit import open_runs
from trackhub._run.logging import axes
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.logging.file_log import StrPath
from trackhub._run.opening.copies import Handover, plain_handover
from trackhub._run.opening.open_run import Opening
from trackhub._run.opening.resume import History
from trackhub._run.parts import Parts, Setup
from trackhub._values.params import plain_params, text_of

# This process's runs, by folder, start and role. A pickle that comes back to its process becomes the same object.
_runs: weakref.WeakValueDictionary[tuple[Path, float, Joiner | None], Run] = weakref.WeakValueDictionary()


@public("trackhub")
class Run(RunInfo):
    """A training run. `trackhub.start()` makes one, and `trackhub.join()` adds a writer to one.

    A run is safe across threads. A forked or unpickled copy logs to the same run, and never ends it.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.identity, parts.dir, {}, parts.warn)
        self.extras: dict[str, Any] = {}
        """Live objects that the trainer shares with callbacks, such as the model. They are never stored."""
        self._parts = parts
        self._recorder = parts.recorder
        self._timeline = parts.timeline
        self._controls = Controls(self, parts)
        self._children_named: Counter[str] = Counter()
        self._finishing = False
        self._outcome: dict[str, DeliveryState] = {}
        _runs[parts.dir, self.started, parts.recorder.joiner] = self

    @property
    def state(self) -> dict[str, Any]:
        """JSON values that belong to the callback being called. They are saved in `state_dict()`."""
        return self._recorder.plugins.state if self._recorder.plugins else self._state

    @property
    def global_step(self) -> int:
        """How many optimizer steps are complete."""
        self._recorder.follow_leader()
        return self._recorder.clock.step

    @property
    def epoch(self) -> int | None:
        """The epoch that began last, counted from 0, or None before the first."""
        self._recorder.follow_leader()
        return self._recorder.clock.epoch

    @property
    def rank(self) -> int:
        """This process's global rank. Only rank 0 records; callbacks run on every rank."""
        return self._parts.setup.rank

    @property
    def stop_requested(self) -> bool:
        """Whether to stop. Within `epochs()` in a process group, it turns true only once all ranks agree."""
        return self._parts.stop.reason is not None and not self._parts.stop.awaits_agreement

    @property
    def config(self) -> Mapping[str, Any]:
        """A read-only copy of the params so far, nested as logged, with secrets masked."""
        return MappingProxyType(deepcopy(self._recorder.so_far.params))

    @property
    def summary(self) -> Mapping[str, float | str]:
        """A read-only copy of what `log_summary()` has been given."""
        return MappingProxyType(dict(self._recorder.so_far.summary))

    @property
    def links(self) -> Mapping[str, str]:
        """Each tracker's link to the run, or the command that shows it. Before a tracker has opened, its location."""
        return MappingProxyType(self._recorder.trackers.links() if self._recorder.trackers else {})

    # The lifecycle

    def epochs(self, count: int) -> Iterator[int]:
        """Yield `count` epoch numbers and emit their events, leaving out those done before a resume.

        The loop ends early on a stop request. A second call continues the numbering. In a `torch.distributed`
        process group, every rank must run the loop.
        """
        stop, together = self._parts.stop, ranks.in_process_group()
        try:
            for epoch in self._timeline.next_loop(count):
                self._timeline.epoch_end(None)
                if stop.agree():
                    return
                stop.awaits_agreement = together
                self._timeline.epoch_start(epoch)
                yield epoch
            self._timeline.epoch_end(None)
            stop.agree()
        finally:
            stop.awaits_agreement = False
            self._timeline.leave_loop()

    def step(self, values: Mapping[str, Any] | None = None, *, step: int | None = None) -> None:
        """Count one optimizer step, or set the count to `step`, and log `values` there."""
        self._timeline.log(values, step, None, True)

    def pretrain_routine_end(self) -> None:
        """Say that model and data are ready. Otherwise the first epoch or step implies it."""
        self._timeline.mark(Kind.PRETRAIN_ROUTINE_END)

    def train_start(self) -> None:
        """Say that training begins. Otherwise the first epoch or step implies it."""
        self._timeline.mark(Kind.TRAIN_START)

    def epoch_start(self, epoch: int | None = None) -> None:
        """Begin an epoch, by default the next, and close any that is open. For trainers that own their loop."""
        self._timeline.epoch_start(epoch)

    def epoch_end(self, values: Mapping[str, Any] | None = None) -> None:
        """Log `values` and close the epoch. Call it after validation."""
        self._timeline.epoch_end(values)

    def request_stop(self, reason: str = "requested") -> None:
        """Ask the trainer to stop. The first reason goes to the summary, as `stop_reason`."""
        self._parts.stop.request(text_of(reason))

    def finish(self, status: Status = "finished") -> dict[str, DeliveryState]:
        """End the run, wait for as long as delivery advances, and return each tracker's state.

        Only the first call counts. A child run does not wait; its parent does that for it. A signal handler
        may call this, whatever it has interrupted.
        """
        if status not in get_args(Status):
            raise ValueError(f'status must be "finished", "failed" or "killed"; got {status!r}.')
        self._recorder.failure_counts = True  # A status that the user gives holds even in a reopened run.
        return self._finish(status)

    def _finish(self, status: Status) -> dict[str, DeliveryState]:
        recorder = self._recorder
        if not recorder.is_owner:
            if status == "finished":
                self._parts.inputs.wait()
            return closing.deliver_as_guest(self._parts, waits_for_owner=False)
        if recorder.plugins and recorder.plugins.is_calling and not signals.in_signal_handler():
            raise RuntimeError("A callback cannot finish its run. Call run.request_stop().")
        with recorder.lock:
            if self._finishing:
                return self._outcome
            self._finishing = True
        with signals.set_aside(recorder.lock):
            try:
                closing.end_training(self._parts, status)
            except BaseException as error:
                self._close(status_after(error))
                raise
            self._close(status)
        if recorder.trackers and status == "finished":
            recorder.trackers.raise_if_strict()
        return self._outcome

    def __enter__(self) -> Run:
        open_runs.guard(id(self))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        status = status_after(error)
        if status != "finished" and not self._finishing:
            self._parts.error = error
        try:
            self._finish(status)
        except Exception as later:
            if status == "finished":
                raise
            self.warn(f"A callback failed while the run was ending ({describe(later)}).")

    # Logging

    def log(self, values: Mapping[str, Any], *, step: int | None = None) -> None:
        """Log scalars and rich values at the current step, or at `step`. This never advances the step.

        One call's metrics, summary, config or artifact metadata can have 100,000 keys and list items at all levels
        together, 10 million characters of text, 50 levels, and flattened names of 10,000 characters. A key whose
        value is past a limit is left out, with a warning that names it, and the rest of the call arrives. Where
        only the sum is too large, the outermost key that does not fit is left out.
        """
        self._timeline.log(values, step)

    def log_params(self, params: Any) -> None:
        """Add to the config: a dict, dataclass, Namespace, pydantic model or OmegaConf, nested or not."""
        if self._recorder.joiner:
            self.warn("A process that has joined a run cannot change its params. Use log_summary().")
        elif plain := plain_params(params, self._warn):
            self._recorder.emit(Kind.PARAMS, plain)

    def log_summary(self, values: Mapping[str, Any]) -> None:
        """Log final numbers or strings, which lie on no curve."""
        self._timeline.summarise(values)

    def define_axis(self, pattern: str, axis: str) -> None:
        """Have the series that match `pattern`, where `*` is anything, drawn against the series `axis`."""
        axes.define_axis(self._recorder, pattern, axis)

    def alert(self, text: str) -> None:
        """Record a message for a person. `trackhub show` has it, and the tracker `webhook` posts it."""
        self._parts.alert(text_of(text))

    def log_artifact(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        type: str = "file",
        aliases: Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
        copy: bool = True,
    ) -> None:
        """Log a file or folder as it is now. `type="model"` makes it a model in each tracker's own terms.

        With `copy=False`, no snapshot is taken. Use that only for a file that will not change until it is delivered.
        """
        aliases = [aliases] if isinstance(aliases, str) else [text_of(alias) for alias in aliases or ()]
        name = text_of(name) if name else None
        self._parts.files.artifact(
            path, name, text_of(type), aliases, plain_params(metadata, self._warn), copy
        )

    def use_artifact(
        self,
        path_or_uri: StrPath,
        *,
        name: str | None = None,
        type: str = "dataset",
        digest: str | None = None,
    ) -> None:
        """Record that the run reads this data or model. Nothing is copied, and a URI is not opened.

        Without `digest`, a path is hashed. A folder or large file is hashed in a thread, which `finish()` waits for.
        """
        self._parts.inputs.use(path_or_uri, name, type, digest)

    def log_checkpoint(
        self,
        path: StrPath,
        *,
        metric: str | None = None,
        mode: Mode | None = None,
        score: float | None = None,
        keep: int = 1,
        name: str | None = None,
        step: int | None = None,
    ) -> None:
        """Log a checkpoint file or folder as it is now. The `keep` best are kept, and the last.

        They are ranked by `score`, or else by the value of `metric` logged since the previous checkpoint;
        `mode` is "min" or "max". Without a score, a checkpoint can only be the last.
        Give `step` for a checkpoint that was saved earlier. Its score is then the `metric` logged with that `step=`.
        Raises `ValueError` for a metric that was never logged.
        """
        self._parts.log_checkpoint(path, text_of(name) if name else None, metric, mode, score, keep, step)

    # Everything else

    def child(
        self,
        name: str,
        *,
        config: Any = None,
        tags: Iterable[str] | None = None,
        plugins: Sequence[object] = (),
        resume: Mapping[str, Any] | None = None,
    ) -> Run:
        """Start a run below this one, in the same trackers, with its own clock, callbacks, status and stop.

        After a resume, a child of the same name is the same run. This run's end ends its open children.
        """
        name = text_of(name)
        with self._recorder.lock:
            self._children_named[name] += 1
            ordinal = self._children_named[name]
        opening = Opening.of_child(self._parts, name, ordinal, tags, plugins, resume, config)
        child = open_run(opening, config)
        if not self._recorder.closed:
            with self._recorder.lock:
                self._timeline.training.take_status()
                self._recorder.write(Kind.CHILD, {"id": child.id})
        if (self._recorder.is_owner or self._recorder.joiner) and not self._finishing:
            opening.parts.parent = self._parts
            self._parts.open_children.append(child.finish)
        return child

    def state_dict(self, *, epoch_done: bool = True) -> dict[str, Any]:
        """Return a small dict of JSON values to save with a checkpoint, for `start(resume=...)` or `fork=`.

        The current epoch counts as done; pass `epoch_done=False` in the middle of one.
        """
        return self._parts.state_dict(epoch_done)

    def flush(self) -> None:
        """Return when the journal is on disk, safe from a power cut. It waits for no tracker."""
        self._timeline.backlog.wait()
        self._parts.peers.settle()
        self._recorder.sync()
        if self._recorder.plugins and not self._finishing:
            self._recorder.plugins.notify("on_flush")

    def wait(self, timeout: float | None = None) -> dict[str, DeliveryState]:
        """Wait until the trackers have everything logged so far, and return each one's state.

        It waits at most `timeout` seconds; with None, for as long as delivery advances.
        """
        return self._parts.wait_for_trackers(timeout)

    def native(self, tracker: str) -> Any:
        """Return the SDK's own object behind an inline tracker, or None where that tracker is not open."""
        return self._recorder.trackers.native(tracker) if self._recorder.trackers else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Run._from_pickle, (plain_handover(self._identity, self._parts),)

    @classmethod
    def _from_pickle(cls, saved: Mapping[str, Any]) -> Run:
        """Pickles name this method and hold plain data, so that private classes are free to change."""
        return _rejoin(*Handover.from_plain(saved))

    def _repr_html_(self) -> str:
        return notebook.as_html(self, self.links)

    def _close(self, status: Status) -> None:
        parts = self._parts
        try:
            closing.end_attempt(parts, status)
        finally:
            parts.files.wait_for_discards()
            open_runs.remove(id(self))
            notebook.forget(parts)
            if parts.parent:
                parts.parent.open_children.remove(self.finish)
            self._outcome = closing.deliver(parts)


def open_run(opening: Opening, config: Any) -> Run:
    run = Run(opening.parts)
    finish = run._finish  # noqa: SLF001
    open_runs.add(id(run), lambda status: finish(notebook.status_at_exit(opening.parts, status)))
    notebook.watch(opening.parts, finish)
    try:
        opening.begin(run)
        run.log_params(config)
    except BaseException as error:
        with contextlib.suppress(Exception):
            finish(status_after(error))
        raise
    return run


def owned_run(id: object) -> Run | None:
    """The run of this id, if it is open and this process owns it."""
    runs = (run for run in list(_runs.values()) if controls(run).is_owner and controls(run).is_open)
    return next((run for run in runs if run.id == id), None)


def guest_of(folder: RunFolder) -> Run:
    """Return a `Run` that logs to the attempt that another process has open, as an unpickled copy would."""
    attempt, identity = folder.newest()
    setup = Setup(
        root=folder.path.parent, rank=0, records=True, strict=False, timeout=0, trackers=[], context=None
    )
    return _rejoin(identity, setup, History(), folder, attempt)


def _rejoin(*fields: Any) -> Run:
    """Unpickle a run, from the fields of a `Handover`."""
    handover = Handover(*fields)
    key = handover.setup.root / handover.identity.id, handover.identity.started, handover.joiner
    return _runs.get(key) or Run(handover.parts())
