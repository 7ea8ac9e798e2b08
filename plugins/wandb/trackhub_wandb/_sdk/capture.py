"""Every private name of the SDK that capture uses."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

# Methods of `Run` that capture wraps, since the public ones miss calls.
LOG = "_log"  # `watch()` does not go through `log()`.
FINISH = "_finish"  # `with run:` does not go through `finish()`.
SET_SUMMARY = "_summary_update_callback"  # A summary has many setters, and does not know its run.
# Every way of logging an artifact comes here, and afterwards the SDK may delete its copies of the files.
PREPARE_ARTIFACT = "_prepare_artifact"


def run_class(wandb: Any) -> Any:
    """`wandb.Run` is public only from 0.20 on."""
    return wandb.sdk.wandb_run.Run


def is_from_another_process(run: Any) -> bool:
    """No public name tells a run that was pickled or forked from one that has finished."""
    return bool(vars(run).get("_is_attached") or vars(run).get("_init_pid") != os.getpid())


def media_facts(value: Any) -> dict[str, Any]:
    """A rich value as W&B's files describe it. The public `to_json()` needs a run that is not disabled."""
    facts = {key: getattr(value, f"_{key}", None) for key in ("path", "caption", "masks", "boxes")}
    return {"_type": value._log_type, **{key: fact for key, fact in facts.items() if fact}}  # noqa: SLF001


def give_own_folder(run: Any) -> None:
    """Up to 0.21, a disabled run's `dir` is the system's temporary folder, and `run.settings` is only a copy."""
    folder = Path(tempfile.mkdtemp(prefix="wandb-", suffix=f"-{run.id}"), "files")
    folder.mkdir()
    run._settings.x_files_dir = str(folder)  # noqa: SLF001
