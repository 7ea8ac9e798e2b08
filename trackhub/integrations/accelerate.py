"""Logging from a loop written with Hugging Face Accelerate."""

from __future__ import annotations

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from trackhub._base.messages import warn
from trackhub._contract.names import merge
from trackhub._run.controls import controls
from trackhub._run.opening.resume import read_state
from trackhub._run.run import Run
from trackhub._values.params import plain_params
from trackhub._values.scalars import whole_number
from trackhub._values.text import Text
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import (
    RunOrProject,
    State,
    Tracking,
    goes_on_from,
    takes_start_arguments,
    with_params,
)

with needs(__name__, "accelerate"):
    import accelerate
    from accelerate.tracking import GeneralTracker
    from torch.optim.optimizer import register_optimizer_step_post_hook

__all__ = ["TrackhubTracker"]

ACCELERATE = Framework("accelerate", accelerate, oldest="1.7", below="2")
_SETTINGS = ("num_processes", "distributed_type", "mixed_precision", "gradient_accumulation_steps")


class TrackhubTracker(PicklesPlainly, GeneralTracker):
    """An Accelerate tracker. Pass it in `Accelerator(log_with=...)`, which calls it on the main process only.

    Args:
        run: A `Run`, which is left open, or the project of a run that the tracker starts and ends.
            By default, a run is started in the project that is given to `init_trackers()`.
        start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_loop",)

    name = "trackhub"
    requires_logging_directory = False

    @takes_start_arguments
    def __init__(self, run: RunOrProject = None, **start_arguments: Any) -> None:
        super().__init__()
        ACCELERATE.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._defaults: dict[str, Any] = {}
        self._loop: _Loop | None = None

    @property
    def run(self) -> Run | None:
        """The run, or None before the first `log()` or `save_state()`."""
        return self._tracking.run

    @property
    def tracker(self) -> Run:
        """The run, opened now if necessary. `get_tracker("trackhub", unwrap=True)` returns this."""
        return self._loop.open() if self._loop else self._tracking.open(**self._defaults)

    @ACCELERATE.guarded
    def start(self) -> None:
        if self._loop:
            return
        # `init_trackers()` gives a tracker object neither the project nor the accelerator.
        lost = "its project is ignored, and neither load_state() nor a stop request has an effect"
        caller = ACCELERATE.caller("init_trackers", "self", "project_name", lost=lost) or {}
        self._defaults = {"project": caller.get("project_name")}
        self._loop = _Loop(self._tracking, caller.get("self"), self._defaults)

    @ACCELERATE.guarded
    def store_init_configuration(self, values: Any) -> None:
        self.start()
        if self._loop:
            self._loop.configure(values)

    @ACCELERATE.guarded
    def log(self, values: Mapping[str, Any], step: Any = None, **options: Any) -> None:
        if self._loop:
            self._loop.log(values, step)
        else:
            self._tracking.open(**self._defaults).log_summary(values)
            self._tracking.close()

    @ACCELERATE.guarded
    def finish(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.end()


class _OptimizerSteps:
    """Counts the steps of all PyTorch optimizers. Accelerate skips their `step()` while gradients accumulate."""

    def __init__(self, tracking: Tracking) -> None:
        self._tracking = tracking
        self._counts: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._total = 0
        self.hook = register_optimizer_step_post_hook(self._count)

    @property
    def total(self) -> int:
        # Several optimizers that take turns, as in a GAN, count as one step, so take the highest count.
        if self._counts:
            self._total += max(self._counts.values())
            self._counts.clear()
        return self._total

    @ACCELERATE.guarded
    def _count(self, optimizer: Any, *arguments: Any) -> None:
        # DeepSpeed's ZeRO calls its optimizer once per part of the weights in each step, so count per part.
        first_weight = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
        self._counts[id(optimizer), id(first_weight)] += 1


class _Loop:
    """Tracks `init_trackers()` to `end_training()`. The run opens late, since `load_state()` may name one to resume."""

    def __init__(self, tracking: Tracking, accelerator: Any, defaults: Mapping[str, Any]) -> None:
        self._tracking, self._accelerator, self._defaults = tracking, accelerator, defaults
        self._older_error = sys.exc_info()[1]
        self._params: list[Any] = []
        self._run: Run | None = None
        self._is_training = self._counts_steps = self._is_given_steps = False
        self._steps = _OptimizerSteps(tracking)
        self._step_at_start = tracking.run.global_step if tracking.run else sys.maxsize
        self._steps_before = 0
        """The run's step at the time when `_steps.total` was 0."""
        self._loaded: tuple[State, int] | None = None
        """The state in a loaded checkpoint, and `_steps.total` at that time. Cleared once training resumes from it."""
        self._logged_ahead: list[tuple[dict[str, Any], int]] = []
        self._saved: tuple[str, int] | None = None
        self._hooks = [self._steps.hook]
        if accelerator:
            self._hooks += [
                accelerator.register_save_state_pre_hook(self._save),
                accelerator.register_load_state_pre_hook(self._load),
            ]
            with ACCELERATE.guard(tracking, lost="the Accelerator's settings are not logged"):
                self._params.append({"accelerate": {name: getattr(accelerator, name) for name in _SETTINGS}})

    def configure(self, params: Any) -> None:
        # The dict is copied, since the script may change it before the run opens.
        self._params.append(dict(params) if isinstance(params, dict) else params)
        if self._run:
            self._run.log_params(params)

    def open(self, step: int | None = None) -> Run:
        """Return the run, at the position where training stands. `step` is the one that is about to be logged."""
        if self._loaded:
            state, steps_at_load = self._loaded
            if self._steps.total > steps_at_load:
                return self._resume(state, steps_at_load, step)
            # A checkpoint may be loaded only to be evaluated, so no training begins yet.
            return self._run or self._adopt(self._tracking.open(resume=self._with_params(state)))
        if not (self._run and self._is_training):
            # When a run is resumed by `id=` alone, only the first logged step tells how far back the script has gone.
            run = self._begin(step=step - 1 if step else 0)
            before = step - self._steps.total if step else min(run.global_step, self._step_at_start)
            self._steps_before = max(0, before)
            return run
        return self._run

    def log(self, values: Mapping[str, Any], step: Any) -> None:
        given = None if step is None else whole_number(step)
        run = self.open(given)
        if self._loaded and given is None:
            run.log_summary(values)
            return
        values = {name: Text(value) if isinstance(value, str) else value for name, value in values.items()}
        if step is None:
            self._counts_steps = True
            if (counted := self._counted()) > run.global_step:
                run.step(values, step=counted)
            else:
                run.log(values)
        elif given is not None and given > run.global_step and not self._loaded:
            self._is_given_steps = True
            run.step(values, step=given)
        else:
            run.log(values, step=step)
            if self._loaded and given and given > read_state(self._loaded[0]).clock.step:
                self._logged_ahead.append((values, given))
        if self._saved:
            self._update_checkpoint(run)
        if run.stop_requested and self._accelerator:
            self._accelerator.set_trigger()

    def end(self) -> None:
        try:
            with ACCELERATE.guard(self._tracking, lost="the run may lack its params"):
                self.open()
        finally:
            for hook in self._hooks:
                hook.remove()
        # If the script calls this from a `finally` or an `except`, its exception gives the run's status.
        error = sys.exc_info()[1]
        self._tracking.close(None if error is self._older_error else error)

    def _begin(self, **position: Any) -> Run:
        run = self._adopt(
            self._tracking.begin(**position, counts_steps=True, reports_end=False, **self._defaults)
        )
        self._is_training = True
        run.pretrain_routine_end()
        run.train_start()
        return run

    def _adopt(self, run: Run) -> Run:
        if run is not self._run:
            for params in self._params:
                run.log_params(params)
        accelerator = run.extras["trainer"] = self._accelerator
        lost = 'callbacks get no extras["model"]'
        if accelerator and ACCELERATE.has(accelerator, "_models", lost=lost):
            models = accelerator._models  # noqa: SLF001
            run.extras.update({"model": models[0]} if models else {})
        self._run = run
        return run

    def _resume(self, state: State, steps_at_load: int, step: int | None) -> Run:
        ahead, self._logged_ahead, self._loaded = self._logged_ahead, [], None
        saved, run = read_state(state), self._run
        if run and goes_on_from(run, state) and self._is_training:
            if step and step > run.global_step:
                return run  # The script has loaded older weights, but its step count goes on.
            controls(run).move_to(saved.clock, rewind=True)
        else:
            if run and not goes_on_from(run, state):
                self._tracking.close()
            run = self._begin(step=saved.clock.step, resume=self._with_params(state))
        self._steps_before = run.global_step - steps_at_load
        if controls(run).rewind_now():
            for values, at in ahead:
                run.log(values, step=at)
        return run

    def _with_params(self, state: State) -> State | None:
        def params() -> dict[str, Any]:
            merged: dict[str, Any] = {}
            for each in self._params:
                merged = merge(merged, plain_params(each, warn))
            return merged

        return with_params(state, params)

    def _counted(self) -> int:
        return self._steps_before + self._steps.total

    @ACCELERATE.guarded
    def _save(self, models: Any, weights: Any, folder: str) -> None:
        run = self.open()
        if self._loaded:
            state_file.write(run, os.path.join(folder, state_file.NAME), self._loaded[0])
            return
        # The checkpoint includes the steps since the last log. If the script passes `step=`, its count
        # may differ from the optimizer's, so the run stays where the script has put it.
        if (self._counts_steps or not self._is_given_steps) and self._counted() > run.global_step:
            run.step(step=self._counted())
        state_file.save(run, folder)
        self._saved = os.path.abspath(folder), self._steps.total

    @ACCELERATE.guarded
    def _update_checkpoint(self, run: Run) -> None:
        """Rewrite the last checkpoint's state, so that a resume keeps what was logged up to the next step."""
        if self._saved and self._saved[1] == self._steps.total and os.path.isdir(self._saved[0]):
            state_file.save(run, self._saved[0])
        else:
            self._saved = None

    @ACCELERATE.guarded
    def _load(self, models: Any, folder: str) -> None:
        if state := state_file.load(folder):
            self._loaded, self._saved, self._logged_ahead = (state, self._steps.total), None, []


def _have_init_trackers_call_start() -> None:
    """Patch `init_trackers()` to call `start()`. Without a config, Accelerate 1.7 calls no tracker before `log()`."""
    original = accelerate.Accelerator.init_trackers

    @functools.wraps(original)
    def init_trackers(self: Any, project_name: str, *args: Any, **kwargs: Any) -> None:
        original(self, project_name, *args, **kwargs)
        for tracker in self.trackers:
            if isinstance(tracker, TrackhubTracker):
                tracker.start()

    accelerate.Accelerator.init_trackers = init_trackers


if not hasattr(GeneralTracker, "start"):
    _have_init_trackers_call_start()
if hasattr(accelerate.tracking, "register_tracker_class"):
    accelerate.tracking.register_tracker_class(TrackhubTracker)
