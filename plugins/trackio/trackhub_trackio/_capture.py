"""Recording what a script gives to trackio. `trackio.log()` and its like all go through a `Run`."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from trackhub.sources import Alert, Capture, LeftOut, Params, Stream
from trackhub_trackio import _format, _sdk


@dataclass
class _Recording:
    stream: Stream | None = None
    has_logged: bool = False
    params: dict[str, str] = field(default_factory=dict)
    samples: Counter[str] = field(default_factory=Counter)
    early_samples: list[Mapping[str, Any]] = field(default_factory=list)
    """trackio's monitors start inside the run's constructor, before the stream is open."""


class TrackioCapture:
    def __init__(self, trackio: ModuleType, capture: Capture) -> None:
        self._trackio, self._capture = trackio, capture
        self._folder = _format.Folder(Path(trackio.TRACKIO_DIR).resolve())
        self._signature = inspect.signature(trackio.Run.__init__)
        self._of: weakref.WeakKeyDictionary[Any, _Recording] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def attach(self) -> None:
        capture, cls = self._capture, self._trackio.Run
        capture.wrap(cls, "__init__", self._created)
        for name in ("log", "log_system", "log_artifact", "alert", "finish"):
            capture.wrap(cls, name, getattr(self, f"_{name}"))
        capture.wrap(cls, "use_artifact", lambda *_, **__: capture.leave_out("uses of artifacts"))
        capture.wrap(self._trackio, "save", lambda *_, **__: capture.leave_out("files saved to a project"))

    def _created(self, _: None, run: Any, /, *args: Any, **kwargs: Any) -> None:
        given = self._signature.bind(run, *args, **kwargs).arguments
        self._open(run, name_is_made_up=not given.get("name"), resumes=bool(given.get("run_id")))

    def _open(self, run: Any, *, name_is_made_up: bool = False, resumes: bool = False) -> Stream:
        def points_elsewhere(options: Mapping[str, Any]) -> bool:
            return "dir" in options and Path(options["dir"]).expanduser().resolve() != self._folder.path

        with self._lock:
            recording = self._of.setdefault(run, _Recording())
            recording.stream = self._capture.open(
                tracker="trackio",
                id=run.id,
                name=run.name,
                name_is_made_up=name_is_made_up,
                project=run.project,
                group=run.group,
                points_elsewhere=points_elsewhere,
                flush=lambda: self._add_params(run),
            )
            for sample in _sdk.stored_system_samples(run) if resumes else ():
                recording.samples.update(sample.keys())
            while recording.early_samples:
                self._log_system(None, run, recording.early_samples.pop(0))
            return recording.stream

    def _stream(self, run: Any) -> Stream:
        """A run can be older than `trackhub.capture()`."""
        return (run in self._of and self._of[run].stream) or self._open(run, resumes=True)

    def _add_params(self, run: Any) -> None:
        """The config is a plain dict, so a change shows only by comparing."""
        stream, known = self._stream(run), self._of[run].params
        config = _format.params(run.config)
        if changed := {key: each for key, each in config.items() if known.get(key) != repr(each)}:
            known |= {key: repr(each) for key, each in changed.items()}
            stream.add(Params(changed))

    def _log(self, _: None, run: Any, /, metrics: Mapping[str, Any], step: int | None = None) -> None:
        stream, at = self._stream(run), _sdk.counted_step(run) if step is None else step
        # trackio saves the config with the first row, and so with what was added since `init()`.
        if not self._of[run].has_logged:
            self._of[run].has_logged = True
            self._add_params(run)
        stored = {}
        for name, value in metrics.items():
            if isinstance(value, self._trackio.Trace):
                stream.add(LeftOut("traces"))
            elif type(value).__module__.startswith("trackio."):
                stored[name] = _sdk.as_stored(value, run, at)
            else:
                stored[name] = value
        stream.log(
            self._folder.values(stored, stream.add), at, step_was="counted" if step is None else "given"
        )

    def _log_system(self, _: None, run: Any, /, metrics: Mapping[str, Any]) -> None:
        with self._lock:
            recording = self._of.setdefault(run, _Recording())
            if not recording.stream:
                recording.early_samples.append(metrics)
                return
            for step, values in _format.system_values(metrics, recording.samples):
                recording.stream.log(values, step, step_was="counted")

    def _log_artifact(self, artifact: Any, run: Any, /, *args: Any, **kwargs: Any) -> None:
        details = {"name": artifact.name, "type": artifact.type, "metadata": artifact.metadata}
        aliases = [alias for alias in artifact.aliases if alias != "latest"]
        for item in self._folder.artifact(run.project, artifact.manifest, aliases=aliases, **details):
            self._stream(run).add(item)

    def _alert(
        self, _: None, run: Any, /, title: str, text: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        self._stream(run).add(Alert(_format.alert_text(title, text)))

    def _finish(self, _: None, run: Any, /) -> None:
        self._add_params(run)
        self._stream(run).close()
