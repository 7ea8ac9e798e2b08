"""The `Live` of `run.native()`, without what it does to a repository and to earlier output."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path
from typing import Any

from dvclive.live import Live

from trackhub.plugin import RunInfo
from trackhub_dvclive._store.overview import Overview

# The SDK has no public way to switch these off or to read them. Each has what is lost without it.
_INTERNALS = {
    "_init_dvc": "it may run `dvc init` in your git repository",
    "_init_test": "DVCLIVE_TEST is not ignored",
    "_init_resume": "it reads metrics.json, and fails if that is damaged",
    "_init_studio": "DVC Studio may show a second, empty experiment",
    "_studio_events_to_skip": "`Live.end()` may post to DVC Studio",
    "_plots": "plots logged through `run.native()` are not listed in dvc.yaml",
    "_metrics": "series logged through `run.native()` are not saved in experiments",
    "_images": "images logged through `run.native()` are not saved in experiments",
}


class ManagedLive(Live):
    """Writes files only. The tracker looks after dvc.yaml, experiments and Studio."""

    is_trackhubs = True
    """Capture takes every other `Live` for the script's own."""

    def __init__(self, folder: Path, run: RunInfo, overview: Overview) -> None:
        # Without `resume`, the SDK empties the folder.
        super().__init__(str(folder), resume=True, save_dvc_exp=False, dvcyaml=None)
        self.summary, self.step = {}, 0
        self._overview = overview
        for name, loss in _INTERNALS.items():
            if not hasattr(Live, name) and name not in vars(self):
                run.warn(f"dvclive {version('dvclive')} has no Live.{name}, so {loss}.")
        self._studio_events_to_skip = {"start", "data", "done"}

    def _leave_alone(self) -> None:
        pass

    _init_dvc = _init_test = _init_resume = _init_studio = post_data_to_studio = _leave_alone

    def log_params(self, params: dict[str, Any]) -> None:
        self._overview.add_params(params)

    def make_summary(self) -> None:
        self._overview.write_summary(self.summary)

    def take_plots(self) -> dict[str, dict[str, Any]]:
        """Return the definitions of the plots logged since the last call, by path within the folder."""
        return {path: plot.plot_config for path, plot in self._take("_plots").items()}

    def take_files(self) -> list[str]:
        """Return the series and images that the user has logged directly since the last call."""
        return [*self._take("_metrics"), *self._take("_images")]

    def _take(self, name: str) -> dict[str, Any]:
        logged, vars(self)[name] = vars(self).get(name, {}), {}
        return {each.output_path.relative_to(self.dir).as_posix(): each for each in logged.values()}
