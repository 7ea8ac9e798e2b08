"""A run's name, note and labels. trackhub's tags are called labels here, to tell them from MLflow's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trackhub_mlflow._format import names, tags

if TYPE_CHECKING:
    from trackhub_mlflow._store.run import StoredRun

FOLDER = "notes"
_LONGEST_NOTED = 300


def describe_attempt(run: StoredRun) -> None:
    info = run.info
    facts = {names.ID: info.id, "mlflow.source.type": "LOCAL"}
    if info.group:
        facts["trackhub.group"] = info.group
    for name, value in info.environment.items():
        facts[names.ENVIRONMENT.get(name, f"trackhub.{name}")] = value
    theirs = {key for key in run.tags if run.is_given and key.startswith("mlflow.")}
    facts = {key: value for key, value in facts.items() if key not in theirs}
    # A machine without the earlier attempts' journal does not know their labels, so those stay.
    _describe(run, info.name, info.tags, facts, keeps_others=True)


def edit(run: StoredRun, name: str, labels: Sequence[str], note: str | None) -> None:
    run.refresh()
    if note is not None and run.info.started >= float(run.notes.get(tags.NOTE_WRITER, 0)):
        _set_note(run, note)
    if run.attempts.is_late:
        return
    # A run that the user made keeps its own name until ours is changed.
    renames = not run.is_given or run.notes.get(tags.NAME_HASH, "") not in ("", names.short_hash(name))
    _describe(run, name, labels, {names.NAME: names.run_name(name)} if renames else {}, keeps_others=False)


def stored_labels(run_tags: Mapping[str, str]) -> dict[str, str]:
    """Return the label for each key that came from trackhub, and not from a person in MLflow."""
    notes = tags.entries(run_tags, tags.NOTES)
    pairs = {key: f"{name}={run_tags.get(key)}" for key, name in tags.section(notes, tags.PAIR).items()}
    return {key: label for key, label in (tags.section(notes, tags.LABEL) | pairs).items() if key in run_tags}


def _describe(
    run: StoredRun, name: str, labels: Sequence[str], facts: Mapping[str, str], *, keeps_others: bool
) -> None:
    """`stage=prod` becomes a pair, unless another label has its key. Any other label gets the value `true`."""
    legal = run.keys("tag", [*run.tags, names.SUMMARY], reserved=names.RESERVED)
    values: dict[str, str] = {}
    notes: dict[str, str | None] = {tags.NAME_HASH: names.short_hash(name)}
    taken = set(labels)
    for label in labels:
        word, _, value = label.partition("=")
        kind, other = tags.PAIR, tags.LABEL
        if not (word and value) or word in taken:
            word, value, kind, other = label, "true", other, kind
        taken.add(word)
        values[key := legal(word)] = value
        notes |= {kind + key: names.shortened(word, _LONGEST_NOTED), other + key: None}
    for key, label in stored_labels(run.tags).items():
        if key not in values and (label in labels or not keeps_others):
            run.delete_tag(key)
            notes |= {tags.LABEL + key: None, tags.PAIR + key: None}
    run.set_tags({**facts, **values})
    run.note(tags.NOTES, notes)


def _set_note(run: StoredRun, note: str) -> None:
    if note:
        run.set_tags({names.NOTE: note})
        if run.fitted(note) != note:
            work = {"path": f"{FOLDER}/{names.short_hash(note)}.json", "json": {"note": note}}
            run.info.defer("the whole note", work)
    elif names.NOTE in run.tags:
        run.delete_tag(names.NOTE)
    run.note(tags.NOTES, {tags.NOTE_WRITER: repr(run.info.started)})
