"""A run's state in a file of its own, for trainers whose checkpoints have no room for it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from trackhub._messages import describe, warn
from trackhub._run import Run

NAME = "trackhub-state.json"


def save(run: Run, folder: str | os.PathLike[str], *, epoch_done: bool = True) -> None:
    """Write `run.state_dict()` beside the trainer's checkpoints. Only a process that records does."""
    if not run._setup.records:
        return
    path = Path(folder, NAME)
    draft = path.with_name(f".{NAME}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(run.state_dict(epoch_done=epoch_done)), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        run.warn(f"Cannot write {path} ({error.strerror}), so a resumed training may start a new run.")


def load(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    path = Path(folder, NAME)
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, TypeError, ValueError) as error:
        warn(f"Cannot read {path} ({describe(error)}), so the training goes on in a new run.")
        return None
