"""The line with which a run starts, and the one with which it ends."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence

from trackhub._base.messages import say
from trackhub._delivery.state import DeliveryState
from trackhub._run.opening.request import Request
from trackhub._run.parts import Parts
from trackhub._setup.targets import Target

_told: set[str] = set()


def say_start(parts: Parts, targets: Sequence[Target]) -> None:
    name = parts.identity.name
    places = [f"{target.name} ({target.location})".removesuffix(" ()") for target in targets]
    new = [place for place in places if place not in _told]
    _told.update(new)
    if _is_first(parts, "start"):
        say(f"run {name} goes to {', '.join(places) or 'no tracker'}; its journal is in {parts.dir}")
    else:
        say(f"run {name} has started" + (f", and goes to {', '.join(new)}" if new else ""))


def say_fork(parts: Parts, request: Request) -> None:
    if (state := request.state) and (reason := request.decision.reason):
        way = "" if request.parent else f" To continue {state.run.name} instead, pass id={state.run.id!r}."
        say(
            f"run {parts.identity.name} is a fork of {state.run.name} at step {state.position:,}: {reason}.{way}"
        )


def say_end(parts: Parts, outcome: Mapping[str, DeliveryState]) -> None:
    is_first = _is_first(parts, "end")
    is_default = str(parts.dir.parent) == os.path.abspath(".trackhub")
    places = [f"trackhub show {parts.dir.name if is_default else shlex.quote(str(parts.dir))}"]
    for name, state in outcome.items():
        # A URL is different for each run. A command that starts a viewer is the same for all, so it is shown once.
        if state.state == "delivered" and state.link and (is_first or state.link.startswith("http")):
            places.append(f"{name}: {state.link}")
    verb = "was killed" if parts.status == "killed" else parts.status
    say(f"run {parts.identity.name} {verb}. See {' | '.join(places)}")


def _is_first(parts: Parts, line: str) -> bool:
    """Whether this process prints `line` for the first time for this folder, project and set of trackers."""
    key = repr((line, parts.setup.root, parts.identity.project, parts.setup.trackers))
    is_first = key not in _told
    _told.add(key)
    return is_first
