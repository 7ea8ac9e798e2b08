"""Who the user wants a run to be: a new one, an old one that goes on, or a fork."""

from __future__ import annotations

import os
import time
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import WarnOnce
from trackhub._contract.info import Identity
from trackhub._journal.folder import ID_PATTERN
from trackhub._run.context.environment import describe_trainer
from trackhub._run.opening.resume import Continuation, Draft, SavedState, read_state
from trackhub._setup.home import lasting, launch_folder
from trackhub._setup.settings import Settings
from trackhub._values.params import text_of


class Request:
    def __init__(self, settings: Settings, id: str | None, resume: Any, parent: Identity | None) -> None:
        if id is not None and not ID_PATTERN.fullmatch(id):
            raise SetupError(
                f"id= takes up to 64 letters, digits and _.-, with a letter or digit first; got {id!r}."
            )
        self.settings = settings
        self.parent = parent and msgspec.structs.replace(parent, environment={})
        self._draft = resume if isinstance(resume, Draft) else Draft()
        self.state: SavedState | None = (
            None if resume is None or resume is self._draft else read_state(resume)
        )
        self.rewinds = self.state is not None and not isinstance(resume, Continuation)
        self.has_id = id is not None
        self.id = id or (self.state.run.id if self.state else self._draft.id_start + os.urandom(4).hex())
        self.forks = bool(self.state and self.state.run.id != self.id)

    def identity(self, earlier: Identity | None, warn: WarnOnce) -> Identity:
        settings, state = self.settings, self.state
        environment = describe_trainer()
        if state and self.forks:
            environment["forked_from"] = state.run.id
        elif state and not (earlier and earlier.started > state.run.started):
            earlier = state.run
        # Attempts are ordered by their start, and the clocks of two machines may differ.
        now = max(time.time(), earlier.started + 0.01 if earlier else 0)
        if not earlier:
            given = {"project": settings.project, "name": settings.name, "id": self.has_id}
            earlier = Identity(
                id=self.id,
                project=settings.project
                or (state.run.project if state else text_of(lasting(launch_folder()).name) or "default"),
                name=self.id if self.has_id else self._draft.name,
                given=tuple(key for key, value in given.items() if value),
                parent=self.parent,
                created=now,
                started=now,
            )
        elif settings.project not in (None, earlier.project):
            warn(
                f"The run {self.id} stays in its project, {earlier.project!r}. For a new run, pass another id=."
            )
        return msgspec.structs.replace(
            earlier,
            name=settings.name or earlier.name,
            group=settings.group or earlier.group,
            tags=earlier.tags if settings.tags is None else settings.tags,
            started=now,
            environment=environment,
        )
