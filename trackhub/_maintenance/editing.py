"""Changing a run's name, tags and note in its journal, from where trackers get the change like any other record."""

from __future__ import annotations

import time
from collections.abc import Sequence

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._base.secrets import mask_text
from trackhub._journal import frames
from trackhub._journal.edits import add_edit
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Edit, Kind
from trackhub._reading.outline import Outline
from trackhub._setup.discovery import Installed
from trackhub._setup.targets import Target, saved_targets
from trackhub._values.params import text_of

# Every bundled tracker stores a text of this length whole.
_LONGEST = {"--name": 250, "--tag": 64, "--note": 5000}


def planned(
    outline: Outline, name: str | None, tag: Sequence[str], untag: Sequence[str], note: str | None
) -> Edit | None:
    """Return the edit, or None if it would change nothing. Raises `SetupError` for a request that makes no sense."""
    identity = outline.identity
    for each in untag:
        if each in tag:
            raise SetupError(f"{each!r} is given to both --tag and --untag. Choose one.")
        if each not in identity.tags:
            raise SetupError(f"{identity.name} has no tag {each!r}. {suggest(each, identity.tags)}")
    tags = [
        *(each for each in identity.tags if each not in untag),
        *(_checked("--tag", each) for each in tag),
    ]
    edit = Edit(
        identity.name if name is None else _checked("--name", name),
        tuple(dict.fromkeys(tags)),
        None if note is None else _checked("--note", note),
    )
    is_same = (edit.name, edit.tags) == (identity.name, identity.tags) and edit.note in (
        None,
        outline.note or "",
    )
    return None if is_same else edit


def _checked(option: str, given: str) -> str:
    text = text_of(given).strip()
    if not text and option != "--note":
        raise SetupError(f"{option} cannot be empty.")
    if len(text) > _LONGEST[option]:
        raise SetupError(
            f"{option} takes up to {_LONGEST[option]:,} characters; got {len(text):,}. Shorten it."
        )
    return text if option == "--untag" else mask_text(text)


def apply(folder: RunFolder, outline: Outline, edit: Edit) -> None:
    """Record the edit, and make it pending for the trackers that have the whole run."""
    if outline.status == "running":
        _add_to_live_attempt(folder, outline, edit)
        return
    attempt = add_edit(
        folder, outline.identity, edit, status=outline.status, ended=outline.last_time, warn=_fail
    )
    for target in saved_targets(folder, lambda _: None):
        if target.last_attempt < attempt and not _is_left_behind(folder, target):
            msgspec.structs.replace(target, last_attempt=attempt).save(folder)


def _add_to_live_attempt(folder: RunFolder, outline: Outline, edit: Edit) -> None:
    """Write the edit to a segment of its own, as a forked copy of the run would. The run's workers deliver it."""
    attempt = outline.attempt
    if attempt != max(folder.segments()) or folder.is_edit_only(attempt):
        raise SetupError(f"Another process is just opening or changing {outline.identity.name}. Try again.")
    offset, now = frames.fresh_size(folder.own_segment(attempt)), time.time()
    writer = folder.join_attempt(attempt, _fail)
    try:
        writer.append((Kind.AFTER, now, outline.step, None, {"offset": offset}))
        writer.append((Kind.EDIT, now, outline.step, None, msgspec.to_builtins(edit)))
        writer.sync()
    finally:
        writer.abandon()
    folder.note_edit(attempt, edit)


def _fail(message: str) -> None:
    # The journal's warnings end in "Training goes on", which would be wrong here.
    raise SetupError(f"The edit is not saved. {message.partition(' Training goes on')[0]}")


def _is_left_behind(folder: RunFolder, target: Target) -> bool:
    later = (number for number in folder.segments() if number > target.last_attempt)
    return any(folder.identity(number) and not folder.is_edit_only(number) for number in later)


def obstacle(folder: RunFolder, target: Target) -> str | None:
    """Return why the edit is not sent to this tracker by itself: it would take more of the run with it."""
    command = f"trackhub sync {folder.path.name} --to {target.name}"
    if _is_left_behind(folder, target):
        return f"the run's later attempts did not use it. To send those and the edit: {command}"
    if target.fingerprint != folder.fingerprint():
        return f"the run has moved. To send it to {target.name} as that is set up here: {command}"
    return None


def takes_edits(target: Target) -> bool:
    return Installed().get(target.choice.plugin).build(target.options).has("on_edit")
