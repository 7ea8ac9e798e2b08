"""Recording what a script gives to its own `Live`. Rich values are read from the files that the SDK has written."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from trackhub import Image, Table
from trackhub.sources import Capture, File, LeftOut, Params, Summary
from trackhub_dvclive import _sdk
from trackhub_dvclive._format import plots
from trackhub_dvclive._format.series import value_of
from trackhub_dvclive._importing.folder import artifact_details, leaves, run_name
from trackhub_dvclive._store.workspace import absolute, scripts_dvcyamls

if TYPE_CHECKING:
    from dvclive.live import Live

_CALLS = (
    "log_params",
    "log_image",
    "log_plot",
    "log_sklearn_plot",
    "log_artifact",
    "make_summary",
    "end",
)


class Recordings:
    """Maps each `Live` to its recording. The recording is not stored on the `Live`, since scripts pickle those."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._of: weakref.WeakKeyDictionary[Live, Recording | None] = weakref.WeakKeyDictionary()
        self._in_folder: dict[Path, Recording] = {}

    def attach(self, cls: type[Live]) -> None:
        self._signature = inspect.signature(cls.__init__)
        self._capture.wrap(cls, "__init__", self._created)
        self._capture.wrap(cls, "log_metric", self._logged)
        for name in _CALLS:
            self._capture.wrap(cls, name, self._passing_to(getattr(Recording, name)))

    def _passing_to(self, method: Callable[..., None]) -> Callable[..., None]:
        def after(_: object, live: Live, /, *args: Any, **kwargs: Any) -> None:
            if recording := self._recording(live):
                method(recording, live, *args, **kwargs)

        return after

    def _logged(
        self, _: None, live: Live, /, name: str, val: Any, timestamp: bool = False, plot: bool = True
    ) -> None:
        """`log_metric()` goes without `_passing_to()`, since passing arguments on would slow each training step."""
        if recording := self._of.get(live) or self._recording(live):
            recording.add_metric(name, val, live.step if plot else None)

    def _recording(self, live: Live) -> Recording | None:
        if live not in self._of:  # This `Live` is a copy, or was made before `trackhub.capture()`.
            self._of[live] = self._in_folder.get(absolute(live.dir)) or self._begin(live)
        return self._of[live]

    def _created(self, _: None, live: Live, /, *args: Any, **kwargs: Any) -> None:
        given = self._signature.bind(live, *args, **kwargs).arguments
        resumes = _sdk.resumes(live, given.get("resume"))
        self._of[live] = self._begin(live, given.get("exp_name"), resumes)

    def _begin(self, live: Live, name: str | None = None, resumes: bool = False) -> Recording | None:
        if getattr(live, "is_trackhubs", False):
            return None
        folder = absolute(live.dir)
        # A loop of trials may never call `end()`, but each new `Live` takes over the folder.
        if earlier := self._in_folder.pop(folder, None):
            earlier.close()
        scripts_dvcyamls.add(absolute(getattr(live, "dvc_file", "dvc.yaml")))
        recording = self._in_folder[folder] = Recording(self._capture, live, folder, name, resumes)
        return recording


