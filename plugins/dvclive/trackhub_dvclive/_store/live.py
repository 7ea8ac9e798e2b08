"""The `Live` of `run.native()`, without what it does to a repository and to earlier output."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path
from typing import Any

from dvclive.live import Live

from trackhub.plugin import RunInfo
from trackhub_dvclive._sdk import FilesOnly
from trackhub_dvclive._store.overview import Overview


class ManagedLive(FilesOnly, Live):
    """Writes files only. The tracker looks after dvc.yaml, experiments and Studio."""

    is_trackhubs = True
    """Capture takes every other `Live` for the script's own."""

    def __init__(self, folder: Path, run: RunInfo, overview: Overview) -> None:
        # Without `resume`, the SDK empties the folder.
        super().__init__(str(folder), resume=True, save_dvc_exp=False, dvcyaml=None)
        self.summary, self.step = {}, 0
        self._overview = overview
        for name, loss in self.missing_internals(Live):
            run.warn(f"dvclive {version('dvclive')} has no Live.{name}, so {loss}.")
        self.silence_studio()

    def log_params(self, params: dict[str, Any]) -> None:
        self._overview.add_params(params)

    def make_summary(self) -> None:
        self._overview.write_summary(self.summary)

    def take_plots(self) -> dict[str, dict[str, Any]]:
        """Return the definitions of the plots logged since the last call, by path within the folder."""
        return {self._path_of(plot): plot.plot_config for plot in self.pop_plots()}

    def take_files(self) -> list[str]:
        """Return the series and images that the user has logged directly since the last call."""
        return list(map(self._path_of, self.pop_series_and_images()))

    def _path_of(self, logged: Any) -> str:
        return str(logged.output_path.relative_to(self.dir).as_posix())
