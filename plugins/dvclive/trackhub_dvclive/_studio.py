"""Live updates for DVC Studio, where it is set up. They are a preview: the folder is the record."""

from __future__ import annotations

import math
import queue
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dvc.utils.studio import get_subrepo_relpath
from dvc_studio_client.config import get_studio_config
from dvclive.studio import post_to_studio

from trackhub_dvclive import _repository
from trackhub_dvclive._live import ManagedLive
from trackhub_dvclive._series import Point

_PATIENCE_SECONDS = 10


class Studio:
    """Posts from a thread, so that a slow Studio never holds up the files."""

    def __init__(self, live: ManagedLive, *, announce: bool) -> None:
        self._live = live
        self._announce = announce
        self._updates: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._post_all, name="trackhub-dvc-studio", daemon=True)
        self._thread.start()

    @classmethod
    def connect(
        cls, root: Path, folder: Path, name: str, message: str | None, *, inside_experiment: bool
    ) -> Studio | None:
        with _repository.opened(root) as repo:
            config = get_studio_config(dvc_studio_config=repo.config.get("studio"))
            baseline = _repository.baseline(repo)
            if not config or baseline is None:
                return None
            # An instance of its own, since the SDK keeps its counts of what was sent there.
            live = ManagedLive(folder)
            live._dvc_repo = repo
            live._dvc_studio_config = config
            live._studio_events_to_skip = set()
            live._exp_message = message
            live._subdir = get_subrepo_relpath(repo)
            if not inside_experiment:
                live._baseline_rev = baseline
                live._exp_name = _repository.experiment_name(repo, folder, name)
        # `dvc exp run` announces the start and the end itself.
        return cls(live, announce=not inside_experiment)

    def send(
        self,
        params: dict[str, Any],
        summary: dict[str, Any],
        points: dict[Path, list[Point]],
        images: list[Path],
    ) -> None:
        if not self._thread.is_alive():
            return
        plots = {
            str(path): [{"timestamp": time, "step": step, path.stem: value} for time, step, value in rows]
            for path, rows in points.items()
        }
        # The SDK leaves out images that are not newer than its last update.
        pictures = [SimpleNamespace(output_path=path, step=math.inf) for path in images]
        update = {"params": params, "metrics": summary, "plots": plots, "images": pictures}
        self._updates.put({**update, "step": summary.get("step", 0)})

    def close(self, commit: str | None, *, ended: bool) -> bool:
        """Return whether everything was handed over in time."""
        self._live._experiment_rev = commit
        self._announce = self._announce and ended
        self._updates.put(None)
        self._thread.join(_PATIENCE_SECONDS)
        return not self._thread.is_alive()

    def _post_all(self) -> None:
        if self._announce:
            post_to_studio(self._live, "start")
        while (update := self._updates.get()) is not None:
            update["images"] = [image for image in update["images"] if image.output_path.exists()]
            update["plots_start_idx"] = dict(self._live._num_points_sent_to_studio)
            post_to_studio(self._live, "data", update)
        if self._announce:
            post_to_studio(self._live, "done")
