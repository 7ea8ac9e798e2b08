"""Where a captured stream comes from, and the state that all runs of a captured process share."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._capture.tally import Tally
from trackhub._run.relay import Relay
from trackhub._setup.targets import Choice
from trackhub._workers.trackers import Trackers

PointsElsewhere = Callable[[Mapping[str, Any]], bool]


class Origin(msgspec.Struct, kw_only=True):
    """What a stream's source knows about it: its SDK, what identifies it, and the run's name and tags."""

    tracker: str
    key: str | None = None
    former_key: str | None = None
    key_is_unique: bool = False
    resumes: bool = False
    is_run: bool = False
    is_framework: bool = False
    facts: dict[str, Any] = {}
    """Arguments of `start()`. None stands for an argument that the stream does not know."""
    saved_state: Callable[[], Mapping[str, Any] | None] = lambda: None
    """For a framework: the run's state in the checkpoint that it has loaded."""

    @property
    def is_run_or_training(self) -> bool:
        """True for an SDK's run or a training. False for a plain writer, which joins whichever of those is open."""
        return self.is_run or self.is_framework


class Shared:
    """What all of a process's captured runs have in common."""

    def __init__(self, tally: Tally, on_open: Callable[[], None]) -> None:
        self.tally, self.on_open = tally, on_open
        self.lock = threading.RLock()
        self.warn = WarnOnce()
        self.is_on = True
        self.is_muted = False
        """True while a framework's own logger runs, whose values the adapter logs too."""
        self.arguments: Mapping[str, Any] = {}
        self.imported: set[str] = set()
        """The trackers whose SDK the script has imported."""
        self.written: dict[str, list[PointsElsewhere | None]] = {}
        """The trackers that the script writes to, with checks of whether a tracker's options name another place."""
        self.explained: set[str] = set()
        """The trackers for which the user has already been told that they get no second copy."""
        self.owned: set[str] = set()
        """The ids of the runs that this process has started."""
        self.ended: dict[str, Relay] = {}
        self.waiter: Trackers | None = None
        """Waits at exit for the runs that have ended, so that a script's `finish()` takes no longer than before."""

    def is_given(self, setting: str) -> bool:
        """Whether the user set this with a flag or an argument of `capture()`, which overrides the script."""
        return setting in self.arguments or bool(os.environ.get(f"TRACKHUB_{setting.upper()}", "").strip())

    def would_duplicate(self, choice: Choice) -> bool:
        return any(
            not (choice.named and choice.options and elsewhere and elsewhere(choice.options))
            for elsewhere in self.written.get(choice.plugin, ())
        )
