"""A run's name, tags and note."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trackhub_mlflow._format import names

if TYPE_CHECKING:
    from trackhub_mlflow._store.run import StoredRun

NOTE = "mlflow.note.content"
FOLDER = "notes"
_DESCRIBED = "trackhub.described"
_NOTED = "trackhub.noted"
_OWN_TAGS = {
    "git_commit": "mlflow.source.git.commit",
    "git_branch": "mlflow.source.git.branch",
    "program": "mlflow.source.name",
    "user": "mlflow.user",
}


def first_tags(run: StoredRun) -> dict[str, str]:
    """Return the tags with which an attempt begins."""
    info = run.info
    ours = _keys(run, info.tags)
    earlier = labels(run.tags) if names.ATTEMPT in run.tags else {}
    tags = _values(ours) | {names.ID: info.id, "mlflow.source.type": "LOCAL"}
    tags[_DESCRIBED] = _record(run, info.name, earlier | _labels(ours))
    if info.group:
        tags["trackhub.group"] = info.group
    for name, value in info.environment.items():
        tags[_OWN_TAGS.get(name, f"trackhub.{name}")] = value
    kept = {name for name in run.tags if run.is_given and name.startswith("mlflow.")}
    return {name: value for name, value in tags.items() if name not in kept}


def edit(run: StoredRun, name: str, tags: Sequence[str], note: str | None) -> None:
    run.refresh()
    if note is not None and run.info.started >= float(run.tags.get(_NOTED, 0)):
        _set_note(run, note)
    if run.attempts.is_late:
        return
    ours = _keys(run, tags)
    for key in labels(run.tags).keys() - ours.keys():
        run.delete_tag(key)
    changes = _values(ours)
    # A run that the user made keeps its own name until ours is changed.
    before = json.loads(run.tags.get(_DESCRIBED, "{}")).get("name")
    if not run.is_given or before not in (None, names.short_hash(name)):
        changes["mlflow.runName"] = names.run_name(name)
    run.set_tags(changes | {_DESCRIBED: _record(run, name, _labels(ours))})


def labels(tags: Mapping[str, str]) -> dict[str, str]:
    """Return the key and the name of each tag that came from trackhub, and not from a person in MLflow.

    Earlier releases kept no list, so there the value has to tell.
    """
    listed: dict[str, str] | None = json.loads(tags.get(_DESCRIBED, "{}")).get("tags")
    if listed is None:
        return {
            key: key for key, value in tags.items() if value == "true" and not key.startswith(names.RESERVED)
        }
    return {key: name for key, name in listed.items() if key in tags}


def _keys(run: StoredRun, tags: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the label and the value for each key. `stage=prod` is a pair, unless another label has its key."""
    key = run.keys("tag", [*run.tags, names.SUMMARY], reserved=names.RESERVED)
    found = {}
    taken = set(tags)
    for tag in tags:
        name, _, value = tag.partition("=")
        if not (name and value) or name in taken:
            name, value = tag, "true"
        taken.add(name)
        found[key(name)] = tag, value
    return found


def _values(ours: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    return {key: value for key, (_, value) in ours.items()}


def _labels(ours: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    return {key: label for key, (label, _) in ours.items()}


def _record(run: StoredRun, name: str, tags: Mapping[str, str]) -> str:
    record = {"name": names.short_hash(name)}
    whole = json.dumps({**record, "tags": tags})
    return whole if run.fitted(whole) == whole else json.dumps(record)


def _set_note(run: StoredRun, note: str) -> None:
    if note:
        run.set_tags({NOTE: note})
        if run.fitted(note) != note:
            work = {"path": f"{FOLDER}/{names.short_hash(note)}.json", "json": {"note": note}}
            run.info.defer("the whole note", work)
    elif NOTE in run.tags:
        run.delete_tag(NOTE)
    run.set_tags({_NOTED: repr(run.info.started)})
