"""Wraps the SDK in a captured script. A disabled run has methods of its own, which are wrapped in the same way."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trackhub.sources import Capture, Restart
from trackhub_wandb import _destination
from trackhub_wandb._capture.run import Recording
from trackhub_wandb._capture.values import Converter

_LEFT_OUT = ("alert", "link_artifact", "mark_preempting", "use_artifact", "write_logs")
# In a run that is not disabled, these go through the calls that are wrapped or counted.
_LEFT_OUT_WHEN_DISABLED = (
    "finish_artifact",
    "link_model",
    "log_code",
    "upsert_artifact",
    "use_model",
    "watch",
)
_MADE_UP_PROJECTS = ("uncategorized", "dummy")


class Wrappers:
    def __init__(self, wandb: Any, capture: Capture) -> None:
        self._wandb = wandb
        self._capture = capture
        self._converter = Converter(wandb)
        self._recordings: dict[int, Recording] = {}  # by the id() of the SDK's run, while that is open
        self._thread = threading.local()

    def install(self) -> None:
        wandb, sdk = self._wandb, self._wandb.sdk
        self._wrap(wandb, "init", self._opened)
        self._wrap(wandb, "teardown", self._torn_down)
        self._wrap(wandb.util, "ensure_matplotlib_figure", self._converter.note_figure)
        for name in ("update", "__setitem__", "__setattr__", "setdefaults", "update_locked", "merge_locked"):
            self._wrap(sdk.Config, name, self._configured)

        run_class = sdk.wandb_run.Run
        self._capture.wrap(run_class, "_log", self._logged)  # `watch()` does not go through `log()`.
        # Once an artifact is sent, the SDK may delete its copies of the files.
        own = {"_summary_update_callback": Recording.summary_record}
        self._wrap_run(run_class, own | {"_prepare_artifact": Recording.artifact}, _LEFT_OUT)
        for name in ("name", "tags", "notes"):
            setter = SimpleNamespace(fset=getattr(run_class, name).fset)
            self._wrap(setter, "fset", self._for_run(Recording.relabel))
            setattr(run_class, name, getattr(run_class, name).setter(setter.fset))
        with self._capture.guard("A disabled W&B run"):
            self._wrap_disabled(importlib.import_module("wandb.sdk.lib.noop_run"))

        # A wrapper acts only while capture is on, which ends when the script starts a trackhub run itself.
        probe = SimpleNamespace(call=lambda answer: None)
        self._wrap(probe, "call", lambda _, answer: answer.append(True))
        _destination.capture_probes.append(probe.call)
        if wandb.run is not None:
            self._opened(wandb.run, id=wandb.run.id)

    def _wrap(self, owner: object, name: str, after: Callable[..., object]) -> None:
        """What one release of the SDK lacks, a script cannot call either."""
        if hasattr(owner, name):
            self._capture.wrap(owner, name, after)

    def _wrap_run(self, kind: type, own: Mapping[str, Any], left_out: tuple[str, ...]) -> None:
        common: dict[str, Any] = {"define_metric": Recording.define, "save": Recording.save}
        for name, method in {**common, **own}.items():
            with self._capture.guard(f"W&B's {name}()"):
                self._capture.wrap(kind, name, self._for_run(method))
        self._wrap(kind, "_finish", self._finished)
        for name in left_out:
            self._wrap(kind, name, functools.partial(self._leave_out, f"calls of W&B's {name}()"))

    def _wrap_disabled(self, module: Any) -> None:
        kind, log = module.NoopRun, module.NoopRun.log

        @functools.wraps(log)
        def flagged_log(*args: Any, **kwargs: Any) -> Any:
            """It only copies the row into the summary, which must not be taken for the script's own doing."""
            self._thread.is_logging = True
            try:
                return log(*args, **kwargs)
            finally:
                self._thread.is_logging = False

        kind.log = flagged_log
        self._capture.wrap(kind, "log", self._logged)
        own = {"log_artifact": Recording.artifact, "log_model": Recording.model}
        self._wrap_run(kind, own, _LEFT_OUT + _LEFT_OUT_WHEN_DISABLED)
        self._wrap(kind, "finish", self._finished)
        self._wrap(module.SummaryDisabled, "update", self._summarised)
        for name in ("__setitem__", "__setattr__"):
            self._wrap(module.SummaryDisabled, name, self._summarised_one)

    def _for_run(self, method: Callable[..., None]) -> Callable[..., None]:
        def after(_: object, run: Any, /, *args: Any, **kwargs: Any) -> None:
            if recording := self._recordings.get(id(run)):
                method(recording, *args, **kwargs)
            else:
                self._pass_over(run)

        return after

    def _logged(
        self, _: object, run: Any, data: Any, step: Any = None, commit: Any = None, sync: object = None
    ) -> None:
        """Apart from the others, since each layer of calls counts here."""
        if recording := self._recordings.get(id(run)):
            recording.rows.log(data, step, commit)
        else:
            self._pass_over(run)

    def _pass_over(self, run: Any) -> None:
        if vars(run).get("_is_attached") or vars(run).get("_init_pid") != os.getpid():
            self._capture.leave_out("calls on a W&B run that was handed to another process")

    def _leave_out(self, kind: str, /, *_: object, **__: object) -> None:
        self._capture.leave_out(kind)

    def _opened(self, run: Any, /, *_: object, **arguments: Any) -> None:
        if id(run) in self._recordings:
            return  # The SDK has returned the run that is open.
        settings, disabled = run.settings, run.disabled
        if disabled and settings.reinit in (True, "finish_previous"):
            self._torn_down(None)
        stream = self._capture.open(
            tracker="wandb",
            id=run.id,
            name=run.id if run.name in (None, f"dummy-{run.id}") else run.name,
            project=None if run.project in _MADE_UP_PROJECTS else run.project,
            group=run.group or run.sweep_id,
            tags=run.tags,
            points_elsewhere=functools.partial(_points_elsewhere, settings),
            flush=lambda: recording.flush(),
        )
        recording = self._recordings[id(run)] = Recording(run, stream, self._converter)
        if moment := settings.resume_from or settings.fork_from:
            recording.rows.step = int(moment.value) + 1
            if settings.resume_from:
                stream.add(Restart(int(moment.value), run._start_time))  # noqa: SLF001
        elif run.resumed and isinstance(last := run.summary.get("_step"), int):
            recording.rows.step = last + 1
        elif settings.resume or arguments.get("id") or os.environ.get("WANDB_RUN_ID"):
            # Offline, a resumed run counts from 0 again. Like `wandb sync`, put its rows after the earlier ones.
            recording.rows.step = stream.last_step + 1
        recording.begin()

    def _configured(self, _: object, config: Any, /, *__: object, **___: object) -> None:
        for recording in list(self._recordings.values()):
            if vars(recording.run).get("_config") is config:
                recording.config()

    def _summarised(self, _: object, summary: Any, /, *args: Any, **kwargs: Any) -> None:
        if not getattr(self._thread, "is_logging", False):
            for recording in list(self._recordings.values()):
                if recording.run.summary is summary:
                    recording.summary(dict(*args, **kwargs))

    def _summarised_one(self, _: object, summary: Any, key: str, value: Any) -> None:
        if type(value) is not type(summary):  # To read a dict in it also sets it, as this class.
            self._summarised(None, summary, {key: value})

    def _finished(
        self, _: object, run: Any, /, exit_code: int | None = None, *__: object, **___: object
    ) -> None:
        if recording := self._recordings.pop(id(run), None):
            # The SDK's `with` gives 1 for Ctrl-C and for `sys.exit(0)` too.
            is_exit = isinstance(sys.exc_info()[1], (KeyboardInterrupt, SystemExit))
            recording.finish(None if is_exit and exit_code == 1 else exit_code)

    def _torn_down(self, _: object, /, exit_code: int | None = None) -> None:
        for recording in list(self._recordings.values()):
            self._finished(None, recording.run, exit_code)


def _points_elsewhere(settings: Any, options: Mapping[str, Any]) -> bool:
    mode = "disabled" if settings._noop else "offline" if settings._offline else "online"  # noqa: SLF001
    own = {
        "mode": mode,
        "project": settings.project,
        "entity": settings.entity,
        "base_url": settings.base_url,
    }
    if any(options.get(key) and str(options[key]).rstrip("/") != value for key, value in own.items()):
        return True
    folder = options.get("dir") if mode == "offline" else None
    return bool(folder and Path(folder).expanduser().resolve() != Path(settings.root_dir).resolve())
