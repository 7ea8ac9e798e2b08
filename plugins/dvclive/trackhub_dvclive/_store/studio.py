"""Live updates for DVC Studio, where it is set up. The updates are only a preview of the run's folder."""

from __future__ import annotations

import base64
import contextlib
import math
import os
import queue
import threading
from pathlib import Path
from typing import Any

from dvc_studio_client.config import get_studio_config
from dvc_studio_client.post_live_metrics import post_live_metrics

from trackhub_dvclive import _sdk
from trackhub_dvclive._store import experiments, repository
from trackhub_dvclive._store.series import Point, column

_PATIENCE_SECONDS = 10


class Studio:
    """Posts from a thread, so that a slow Studio never holds up the files."""

    def __init__(self, root: Path, folder: Path, experiment: dict[str, Any], *, announce: bool) -> None:
        self._root = root
        self._folder = folder
        self._experiment = experiment
        self._announce = announce
        self._updates: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._post_all, name="trackhub-dvc-studio", daemon=True)
        self._thread.start()

    @classmethod
    def connect(
        cls, root: Path, folder: Path, name: str, message: str | None, *, inside_experiment: bool
    ) -> Studio | None:
        with repository.opened(root) as repo:
            config = get_studio_config(dvc_studio_config=repo.config.get("studio"))
            baseline = repository.baseline(repo)
            if not config or baseline is None:
                return None
            # `dvc exp run` names the experiment, and announces its start and its end itself.
            if inside_experiment:
                baseline, name = os.getenv("DVC_EXP_BASELINE_REV", baseline), os.getenv("DVC_EXP_NAME", name)
            else:
                name = experiments.free_name(root, baseline, folder, name)
            experiment: dict[str, Any] = {"baseline_sha": baseline, "name": name, "message": message}
            experiment |= {
                "client": "dvclive",
                "dvc_studio_config": config,
                "subdir": _sdk.studio_subdir(repo),
            }
        return cls(root, folder, experiment, announce=not inside_experiment)

    def send(
        self,
        params: dict[str, Any],
        summary: dict[str, Any],
        points: dict[str, list[Point]],
        images: list[Path],
    ) -> None:
        if not self._thread.is_alive():
            return
        plots = {
            self._name(Path(path)): {"data": [_datapoint(column(Path(path).stem), *point) for point in rows]}
            for path, rows in points.items()
        }
        update = {
            "params": {self._name(self._folder / "params.yaml"): params},
            "metrics": {self._name(self._folder / "metrics.json"): {"data": summary}},
        }
        self._updates.put({**update, "step": summary.get("step", 0), "plots": plots, "images": images})

    def close(self, commit: str | None, *, ended: bool) -> bool:
        """Return whether everything was handed over in time."""
        self._experiment["experiment_rev"] = commit
        self._announce = self._announce and ended
        self._updates.put(None)
        self._thread.join(_PATIENCE_SECONDS)
        return not self._thread.is_alive()

    def _post_all(self) -> None:
        if self._announce and not post_live_metrics("start", **self._experiment):
            return
        while (update := self._updates.get()) is not None:
            for path in update.pop("images"):
                with contextlib.suppress(FileNotFoundError):  # A rewind may have removed it.
                    image = base64.b64encode(path.read_bytes()).decode()
                    update["plots"][self._name(path)] = {"image": image}
            post_live_metrics("data", **self._experiment, **update)
        if self._announce:
            post_live_metrics("done", **self._experiment)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()


def _datapoint(name: str, time: int, step: int, value: float) -> dict[str, Any]:
    return {"timestamp": time, "step": step, name: float(value) if math.isfinite(value) else str(value)}
