"""Wraps the SDK in a captured script."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trackhub.sources import Capture, Restart
from trackhub_wandb import _destination
from trackhub_wandb._capture.run import Recording, has_own_folder
from trackhub_wandb._capture.values import Converter
from trackhub_wandb._format.names import given_project, qualified_id, used_artifact
from trackhub_wandb._sdk import capture as _sdk

_LEFT_OUT = ("alert", "link_artifact", "mark_preempting", "write_logs")
# In a run that is not disabled, these go through the calls that are wrapped or counted.
_LEFT_OUT_WHEN_DISABLED = (
    "finish_artifact",
    "link_model",
    "log_code",
    "upsert_artifact",
    "use_model",
    "watch",
)
# A disabled run of an old SDK forgets these arguments of `init()`. Each has a variable too.
_LABELS = {
    "id": "RUN_ID",
    "name": "NAME",
    "project": "PROJECT",
    "group": "RUN_GROUP",
    "tags": "TAGS",
    "notes": "NOTES",
}


class Wrappers:
    def __init__(self, wandb: Any, capture: Capture) -> None:
        self._wandb = wandb
        self._capture = capture
        self._converter = Converter(wandb)
        self._recordings: dict[int, Recording] = {}  # by the id() of the SDK's run, while that is open
        self._thread = threading.local()
        self._has_disabled_run = False

    def install(self) -> None:
        wandb = self._wandb
        self._wrap(wandb, "init", self._opened)
        self._wrap(wandb, "teardown", self._torn_down)
        self._wrap(wandb.util, "ensure_matplotlib_figure", self._converter.note_figure)
        for name in ("update", "__setitem__", "__setattr__", "setdefaults", "update_locked", "merge_locked"):
            self._wrap(wandb.Config, name, self._configured)

        run_class = _sdk.run_class(wandb)
        self._capture.wrap(run_class, _sdk.LOG, self._logged)
        own = {_sdk.SET_SUMMARY: Recording.summary_record, _sdk.PREPARE_ARTIFACT: Recording.artifact}
        for name, after in self._callbacks(own, _LEFT_OUT).items():
            # If a private name has gone, the script can still make the call, so the loss needs a warning.
            if hasattr(run_class, name) or name not in _LEFT_OUT:
                with self._capture.guard(f"W&B's {name}()"):
                    self._capture.wrap(run_class, name, after)
        for name in ("name", "tags", "notes"):
            setter = SimpleNamespace(fset=getattr(run_class, name).fset)
            self._wrap(setter, "fset", self._for_run(Recording.relabel))
            setattr(run_class, name, getattr(run_class, name).setter(setter.fset))

        # A wrapper acts only while capture is on, which ends when the script starts a trackhub run itself.
        probe = SimpleNamespace(call=lambda answer: None)
        self._wrap(probe, "call", lambda _, answer: answer.append(True))
        _destination.capture_probes.append(probe.call)
        if wandb.run is not None:
            self._opened(wandb.run, id=wandb.run.id)

    def _wrap(self, owner: object, name: str, after: Callable[..., object]) -> None:
        """Skip a name that this release of the SDK lacks, since a script cannot call it either."""
        if hasattr(owner, name):
            self._capture.wrap(owner, name, after)

    def _callbacks(self, own: Mapping[str, Any], left_out: tuple[str, ...]) -> dict[str, Callable[..., None]]:
        """By the name of a run's method, what to call after it."""
        methods: dict[str, Any] = {"define_metric": Recording.define, "save": Recording.save, **own}
        return {
            _sdk.FINISH: self._finished,
            "use_artifact": self._used,
            **{name: self._for_run(method) for name, method in methods.items()},
            **{name: functools.partial(self._leave_out, f"calls of W&B's {name}()") for name in left_out},
        }

    def _wrap_disabled(self, run: Any) -> None:
        """A disabled run has empty methods of its own, in a subclass or on the object, so wrap the object."""
        own = {"log_artifact": Recording.artifact, "log_model": Recording.model}
        callbacks = self._callbacks(own, _LEFT_OUT + _LEFT_OUT_WHEN_DISABLED)
        callbacks.update(log=self._logged, finish=self._finished)
        for name, after in callbacks.items():
            if method := getattr(run, name, None):
                holder = SimpleNamespace(call=self._marked_as_sdks(method))
                self._capture.wrap(holder, "call", after)
                setattr(run, name, wrapped := functools.partial(holder.call, run))
                if getattr(self._wandb, name, None) == method:
                    setattr(self._wandb, name, wrapped)
        if not has_own_folder(run):
            _sdk.give_own_folder(run)
        if not self._has_disabled_run:
            self._has_disabled_run = True
            self._wrap(type(run.summary), "update", self._summarised)
            for name in ("__setitem__", "__setattr__"):
                self._wrap(type(run.summary), name, self._summarised_one)

    def _marked_as_sdks(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A disabled `log()` copies its row into the summary, which must not be taken for the script's own doing."""

        def call(_run: object, /, *args: Any, **kwargs: Any) -> Any:
            self._thread.is_in_sdk = True
            try:
                return method(*args, **kwargs)
            finally:
                self._thread.is_in_sdk = False

        return call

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
        """`log()` has no `_for_run()` wrapper, since a further call would slow each training step."""
        if recording := self._recordings.get(id(run)):
            recording.rows.log(data, step, commit)
        else:
            self._pass_over(run)

    def _used(
        self,
        artifact: Any,
        run: Any,
        /,
        artifact_or_name: Any,
        type: str | None = None,
        *_: object,
        **__: object,
    ) -> None:
        if not (recording := self._recordings.get(id(run))):
            self._pass_over(run)
        elif run.disabled:  # A disabled run looks nothing up.
            name = str(getattr(artifact_or_name, "name", artifact_or_name))
            recording.use(used_artifact(name, type or getattr(artifact_or_name, "type", None)))
        else:
            recording.use(used_artifact(artifact.qualified_name, artifact.type, artifact.digest))

    def _pass_over(self, run: Any) -> None:
        if _sdk.is_from_another_process(run):
            self._capture.leave_out("calls on a W&B run that was handed to another process")

    def _leave_out(self, kind: str, /, *_: object, **__: object) -> None:
        self._capture.leave_out(kind)

    def _opened(self, run: Any, /, *_: object, **arguments: Any) -> None:
        if id(run) in self._recordings:
            return  # The SDK has returned the run that is open.
        settings, disabled = run.settings, run.disabled
        if disabled and (arguments.get("reinit") or settings.reinit) in (True, "finish_previous"):
            self._torn_down(None)
        labels = _labels(run, arguments)
        stream = self._capture.open(
            tracker="wandb",
            id=qualified_id(labels["project"], labels["id"]),
            former_id=labels["id"],
            name=labels["name"] or labels["id"],
            project=given_project(labels["project"]),
            group=labels["group"] or run.sweep_id,
            tags=labels["tags"] or (),
            points_elsewhere=functools.partial(_points_elsewhere, run),
            flush=lambda: recording.flush(),
        )
        recording = self._recordings[id(run)] = Recording(run, stream, self._converter)
        if disabled:
            self._wrap_disabled(run)
        if moment := settings.resume_from or settings.fork_from:
            recording.rows.step = int(moment.value) + 1
            if settings.resume_from:
                stream.add(Restart(int(moment.value), run.start_time))
        elif run.resumed and isinstance(last := run.summary.get("_step"), int):
            recording.rows.step = last + 1
        elif settings.resume or arguments.get("id") or os.environ.get("WANDB_RUN_ID"):
            # Offline, a resumed run counts from 0 again. Like `wandb sync`, put its rows after the earlier ones.
            recording.rows.step = stream.last_step + 1
        recording.begin(labels["notes"])

    def _configured(self, _: object, config: Any, /, *__: object, **___: object) -> None:
        for recording in list(self._recordings.values()):
            if recording.run_config is config:
                recording.config()

    def _summarised(self, _: object, summary: Any, /, *args: Any, **kwargs: Any) -> None:
        if not getattr(self._thread, "is_in_sdk", False):
            for recording in list(self._recordings.values()):
                if recording.run.summary is summary:
                    recording.summary(dict(*args, **kwargs))

    def _summarised_one(self, _: object, summary: Any, key: str, value: Any) -> None:
        if type(value) is not type(summary):  # Reading a nested dict also sets it, as a summary.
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


def _labels(run: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    labels = {key: getattr(run, key) for key in _LABELS}
    if labels["name"] == f"dummy-{run.id}":
        labels["name"] = None
        for key, variable in _LABELS.items():
            text = os.environ.get(f"WANDB_{variable}")
            labels[key] = (
                arguments.get(key) or (text.split(",") if text and key == "tags" else text) or labels[key]
            )
    return labels


def _points_elsewhere(run: Any, options: Mapping[str, Any]) -> bool:
    settings, mode = run.settings, "disabled" if run.disabled else "offline" if run.offline else "online"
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
