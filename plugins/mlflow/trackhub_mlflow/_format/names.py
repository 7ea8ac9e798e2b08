"""The names, and the forms of values, that MLflow takes."""

from __future__ import annotations

import hashlib
import re

ID = "trackhub.id"
RESUMED_AT = "trackhub.resumed_at"
REWIND = "trackhub.rewind"
ERROR = "trackhub.error"
CHANGED_PARAM = "trackhub.param."
ALIAS = "trackhub.alias."
SUMMARY = "summary/"
RESERVED = ("mlflow.", "trackhub.", SUMMARY)

NAME, NOTE, PARENT = "mlflow.runName", "mlflow.note.content", "mlflow.parentRunId"
TABLES = "mlflow.loggedArtifacts"
ENVIRONMENT = {
    "user": "mlflow.user",
    "program": "mlflow.source.name",
    "git_commit": "mlflow.source.git.commit",
    "git_branch": "mlflow.source.git.branch",
}

MAX_KEY_LENGTH = 250
MAX_PARAM_LENGTH = 6000
MAX_TAG_LENGTH = 8000
OLD_TAG_LENGTH = 5000
"""The limit of older servers, and of the registry in MLflow 2."""


def repair_key(name: str, *, colons: bool = True) -> str:
    """MLflow wants word characters and ` .-:/`, in the form of a normalised relative path."""
    parts = re.sub(r"[^\w .\-:/]", "_", name if colons else name.replace(":", "_")).split("/")
    key = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    return f"_{key}" if key.startswith("..") else key


def repair_file_name(name: str) -> str:
    """MLflow puts an artifact's path into a URL without quoting it."""
    return re.sub(r"^\.\.|^\.$|[/\\#?%;\x00-\x1f\x7f]", "_", name)


def shortened(text: str, limit: int) -> str:
    """Cut a text to `limit`. It ends in a hash, so that texts that differ only in the cut part still differ."""
    text = text.replace("\0", "\ufffd")  # PostgreSQL cannot store it.
    if len(text) <= limit:
        return text
    return text[: limit - len(mark(text))] + mark(text)


def run_name(name: str) -> str:
    return shortened(name, 250)


def mark(whole: str) -> str:
    whole = whole.replace("\0", "\ufffd")
    return f"... [shortened from {len(whole)} characters, {short_hash(whole)}]"


def mark_in(text: str) -> str | None:
    found = re.search(r"\.\.\. \[shortened from \d+ characters, \w+\]\Z", text)
    return found[0] if found else None


def short_hash(text: object) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()[:10]


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
