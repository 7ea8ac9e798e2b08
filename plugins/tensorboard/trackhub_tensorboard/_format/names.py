"""What the names in a folder tell, before any SDK is imported."""

import os
import re
from collections.abc import Callable
from pathlib import Path

FORMAT = "event files"
SIDE = re.compile(r"train|training|learn|val|valid|validation|eval|evaluation|test|metrics")
"""Keras, CatBoost, tf.estimator and many scripts keep each side of one training in a folder of such a name."""
ESTIMATORS_SIDE = re.compile(r"eval_.+")
TRIAL = "_hparams_/experiment"
"""The first tag that `add_hparams()` writes, in a sub-folder for each call."""
# Hidden files, and what the profiler and the projector leave in a writer's folder.
_BESIDE_EVENTS = re.compile(r"\.|plugins$|.*profile-empty$|projector_|keras_embedding|checkpoint$")
_DEEPEST = 5
_OTHERS = (".profile-empty", ".dvc", ".gz", ".zip", ".sagemaker-uploaded", ".py", ".go")


def is_event_file(name: str) -> bool:
    # macOS puts a hidden file of attributes beside each file in an archive.
    return "tfevents" in name and not name.startswith(".") and not name.endswith(_OTHERS)


def is_line(folder: str, tag: str) -> bool:
    """`add_scalars("loss", {"a": 1})` writes the tag `loss` in `loss_a`, or with tensorboardX in `loss/a`."""
    return folder.startswith((tag.replace("/", "_") + "_", tag + "/"))


def line_name(folder: str, tag: str) -> str:
    return f"{tag}/{folder[len(tag) + 1 :]}"


def only_events(
    folder: Path, inside: Callable[[Path], bool] = Path.exists, depth: int = 0
) -> list[Path] | None:
    """The event files below a folder, or None if it has something else and so is more than a writer's."""
    if depth > _DEEPEST or folder.is_symlink() or not folder.is_dir() or not os.access(folder, os.R_OK):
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
