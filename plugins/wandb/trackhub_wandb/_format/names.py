"""The keys that this plugin reserves, and legal forms of users' names."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from trackhub.plugin import Input, safe_name

STEP = "trainer/global_step"
EPOCH = "trainer/epoch"
OWN = "_trackhub"
"""In a row: which records it completes. In the config and in artifact metadata: what trackhub adds."""
FILLED = "_trackhub_filled"
"""In a row: the axes whose values it only repeats."""
LEDGER = "_trackhub_ledger"
RECEIPT = "_trackhub_receipt"
"""In the summary, as is the ledger."""

# The names under which W&B's overview page looks for them.
REQUIREMENTS = "requirements.txt"
DIFF = "diff.patch"

RESERVED = frozenset({STEP, EPOCH, OWN, FILLED, LEDGER, RECEIPT, "_step", "_timestamp", "_runtime", "_wandb"})


def given_project(project: str | None) -> str | None:
    """None for the project that the SDK makes up when a script names none."""
    return None if project in ("", "uncategorized", "dummy") else project


def qualified_id(project: str | None, wandb_id: str) -> str:
    """A run's id is unique only within its project."""
    return f"{given_project(project) or ''}/{wandb_id}"


def repair_key(name: str) -> str:
    # define_metric() reads "*" as a wildcard.
    return name.lstrip("_") + "_" if name in RESERVED else name.replace("*", "_")


def repair_file(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", name)


def is_plain_path(name: str) -> bool:
    """Tell whether a name from W&B stays below the folder that it is put into."""
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or ":" in path.parts[0])


def media_file_name(name: str) -> str:
    # The name also goes into a table's artifact name, "run-<id>-<name>", of 128 characters at most.
    return safe_name(name, repair_file, max_bytes=56)


def project_name(name: str) -> str:
    return safe_name(name, lambda text: re.sub(r"[/\\#?%:]", "-", text), max_bytes=128)


def tag_name(name: str) -> str:
    return name if 0 < len(name) <= 64 else safe_name(name, str, max_bytes=64)


def alias_name(name: str) -> str:
    # W&B keeps v0, v1... for its own version numbers.
    return safe_name(name, lambda text: re.sub(r"[/:]|(?<=^v)(?=\d+$)", "-", text), max_bytes=128)


def used_artifact(path: str, type: str | None, digest: str | None = None) -> Input:
    """`path` is the artifact's name and version, with or without its entity and project."""
    return Input(name=path.rpartition("/")[2], type=type or "dataset", uri=f"wandb:{path}", digest=digest)
