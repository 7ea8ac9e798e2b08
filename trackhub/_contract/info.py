"""The read-only view of a run that every hook gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from trackhub._base.public import public


class Identity(Struct, frozen=True, kw_only=True):
    """A run's id and names, and how one attempt began. The journal has this at the head of each attempt."""

    id: str
    project: str
    name: str
    group: str | None = None
    tags: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    parent: Identity | None = None
    forked_from: tuple[str, int] | None = None
    """The id of the run that this one is a fork of, and the step."""
    created: float
    started: float
    environment: dict[str, str] = {}


@public("trackhub.plugin")
class RunInfo:
    """A run as a plugin sees it. Plugins never build one."""

    def __init__(
        self, identity: Identity, folder: Path, state: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._identity = identity
        self._dir = folder
        self._state = state
        self._warn = warn

    @property
    def id(self) -> str:
        """Up to 64 letters, digits and `_.-`, the same in every attempt."""
        return self._identity.id

    @property
    def project(self) -> str:
        return self._identity.project

    @property
    def name(self) -> str:
        """For people; two runs can share a name."""
        return self._identity.name

    @property
    def group(self) -> str | None:
        return self._identity.group

    @property
    def tags(self) -> tuple[str, ...]:
        return self._identity.tags

    @property
    def given(self) -> frozenset[str]:
        """Which of "project", "name" and "id" the user chose. A tracker's own variables may replace the others."""
        return frozenset(self._identity.given)

    @property
    def parent(self) -> RunInfo | None:
        """The run that this one is a child of. A tracker may get the child first."""
        parent = self._identity.parent
        return RunInfo(parent, self._dir.with_name(parent.id), {}, self._warn) if parent else None

    @property
    def created(self) -> float:
        """When the run's first attempt started, in Unix seconds."""
        return self._identity.created

    @property
    def started(self) -> float:
        """When this attempt started, in Unix seconds. It tells attempts apart, across machines too."""
        return self._identity.started

    @property
    def environment(self) -> Mapping[str, str]:
        """The trainer's `command`, `program`, `cwd`, `python`, `host`, `user` and `pid`.

        In a git repository also `git_commit` and `git_branch`. In a fork also `forked_from`, an id, and
        `forked_at`, a step.
        """
        return self._identity.environment

    @property
    def dir(self) -> Path:
        """The run's folder, which holds its journal."""
        return self._dir

    @property
    def state(self) -> dict[str, Any]:
        """JSON values that belong to the plugin being called, carried from one attempt to the next.

        A tracker's are saved at each flush, a callback's in `state_dict()`.
        """
        return self._state

    def warn(self, message: str) -> None:
        """Show a warning in the training process. The same message is shown once."""
        self._warn(message)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.project}/{self.name} id={self.id}>"


@public("trackhub.plugin")
class TrackerRun(RunInfo):
    """The `run` that a tracker gets from `on_open` to `on_close`."""

    @property
    def edit_only(self) -> bool:
        """Whether this attempt only brings `on_edit`. Leave the status, the times and the environment alone."""
        raise NotImplementedError

    @property
    def files_freed(self) -> bool:
        """Whether `trackhub clean` has freed files of this run, so that a tracker may have the last copy of one."""
        raise NotImplementedError

    @property
    def keeps_status(self) -> bool:
        """Whether this attempt has only added to the run, so that it ends with the status that it found."""
        raise NotImplementedError

    @property
    def links(self) -> Mapping[str, str]:
        """The link of each tracker that stores the run, or the command that shows it, or else its location."""
        raise NotImplementedError

    @property
    def is_awaited(self) -> bool:
        """Whether somebody is waiting for this delivery, as `run.wait()`, `finish()` and `trackhub sync` do."""
        raise NotImplementedError

    def acknowledge_later(self) -> Callable[[], None]:
        """In `on_flush`, return a function that acknowledges what the tracker has been given up to now.

        Call the function in a later `on_flush`, once that much is stored. This is for an SDK that sends in the
        background: under steady logging it never holds everything, so `on_flush` keeps returning False.
        """
        raise NotImplementedError

    def defer(self, label: str, work: Mapping[str, Any]) -> None:
        """Have `on_deferred` called with `work`, which is JSON values, once no file or rich value is pending.

        Until that succeeds, the work counts as a pending upload, which the user knows by `label`.
        """
        raise NotImplementedError

    def reject(self, reason: str) -> None:
        """Report a record as set aside, like `RecordRejected`, for a tracker that finds out after its hook."""
        raise NotImplementedError
