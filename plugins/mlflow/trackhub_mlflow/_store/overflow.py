"""The tags for which a store has no room. Each value becomes a file, and `run.state` has the newest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from trackhub.plugin import TrackerRun
from trackhub_mlflow._format import names

FOLDER = "tags"
_STATE = "tags_in_files"


def held(run: TrackerRun) -> dict[str, str]:
    return {key: value for key, (_, value) in list(run.state.get(_STATE, {}).items()) if value is not None}


def put(run: TrackerRun, key: str, value: str | None) -> None:
    """None deletes the tag. A key's files sort as they were written, since such a store may replace none."""
    number = run.state.setdefault(_STATE, {}).get(key, [0])[0] + 1
    run.state[_STATE][key] = [number, value]
    name = (
        f"{names.short_hash(key)}-{names.milliseconds(run.started):014}-{number:06}-{names.short_hash(value)}"
    )
    run.defer(f"the tag {key}", {"path": f"{FOLDER}/{name}.json", "json": {key: value}})
    run.warn(f"MLflow has no room for more tags. The others are in the run's files, under {FOLDER}.")


def read(files: Iterable[Mapping[str, str | None]]) -> dict[str, str]:
    newest = {key: value for file in files for key, value in file.items()}
    return {key: value for key, value in newest.items() if value is not None}
