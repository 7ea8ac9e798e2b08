"""What every adapter does with its run: open it late, line it up with the trainer, close only its own."""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from trackhub._base.blame import unguarded
from trackhub._base.errors import SetupError
from trackhub._contract.data import Status
from trackhub._run.controls import controls
from trackhub._run.ending.exit import open_runs
from trackhub._run.logging.clock import Clock
from trackhub._run.opening.resume import Continuation, Draft, SavedState, StateWithParams, read_state
from trackhub._run.opening.start import refuse_unknown, start
from trackhub._run.other_ranks.link import link
from trackhub._run.run import Run
from trackhub._setup import settings

RunOrProject = Run | str | os.PathLike[str] | None
State = Mapping[str, Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_START_ARGUMENTS = inspect.signature(start, eval_str=True).parameters
# Runs that an adapter opened and whose trainer has not reported its end.
_in_training: dict[Run, weakref.ref[Tracking]] = {}


def takes_start_arguments(function: _Function) -> _Function:
    """Show `start()`'s arguments in place of `**start_arguments`, to `help()` and to config tools.

    `function` must have no positional-only argument with a default, since jsonargparse takes those for required.
    """
    signature = inspect.signature(function)
    own = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
    added = [
        each.replace(kind=each.KEYWORD_ONLY) for name, each in _START_ARGUMENTS.items() if name not in own
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own.values(), *added])
    return function


class _Extras(dict[str, Any]):
    """A dict that can be referred to weakly."""


class Tracking:
    """An adapter's run. It is either the user's `Run`, or is started with the user's arguments when first needed."""

    draft: Draft | None = None
    """Set by an adapter that must know a new run's name before it opens the run."""
    _opened_at: Clock | None = None
    _still_starts_over = False

    def __init__(self, run: RunOrProject, arguments: Mapping[str, Any]) -> None:
        refuse_unknown(arguments)
        link.watch()  # Some frameworks make the adapter on every rank, and call it on rank 0 alone.
        # Config tools pass every default that they see.
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if isinstance(run, Run) and (
            late := [key for key in arguments if key != "plugins" or arguments[key]]
        ):
            raise SetupError(f"The run has started already, so pass {min(late)}= to trackhub.start().")
        if not (run is None or isinstance(run, (Run, str, os.PathLike))):
            raise SetupError(f"Pass a Run or the name of a project; got {type(run).__name__}.")
        self.owns_run = not isinstance(run, Run)
        self.arguments = {"project": run, **arguments} if self.owns_run else {}
        self.run = run if isinstance(run, Run) else None
        """The run, open or not, or None before it has been opened."""
        self.step_offset = self.epoch_offset = 0
        """What to add to the trainer's counts, which start at 0 again when it trains on in the same run."""
        self._closed_at: Continuation | None = None
        self._extras = _Extras()

    @property
    def is_open(self) -> bool:
        return self.run is not None and self._closed_at is None

    @property
    def is_strict(self) -> bool:
        if self.run:
            return controls(self.run).strict
        return settings.load(strict=self.arguments.get("strict")).strict

    def open(self, *, resume: State | None = None, **defaults: Any) -> Run:
        """Return the open run. After `close()` it is opened again, so that an evaluation adds to its training.

        `defaults` are arguments of `start()`, such as `rank` or `name`, that the user's own override. Under a new
        name a resume is a fork, so wrap a name that the user did not choose in `MadeUpName`.
        """
        if self.run and self.is_open:
            return self.run
        _fail_abandoned_runs()
        if self._closed_at and not resume:
            defaults.pop("name", None)  # One adapter is one run, whatever its next trainer is called.
        arguments = {key: value for key, value in self.arguments.items() if value is not None}
        arguments = {
            key: value for key, value in defaults.items() if f"TRACKHUB_{key.upper()}" not in os.environ
        } | arguments
        if self._closed_at or not arguments.get("resume"):
            own_end = None if self._still_starts_over else self._closed_at
            arguments["resume"] = resume or own_end or self.draft
        with unguarded:
            self.run, self._closed_at = start(**arguments), None
        self._opened_at = controls(self.run).clock
        return self.run

    def begin(
        self,
        *,
        step: int = 0,
        epoch: int = 0,
        resume: State | None = None,
        counts_steps: bool = False,
        reports_end: bool = True,
        **defaults: Any,
    ) -> Run:
        """Open the run for a trainer that has `step` steps and `epoch` epochs behind it.

        `resume` is the run's state in the checkpoint that the trainer has loaded. From now until `close()`,
        a run of the adapter's own counts as failed, since many trainers report no exception. Without
        `reports_end`, as in a loop of the user's own, it has the status with which the script ends.
        With `counts_steps`, what is logged before the first step lands at step 0, and not at the epoch's number.
        """
        if self.run in _in_training:
            self._close("failed")
        was_open = self.is_open
        run = self.open(resume=resume, **defaults)
        if resume and was_open:
            _go_back(run, read_state(resume))
        control, trainers = controls(run), Clock(step=step, stepped=step > 0, epochs_begun=epoch)
        if control.starts_over:
            control.move_to(trainers, rewind=True)
        elif _is_untouched(run):
            control.move_to(trainers, rewind=False)
        if counts_steps:
            control.count_steps()
        clock = control.clock
        self.step_offset = max(0, clock.step - step)
        self.epoch_offset = max(0, clock.epochs_begun - epoch)
        if self.owns_run and controls(run).is_owner:
            # After a caught out-of-memory error, the open run must not keep the model and the trainer alive.
            self._extras = _Extras(run.extras)
            run.extras = weakref.proxy(self._extras)
            _in_training[run] = weakref.ref(self, lambda _: setattr(run, "extras", {}))
            if reports_end:
                open_runs.add(
                    id(run), lambda status: run.finish("failed" if status == "finished" else status)
                )
        return run

    def close(self, error: BaseException | None = None) -> None:
        """Finish a run of the adapter's own, with the status that follows from `error`."""
        if run := self._release():
            run.__exit__(type(error) if error else None, error, None)

    def follow(self, state: State) -> None:
        """Learn that the run went on in another process, as under a launcher, and now stands at `state`."""
        saved = read_state(state)
        if not self.is_open:
            self._closed_at, self._still_starts_over = Continuation(state, plugins={}), False
        elif self.run and self.run.id == saved.run.id:
            controls(self.run).move_to(saved.clock, rewind=False)

    def agreed_stop(self) -> bool:
        """Whether any rank wants to stop. In a `torch.distributed` group, every rank must ask at the same point."""
        with unguarded:  # A collective fails when a rank has died, which the trainer must learn.
            return self.run is not None and controls(self.run).agreed_stop()

    def for_pickle(self) -> object:
        """Return plain data for `from_pickle()`. Capture's subclass is pickled as it is, for spawned ranks."""
        if type(self) is not Tracking:
            return self
        return {
            "owns_run": self.owns_run,
            "arguments": self.arguments,
            # Loading a model must not join a run that has ended.
            "run": self.run if self.is_open else None,
            "offsets": (self.step_offset, self.epoch_offset),
            "closed_at": self._closed_at and dict(self._closed_at),
            "starts_over": self._still_starts_over,
            "draft": None if self.draft is None else (self.draft.id_start, self.draft.name),
        }

    @classmethod
    def from_pickle(cls, saved: Mapping[str, Any]) -> Tracking:
        tracking = cls(None, {})
        tracking.owns_run, tracking.arguments = saved["owns_run"], saved["arguments"]
        tracking.run, tracking._still_starts_over = saved["run"], saved["starts_over"]
        tracking.step_offset, tracking.epoch_offset = saved["offsets"]
        tracking._closed_at = saved["closed_at"] and Continuation(saved["closed_at"])
        if saved["draft"]:
            draft = tracking.draft = Draft()
            draft.id_start, draft.name = saved["draft"]
        return tracking

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_extras": _Extras()} | ({"run": None} if self._closed_at else {})

    def _close(self, status: Status) -> None:
        if run := self._release():
            run.finish(status)

    def _release(self) -> Run | None:
        run = self.run
        if not (run and self.owns_run and self.is_open):
            return None
        if _in_training.pop(run, None):
            run.extras = self._extras
        self._closed_at = Continuation(run.state_dict())
        # With `id=` alone, a training replaces the earlier ones, even if an evaluation comes before it.
        control = controls(run)
        self._still_starts_over = (
            "id" in self.arguments and control.starts_over and control.clock == self._opened_at
        )
        if run.stop_requested:
            # The callback that stopped this training would stop the next one before it began.
            self._closed_at["plugins"] = {}
        return run


