"""Registering a run's model in its trackers' registries. The trackers have the bytes, so no snapshot is needed."""

from __future__ import annotations

import re
from pathlib import Path

from trackhub._base.errors import SetupError
from trackhub._delivery.cursor import stored_state
from trackhub._journal.folder import RunFolder
from trackhub._maintenance.comparison import Expected
from trackhub._maintenance.verification import Verifier
from trackhub._maintenance.wanted import default_to_serve, named
from trackhub._reading.outline import LoggedFile, Outline
from trackhub._setup.discovery import Installed
from trackhub._setup.targets import Target
from trackhub._workers.questions import Answer, Promote

# What every bundled registry takes, so that a bad name is refused before any registry has changed.
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,98}[A-Za-z0-9])?")
_RESERVED_ALIAS = re.compile(r"latest|v\d+", re.IGNORECASE)


def check_names(model: str, alias: str | None) -> None:
    for option, name in {"--as": model, "--alias": alias}.items():
        if name is not None and not _NAME.fullmatch(name):
            raise SetupError(
                f'{option} takes up to 100 letters and digits, with "-" and "_" between them; got {name[:120]!r}.'
            )
    if alias and _RESERVED_ALIAS.fullmatch(alias):
        raise SetupError(f"Registries keep the alias {alias!r} for themselves. Choose another.")


def chosen(outline: Outline, name: str | None) -> LoggedFile:
    if outline.status == "running":
        raise SetupError(f"{outline.identity.name} is still running. Promote it once it has ended.")
    found = default_to_serve(outline) if name is None else named(outline, name)
    if not isinstance(found, LoggedFile):
        raise SetupError(f"{name!r} is a rich value. Name a model or a checkpoint.")
    return found


def promote(
    verifier: Verifier,
    folder: RunFolder,
    outline: Outline,
    target: Target,
    logged: LoggedFile,
    model: str,
    alias: str | None,
) -> Answer:
    """An answer with neither `error` nor `promoted` means that the tracker has no registry."""
    try:
        if not Installed().get(target.choice.plugin).build(target.options).has("on_promote"):
            return Answer()
    except SetupError as error:
        return Answer(error=str(error))
    if not target.takes_files:
        return Answer(error="it has files=False, and so lacks the model")
    if target.last_attempt < logged.attempt or stored_state(folder, target).state != "delivered":
        command = f"trackhub sync {folder.path.name} --to {target.name}"
        return Answer(error=f"it has not got the whole run. First run: {command}")
    artifact = logged.file.as_artifact(logged.id, Path(logged.file.filename), logged.slot, logged.order)
    return verifier.ask(folder, target, Expected(folder, outline), Promote(artifact, model, alias))
