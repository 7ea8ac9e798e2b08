"""Having the DVCLive tracker do what Ultralytics' own DVCLive callback would."""

from __future__ import annotations

from pathlib import Path

from ultralytics.utils import SETTINGS

from trackhub._run.controls import controls
from trackhub._run.run import Run
from trackhub._setup.tracker_defaults import ByPlugin


def options(*, has_training: bool) -> ByPlugin:
    saves = {"save_dvc_exp": True} if has_training and SETTINGS["dvc"] else {}
    return {"dvclive": {"cache_images": True, **saves}}


def warn_if_unsaved(run: Run) -> None:
    """Warn that a run that the user started lacks these options, and so will not be saved as a DVC experiment."""
    in_repository = any((each / ".dvc").is_dir() for each in (Path.cwd(), *Path.cwd().parents))
    if SETTINGS["dvc"] and in_repository and "dvclive" in controls(run).discovered:
        run.warn(
            "This run will not be saved as a DVC experiment, unlike a training with Ultralytics' own callback. "
            'Pass attach() a project, or start the run with trackers={"dvclive": {"cache_images": True}}.'
        )
