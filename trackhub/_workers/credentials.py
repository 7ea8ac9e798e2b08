"""Which of the trainer's changed variables are credentials that its workers should get."""

from __future__ import annotations

from collections.abc import Mapping

from trackhub._base.secret_names import is_secret


def renewed(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    changed = {name for name in before.keys() | now.keys() if before.get(name) != now.get(name)}
    # A token that changed together with, say, MLFLOW_TRACKING_URI is for another server, and must not go to this one.
    moved = {_family(name) for name in changed if name.endswith(("_URI", "_URL", "_HOST", "_ENDPOINT"))}
    return {
        name: now[name]
        for name in changed & now.keys()
        if _is_credential(name, now[name]) and _family(name) not in moved
    }


def _family(name: str) -> str:
    return name.partition("_")[0]


def _is_credential(name: str, value: str) -> bool:
    return is_secret(name, value) or name.endswith(("_KEY_ID", "_USERNAME", "_TOKEN_FILE"))
