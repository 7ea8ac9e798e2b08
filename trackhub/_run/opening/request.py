"""The run that the user asks for: a new one, an old one that continues, or a fork."""

from __future__ import annotations

import os
import time
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import WarnOnce
from trackhub._contract.info import Identity
from trackhub._contract.names import merge
from trackhub._journal.folder import ID_PATTERN
from trackhub._journal.order import start_after
from trackhub._run.context.environment import describe_trainer
from trackhub._run.opening.resume import Continuation, Draft, StateWithParams, read_state
from trackhub._run.opening.which_run import decide
from trackhub._setup.home import launch_folder, outside_scratch_copy
from trackhub._setup.settings import Settings
from trackhub._values.params import plain_params, text_of


def _ignore(message: str, key: object = None) -> None:
    """Drop a warning about the params. The same warning comes when they are logged."""


class Request:
    def __init__(
        self,
        settings: Settings,
        id: str | None,
        resume: Any,
        *,
        fork: Any = None,
        config: Any = None,
        parent: Identity | None = None,
        new_id: str | None = None,
    ) -> None:
        """`new_id` is for a run that turns out to be new, and has been given no `id`."""
        if id is not None and not ID_PATTERN.fullmatch(id):
            raise SetupError(
                f"id= takes up to 64 letters, digits and _.-, with a letter or digit first; got {id!r}."
            )
        self.settings = settings
        self.parent = parent and msgspec.structs.replace(parent, environment={})
        self._draft = resume if isinstance(resume, Draft) else Draft()
        adapters_params = resume.params if isinstance(resume, StateWithParams) else None
        self.decision = decide(
            settings.dir,
            resume=None if resume is None or resume is self._draft else read_state(resume),
            fork=None if fork is None else read_state(fork, "fork"),
            id=id,
            name=settings.name,
            params=lambda: merge(*(plain_params(each, _ignore) for each in (config, adapters_params))),
            parent=parent,
        )
        self.state = self.decision.state
        self.forks = self.decision.kind == "fork"
        self.is_continuation = isinstance(resume, Continuation)
        self.has_id = id is not None
        if self.state and not self.forks:
            self.id = self.state.run.id
        else:
            self.id = id or new_id or self._draft.id_start + os.urandom(4).hex()

    def identity(self, earlier: Identity | None, warn: WarnOnce) -> Identity:
        settings, state = self.settings, self.state
        is_resume = self.decision.kind == "resume"
        if state and is_resume and not (earlier and earlier.started > state.run.started):
            earlier = state.run
        now = start_after(earlier.started if earlier else None, time.time())
        if not earlier:
            earlier = self._new_identity(now)
        elif state and self.forks and not self.decision.reason and earlier.forked_from != self._origin:
            raise SetupError(
                f"fork= makes a new run, and another run has the id {self.id!r}. Choose another id=."
            )
        elif settings.project not in (None, earlier.project):
            warn(
                f"The run {self.id} stays in its project, {earlier.project!r}. For a new run, pass another id=."
            )
        environment = describe_trainer()
        if earlier.forked_from:
            environment |= {"forked_from": earlier.forked_from[0], "forked_at": str(earlier.forked_from[1])}
        return msgspec.structs.replace(
            earlier,
            # Without id=, the name given is a former one of the run, and must not undo an edit.
            name=(settings.name if self.has_id else None) or earlier.name,
            group=settings.group or earlier.group,
            tags=earlier.tags if settings.tags is None else settings.tags,
            started=now,
            environment=environment,
        )

    @property
    def _origin(self) -> tuple[str, int] | None:
        return (self.state.run.id, self.state.position) if self.state else None

    def _new_identity(self, now: float) -> Identity:
        settings, state = self.settings, self.state
        given = {"project": settings.project, "name": settings.name, "id": self.has_id}
        made_up = None if state and settings.made_up_name in state.all_names else settings.made_up_name
        return Identity(
            id=self.id,
            project=settings.project
            or (
                state.run.project
                if state
                else text_of(outside_scratch_copy(launch_folder()).name) or "default"
            ),
            name=settings.name or made_up or (self.id if self.has_id else self._draft.name),
            given=tuple(key for key, value in given.items() if value),
            parent=self.parent,
            forked_from=self._origin,
            created=now,
            started=now,
        )
