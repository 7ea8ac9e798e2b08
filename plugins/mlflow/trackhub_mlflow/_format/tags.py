"""The tags in which trackhub keeps its own notes. MLflow's page hides a tag that starts with `mlflow.`.

The code knows each by its plain name, under which earlier releases stored it.
"""

from __future__ import annotations

from collections.abc import Mapping

from trackhub_mlflow._format.names import ATTEMPT

_HIDDEN = "mlflow."
# The others are documented, and programs search by them.
_NOTES = tuple(
    f"trackhub.{name}"
    for name in (
        "artifact.",
        "attempt",
        "described",
        "has_",
        "model.",
        "name.",
        "noted",
        "retimed",
        "sent.",
        "tag_length",
        "takes_colons",
    )
)


def revealed(stored: Mapping[str, str]) -> dict[str, str]:
    """Where a run has both forms of a tag, an earlier release has written to it since."""
    hidden = {
        key.removeprefix(_HIDDEN): stored[key] for key in stored if key.startswith(f"{_HIDDEN}trackhub.")
    }
    return hidden | dict(stored)


def can_hide(stored: Mapping[str, str]) -> bool:
    """A run that an earlier release has written to stays as that release reads it."""
    return ATTEMPT not in stored


def hidden(key: str) -> str:
    return _HIDDEN + key if key.startswith(_NOTES) else key
