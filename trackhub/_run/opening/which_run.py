"""Which run is this? The rules for going on in a run, forking it, and starting anew. See `docs/which-run.md`.

A run is one training, and another training never writes to it. In doubt there is a new run, because a spare run is
easy to ignore, while two trainings in one run spoil both results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.public import public
from trackhub._contract.info import Identity
from trackhub._contract.names import flatten
from trackhub._journal.folder import RunFolder
from trackhub._run.opening.resume import SavedState

Params = Callable[[], Mapping[str, Any]]


class Decision(msgspec.Struct, frozen=True):
    kind: Literal["new", "by id", "resume", "fork"]
    state: SavedState | None = None
    reason: str | None = None
    """Why it is a fork, if the user did not ask for one."""


def decide(
    root: Path,
    *,
    resume: SavedState | None = None,
    fork: SavedState | None = None,
    id: str | None = None,
    name: str | None = None,
    params: Params = dict,
    parent: Identity | None = None,
) -> Decision:
    """`name` is one that the user gave. `params` is called only if they matter."""
    if fork and not (resume and _descends(resume.run, fork.run)):
        if id == fork.run.id:
            raise SetupError(f"A fork needs an id of its own, and {id!r} is its parent's. Leave out id=.")
        return Decision("fork", fork)
    if not resume:
        return Decision("by id" if id else "new")
    if id == resume.run.id:
        return Decision("resume", resume)
    if id:
        return Decision("fork", resume, "it has another id")
    if parent and resume.run.parent and _descends(parent, resume.run.parent):
        return Decision("fork", resume, "its parent is a fork")
    folder = RunFolder(root / resume.run.id)
    if name and name not in resume.all_names and name not in _names_in(folder):
        return Decision("fork", resume, "it has another name")
    if changed := _changed_param(folder, resume, params):
        return Decision("fork", resume, f"that run has finished, with another {changed}")
    return Decision("resume", resume)


@public("trackhub.sources")
def starts_over(earlier: tuple[int, int], start: int, then: int | None = None) -> bool | None:
    """Tell whether logs that come to a used folder are a new training, from one series that the folder has.

    Logs that start over from their first step are a new training, and logs that carry on are a resume.

    Args:
        earlier: The series' first and highest step so far.
        start: Its first step in the new logs.
        then: Its next step there, once that is known.

    Returns:
        None while it cannot be told. Scripts log constants at step 0 with each start, and score old checkpoints.
    """
    first, highest = earlier
    if start > highest:
        return False
    if then is None or then <= start:
        return None
    # A new training can have a later first step: it logs at wider intervals, or whenever an episode ends.
    return start - first < max(then - start, (highest - first) / 100)


def _descends(run: Identity, ancestor: Identity) -> bool:
    return run.forked_from is not None and run.forked_from[0] == ancestor.id


def _names_in(folder: RunFolder) -> set[str]:
    with contextlib.suppress(SetupError, OSError):
        return folder.names()
    return set()


def _changed_param(folder: RunFolder, state: SavedState, params: Params) -> str | None:
    """Name a param that has changed, if continuing from `state` would overwrite part of a finished training.

    An unfinished run's params are not compared, since a relaunched job has new paths, hosts and job ids in them.
    """
    with contextlib.suppress(SetupError, OSError):
        if not (any(map(folder.has_finished, folder.segments())) and (new := flatten(params()))):
            return None
        from trackhub._reading.outline import outline_of

        outline = outline_of(folder, store=False)
        rewinds = zip(outline.rewinds, outline.rewound_in, strict=True)
        was_left = any(step < state.position and started > state.run.started for step, started in rewinds)
        if outline.finished_at > (-1 if was_left else state.saved_at):
            old = flatten(outline.so_far.params)
            return next((key for key in new if key in old and not _is_same(old[key], new[key])), None)
    return None


def _is_same(old: Any, new: Any) -> bool:
    # Comparing the encoded bytes makes NaN equal to NaN, and a tuple equal to the list that the journal returns.
    return bool(old == new or msgspec.msgpack.encode(old) == msgspec.msgpack.encode(new))