class Recording:
    """Records one `Live`. Each method accepts the arguments of the SDK's method, in every supported release."""

    def __init__(self, capture: Capture, live: Live, folder: Path, name: str | None, resumes: bool) -> None:
        def points_elsewhere(options: Mapping[str, Any]) -> bool:
            return "dir" in options and not absolute(options["dir"]).is_relative_to(folder)

        self._live = weakref.ref(live)
        self._is_open = True
        self._series: set[str] = set()
        # The values that `live.summary` is known to hold. Any that differs was set by the script.
        self._known = dict(leaves(live.summary)) if resumes else {}
        self._stream = capture.open(
            tracker="dvclive",
            folder=folder,
            resumes=resumes,
            # Do not use the name that DVC generates for an experiment: no file has it, so an import would differ.
            name=name or os.environ.get("DVC_EXP_NAME") or run_name(folder),
            name_is_made_up=not name,
            points_elsewhere=points_elsewhere,
            flush=self._last_summary,
        )
        if message := _sdk.experiment_message(live):
            self._stream.describe(note=message)
        if live.report_file:
            self._stream.add(LeftOut("DVCLive reports"))

    def add_metric(self, name: str, val: Any, step: int | None) -> None:
        """Without a step, the value is for the summary alone."""
        key = name if name in self._known else os.path.normpath(name)
        self._known[key] = val
        value = value_of(val) if isinstance(val, str) else val
        if step is None:
            self._stream.add(Summary({name: value}))
        else:
            self._series.add(key)
            self._stream.log({name: value}, step)

    def log_params(self, live: Live, params: Mapping[str, Any]) -> None:
        self._stream.add(Params(params))

    def log_image(self, live: Live, name: str, val: object) -> None:
        if isinstance(val, str | os.PathLike) and not Path(name).suffix:
            name = f"{name}{Path(val).suffix}"
        image = Image(plots.content(Path(live.plots_dir, "images", name)))
        series, step = plots.image_name(PurePosixPath(name), step_first=False)
        self._stream.log({series: image}, live.step if step is None else step)

    def log_plot(
        self,
        live: Live,
        name: str,
        datapoints: object,
        x: str,
        y: str | list[str],
        template: str | None = "linear",
        title: str | None = None,
        x_label: str | None = None,
        y_label: str | None = None,
    ) -> None:
        name, rows = _plot_file(live, "custom", name)
        curve = plots.line(rows, x, y, x_label, y_label) if template in plots.LINES else None
        value = curve or plots.plot(rows)
        self._stream.log({name: value}, live.step)
        if isinstance(value, Table):
            self._stream.add(LeftOut("templates of plots that became tables"))

    def log_sklearn_plot(
        self,
        live: Live,
        kind: str,
        labels: object,
        predictions: object,
        name: str | None = None,
        *style: object,
        **options: object,
    ) -> None:
        name, rows = _plot_file(live, "sklearn", name or kind)
        self._stream.log({name: plots.plot(rows)}, live.step)

    def log_artifact(
        self,
        live: Live,
        path: str | os.PathLike[str],
        type: str | None = None,
        name: str | None = None,
        desc: str | None = None,
        labels: list[str] | None = None,
        meta: dict[str, Any] | None = None,
        *storage: object,
        **options: object,
    ) -> None:
        entry = {"type": type, "desc": desc, "labels": labels, "meta": meta}
        entry = {key: value for key, value in entry.items() if value}
        content = absolute(path)
        # The SDK lists a file in dvc.yaml if it has any details, and names it after its stem.
        name = name or (content.stem if entry else content.name)
        self._stream.add(File(name=name, content=content, step=live.step, **artifact_details(entry)))

    def make_summary(self, live: Live, update_step: bool = True) -> None:
        self._add_summary(live, is_last=False)

    def end(self, live: Live) -> None:
        # Inside `with`, the SDK ignores the call.
        if not _sdk.is_inside_with(live):
            self._is_open = True
            self.close()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._last_summary()
            self._stream.close()

    def _add_summary(self, live: Live, *, is_last: bool) -> None:
        """Record what the script changed in `live.summary`. A series' name waits for the end: points overwrite it."""
        changed = {
            name: value
            for name, value in leaves(live.summary)
            if name != "step"
            and (is_last or name not in self._series)
            # Compare as text, since the SDK keeps NaN as a string.
            and (name not in self._known or str(self._known[name]) != str(value))
        }
        if changed:
            self._known.update(changed)
            self._stream.add(Summary(changed))

    def _last_summary(self) -> None:
        if live := self._live():
            self._add_summary(live, is_last=True)


def _plot_file(live: Live, subfolder: str, name: str) -> tuple[str, Any]:
    name = name.replace(".json", "")
    return name, plots.read_json(Path(live.plots_dir, subfolder, f"{name}.json"))
