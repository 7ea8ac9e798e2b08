"""What the names in a folder tell, before any SDK is imported."""

import os
import re
from collections.abc import Callable
from pathlib import Path

FORMAT = "event files"
SIDE = re.compile(r"train|train_inner|training|learn|val|valid|validation|eval|evaluation|test|metrics")
"""Keras, CatBoost, fairseq, tf.estimator and many scripts keep each side of one training in a folder of such a name."""
ESTIMATORS_SIDE = re.compile(r"eval_.+")
# Hidden files, and what the profiler and the projector leave in a writer's folder.
_BESIDE_EVENTS = re.compile(r"\.|plugins$|.*profile-empty$|projector_|keras_embedding|checkpoint$")
DEEPEST = 5
_OTHERS = (".profile-empty", ".dvc", ".gz", ".zip", ".sagemaker-uploaded", ".py", ".go")


def is_event_file(name: str) -> bool:
    # macOS puts a hidden file of attributes beside each file in an archive.
    return "tfevents" in name and not name.startswith(".") and not name.endswith(_OTHERS)


def event_files(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder) if is_event_file(name)]


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def only_events(
    folder: Path, inside: Callable[[Path], bool] = Path.exists, depth: int = 0
) -> list[Path] | None:
    """The event files below a folder, or None if it has something else and so is more than a writer's."""
    if depth > DEEPEST or folder.is_symlink() or not folder.is_dir() or not os.access(folder, os.R_OK):
        return None
    found = []
    for path in sorted(folder.iterdir()):
        if is_event_file(path.name) and not path.is_dir() and inside(path):
            found.append(path)
        elif _BESIDE_EVENTS.match(path.name):
            continue
        elif (below := only_events(path, inside, depth + 1)) is None:
            return None
        else:
            found += below
    return found
