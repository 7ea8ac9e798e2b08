"""What an attempt inherits: from a `state_dict()`, and from the run's journal where there is one."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._contract.data import Status
from trackhub._contract.info import Identity
from trackhub._journal import past
from trackhub._journal.folder import ID_PATTERN, RunFolder
from trackhub._journal.records import ROWS, Edit, Kind, Record
from trackhub._journal.replay import RunSoFar
from trackhub._run.logging.checkpoints import Checkpoints, Ranked, Ranking
from trackhub._run.logging.clock import Clock
from trackhub._run.logging.guest import Leader
from trackhub._run.logging.training import Pending

_STATE_FORMAT = 1
_TAKEN_BACK = (*ROWS, Kind.MEDIA, Kind.CHECKPOINT)
_PROGRESS = (Kind.STEP, Kind.EPOCH_START, Kind.CHILD)


class SavedState(msgspec.Struct, kw_only=True):
    """The content of `state_dict()`."""

    format: int = _STATE_FORMAT
    run: Identity
    clock: Clock
    latest: dict[str, float] = {}
    checkpoints: list[Ranking] = []
    plugins: dict[str, dict[str, Any]] = {}
    former_names: list[str] = []
    logged_step: int = 0
    """The highest `step=` so far."""
    repeats_epoch: bool = False
    """The state was saved within an epoch, which `clock` leaves out."""

    @property
    def position(self) -> int:
        return self.clock.position_or(self.logged_step)

    @property
    def saved_at(self) -> int:
        """The run's position when the state was saved. Unlike `position`, it counts an epoch that will be repeated."""
        return self.position + (self.repeats_epoch and not self.clock.stepped)

    @property
    def all_names(self) -> set[str]:
        return {self.run.name, *self.former_names}

    def as_dict(self) -> dict[str, Any]:
        """Return the state as JSON values, which any checkpoint format can hold."""
        return dict(msgspec.json.decode(msgspec.json.encode(self)))


class Continuation(dict[str, Any]):
    """The state in which a run ended. Going on from it undoes nothing, so it needs no rewind."""


class StateWithParams(dict[str, Any]):
    """A state from a framework's checkpoint, with the params that its adapter will log once the run is open."""

    def __init__(self, state: Mapping[str, Any], params: Any) -> None:
        super().__init__(state)
        self.params = params


class Draft(dict[str, Any]):
    """Passed as `resume=` by an adapter that needs a new run's default name before it can open the run."""

    def __init__(self) -> None:
        super().__init__()
        self.id_start = os.urandom(2).hex()
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self.id_start}"


def without_files(ranking: Ranking) -> Ranking:
    return msgspec.structs.replace(
        ranking, top=[Ranked(each.score, each.step) for each in ranking.top], last=None
    )


def read_state(state: Any, argument: str = "resume") -> SavedState:
    advice = (
        "Pass what run.state_dict() returned, or None for a new run. To continue a run by its id, use id=."
    )
    if not isinstance(state, Mapping) or "format" not in state:
        raise SetupError(f"{argument}= is not a trackhub state. {advice}")
    if isinstance(state["format"], int) and state["format"] > _STATE_FORMAT:
        raise SetupError(
            f"{argument}= has format {state['format']}, and this trackhub reads format {_STATE_FORMAT}. "
            "Upgrade trackhub."
        )
    try:
        # Some checkpoint formats hand numbers back as arrays.
        saved = msgspec.convert(
            msgspec.to_builtins(dict(state), enc_hook=lambda value: value.tolist()), SavedState
        )
    except (msgspec.ValidationError, AttributeError, TypeError) as error:
        raise SetupError(f"{argument}= is not a whole trackhub state ({error}). {advice}") from None
    if not ID_PATTERN.fullmatch(saved.run.id):
        raise SetupError(f"{argument}= has the id {saved.run.id!r}, which no run can have. {advice}")
    return saved