def with_params(state: State | None, params: Callable[[], Any]) -> State | None:
    """Add the params that the adapter will log. If one has changed, resuming a finished run forks it.

    Leave out those that the framework changes at each launch, such as the checkpoint's path.
    """
    with contextlib.suppress(Exception):  # The same fault is reported when the params are logged.
        return state and StateWithParams(state, params())
    return state


def goes_on_from(run: Run, state: State) -> bool:
    """Whether `run` is the run of `state`, or a fork of it."""
    id = state["run"]["id"]
    return id == run.environment.get("forked_from") or controls(run).has_id(id)


def moved(state: State, *, step: int, epoch: int) -> dict[str, Any]:
    """Return `state` at another position, for a state that was not saved together with the trainer's checkpoint."""
    clock = Clock(step=step, stepped=step > 0, epochs_begun=epoch)
    return msgspec.structs.replace(read_state(state), clock=clock).as_dict()


def _is_untouched(run: Run) -> bool:
    return not run.global_step and run.epoch is None


def _go_back(run: Run, saved: SavedState) -> None:
    """Resume a run that was open before the trainer loaded its checkpoint."""
    control = controls(run)
    if _is_untouched(run) and saved.run.id != run.id and not control.starts_over:
        control.move_to(saved.clock, rewind=False)
    elif control.starts_over or (saved.clock != control.clock and control.has_id(saved.run.id)):
        control.move_to(saved.clock, rewind=True)


def _fail_abandoned_runs() -> None:
    for run, adapter in list(_in_training.items()):
        if adapter() is None:
            del _in_training[run]
            run.finish("failed")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_training.clear)
