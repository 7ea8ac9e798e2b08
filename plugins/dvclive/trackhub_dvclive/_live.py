"""DVCLive's `Live`, without what it does to a repository and to earlier output."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dvclive.live import Live
from dvclive.plots.utils import NumpyEncoder
from dvclive.serialize import dump_json, dump_yaml, load_yaml

from trackhub.plugin import merge


class ManagedLive(Live):
    """Writes files only. The tracker looks after dvc.yaml, experiments and Studio.

    No argument keeps `Live()` from running `dvc init`, emptying the folder or calling Studio.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), save_dvc_exp=False, dvcyaml=None)
        self.run_summary: dict[str, Any] = {}

    def _leave_alone(self) -> None:
        pass

    _init_dvc = _init_test = _init_resume = _init_cleanup = post_data_to_studio = _leave_alone

    def _init_studio(self) -> None:
        self._studio_events_to_skip = {"start", "data", "done"}

    def _dump_params(self) -> None:
        _replace(Path(self.params_file), self._params, dump_yaml)

    def make_summary(self) -> None:
        summary = merge(self.summary, self.run_summary)
        _replace(Path(self.metrics_file), summary, lambda *given: dump_json(*given, cls=NumpyEncoder))

    def describe(self, description: dict[str, Any]) -> None:
        _replace(Path(self.dir, "run.yaml"), description, dump_yaml)

    def take_plots(self) -> dict[str, dict[str, Any]]:
        """Return the definitions of the plots logged since the last call, by path within the folder."""
        plots, self._plots = self._plots, {}
        return {self._within(plot.output_path): plot.plot_config for plot in plots.values()}

    def take_files(self) -> list[str]:
        """Return the series and images that the user has logged directly since the last call."""
        logged = [*self._metrics.values(), *self._images.values()]
        self._metrics, self._images = {}, {}
        return [self._within(each.output_path) for each in logged]

    def _within(self, path: Path) -> str:
        return path.relative_to(self.dir).as_posix()


def read_params(folder: Path) -> dict[str, Any]:
    path = folder / "params.yaml"
    return (load_yaml(path) or {}) if path.exists() else {}


def _replace(path: Path, content: Any, dump: Callable[[Any, Path], None]) -> None:
    """The SDK writes in place, where a crash or a reader would meet half a file."""
    draft = path.with_name(".draft.tmp")
    dump(content, draft)
    os.replace(draft, path)