class Edits(msgspec.Struct):
    """The names and tags that edits have replaced. A resumed script passes them again, which must undo no edit."""

    names: dict[str, str] = {}
    tags: dict[tuple[str, ...], tuple[str, ...]] = {}

    def note(self, before: Identity, after: Identity) -> None:
        if before.name != after.name:
            self.names = dict.fromkeys([*self.names, before.name], after.name)
        if before.tags != after.tags:
            self.tags = dict.fromkeys([*self.tags, before.tags], after.tags)

    def applied_to(self, identity: Identity) -> Identity:
        name, tags = identity.name, identity.tags
        return msgspec.structs.replace(
            identity, name=self.names.get(name, name), tags=self.tags.get(tags, tags)
        )


class History(msgspec.Struct, kw_only=True):
    """The outcome of a run's earlier attempts on this machine."""

    identity: Identity | None = None
    starts: list[float] = []
    clock: Clock = msgspec.field(default_factory=Clock)
    so_far: RunSoFar = msgspec.field(default_factory=RunSoFar)
    checkpoints: Checkpoints = msgspec.field(default_factory=Checkpoints)
    latest: dict[str, float] = {}
    status: Status | None = None
    has_trained: bool = False
    furthest: int = -1
    """The highest step at which the run holds anything that a rewind would take back."""
    has_step_zero: bool = False
    logged_step: int = 0
    names: set[str] = set()
    pending: Pending = msgspec.field(default_factory=Pending)
    leader: Leader | None = None
    """The process whose clock a copy follows. It is set only for a copy or a joined process."""
    edits: Edits = msgspec.field(default_factory=Edits)

    @classmethod
    def of(cls, folder: RunFolder, warn: Callable[[str], None]) -> History:
        history = cls()
        for attempt, sizes in folder.segments().items():
            if identity := folder.identity(attempt):
                if history.identity and folder.is_edit_only(attempt):
                    history.edits.note(history.identity, identity)
                if identity.forked_from and not history.starts:
                    step = history.furthest = identity.forked_from[1]
                    history.clock = Clock(step=step, stepped=step > 0)
                history.identity = identity
                history.names.add(identity.name)
                history.starts.append(identity.started)
                history.status = folder.status_without_end(attempt)
            sizes.pop(past.SEGMENT, None)
            for record in folder.records(sizes, warn):
                history._follow(record)
        history.logged_step = max(history.furthest, 0)
        history.has_trained |= history.furthest > 0
        return history

    def inherit(self, state: SavedState, *, same_run: bool) -> None:
        self.clock, self.logged_step = state.clock, state.logged_step
        self.latest = dict(state.latest)
        if not same_run:
            return
        self.names |= state.all_names
        saved = {ranking.name: without_files(ranking) for ranking in state.checkpoints}
        own = self.checkpoints.rankings
        # A job can come back to a machine whose journal ends before the state was saved.
        is_behind = max(self.starts, default=0) < state.run.started
        self.checkpoints.rankings = own | saved if is_behind else saved | own
        self.checkpoints.changed |= {name: time.time() for name in saved if is_behind or name not in own}
        if state.run.started not in self.starts:
            self.furthest = sys.maxsize  # The trackers may hold anything from the attempts on other machines.
            self.checkpoints.resumed_scores = state.latest
            self.checkpoints.resumed_step = state.clock.position

    def _follow(self, record: Record) -> None:
        kind, body = record.kind, record.body
        if body and kind in _TAKEN_BACK:
            if record.step > self.furthest:
                self.furthest = record.step
            if not record.step:
                self.has_step_zero = True
        if kind in _PROGRESS:
            self.has_trained = True
        elif kind is Kind.END:
            self.status = record.status
        elif kind is Kind.EDIT and self.identity and (edit := record.parsed(Edit)):
            before, self.identity = self.identity, edit.applied_to(self.identity)
            self.edits.note(before, self.identity)
            self.names.add(edit.name)
        if kind is Kind.STEP:
            self.clock.step, self.clock.stepped = record.step, True
        if kind in ROWS:
            self.latest.update(body)
        elif kind is Kind.EPOCH_START:
            self.clock.epochs_begun = (record.epoch or 0) + 1
        self.so_far.follow(record)
        with contextlib.suppress(msgspec.ValidationError):
            if kind is Kind.REWIND:
                self.furthest = min(self.furthest, record.step)
                self.clock = msgspec.convert(body, Clock)
            elif kind is Kind.CHECKPOINT:
                self.checkpoints.follow(record)
