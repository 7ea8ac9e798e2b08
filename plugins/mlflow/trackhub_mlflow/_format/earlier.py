"""Converting the bookkeeping of formats 1 and 2, which had a tag for each source, name and artifact."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from trackhub_mlflow._format import names, pointers, tags

_SENT, _CLAIM, _NEWEST = "trackhub.sent.", "trackhub.name.", "trackhub.artifact."
_DESCRIBED = "trackhub.described"
_NOTES = {
    "trackhub.noted": tags.NOTE_WRITER,
    "trackhub.retimed": tags.RETIMED,
    "trackhub.has_gaps": tags.HAS_GAPS,
}
_FLAGS = {
    "trackhub.has_text": tags.HAS_MEDIA,
    "trackhub.has_clips": tags.HAS_MEDIA,
    "trackhub.has_param_overflow": tags.HAS_OVERFLOW,
}
_RETIRED = (_SENT, _CLAIM, _NEWEST, _DESCRIBED, "trackhub.model.", *_NOTES, *_FLAGS)


def converted(stored: Mapping[str, str], length: int) -> dict[str, str]:
    """Return a run's tags in today's format, under their plain names. `length` is how much a tag holds."""
    old = tags.revealed(stored)
    new = {key: value for key, value in old.items() if not key.startswith(_RETIRED)}
    new |= {flag: "true" for key, flag in _FLAGS.items() if key in old}
    if sent := {source: int(position) for source, position in tags.section(old, _SENT).items()}:
        new.setdefault(tags.SENT, tags.sent_text(sent, length))

    notes: dict[str, Any] = {entry: old[key] for key, entry in _NOTES.items() if key in old}
    notes |= {tags.CLAIM + mark: json.loads(text) for mark, text in tags.section(old, _CLAIM).items()}
    if tags.ATTEMPT in old and tags.NOTES not in old:
        notes |= _description(old)
    newest = map(json.loads, tags.section(old, _NEWEST).values())
    files = {pointers.key(pointer["name"], None): pointer for pointer in newest}
    for ledger, found in ((tags.NOTES, notes), (tags.FILES, files)):
        if found:
            # An old tag that could not be deleted must not undo what has been written since.
            new |= tags.with_entries(new, ledger, found | tags.entries(new, ledger), length)
    return new


def _description(old: Mapping[str, str]) -> dict[str, str]:
    described = json.loads(old.get(_DESCRIBED, "{}"))
    # Where there is no list of our labels, only a tag's value shows that it is one.
    guessed = {
        key: key for key, value in old.items() if value == "true" and not key.startswith(names.RESERVED)
    }
    labels = {tags.LABEL + key: label for key, label in described.get("tags", guessed).items()}
    return labels | {tags.NAME_HASH: described.get("name", "")}
