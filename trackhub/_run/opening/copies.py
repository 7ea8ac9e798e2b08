"""A run in a process other than its owner: what a pickle of it holds, and the parts that a guest needs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._contract.info import Identity
from trackhub._journal.folder import RunFolder
from trackhub._journal.roles import Joiner
from trackhub._run.logging.recorder import Recorder
from trackhub._run.opening.resume import History
from trackhub._run.parts import Parts, Setup


class Handover(NamedTuple):
    """All that another process needs in order to log to the run."""

    identity: Identity
    setup: Setup
    history: History
    folder: RunFolder | None
    attempt: int
    joiner: Joiner | None = None

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any]) -> Handover:
        return cls(
            msgspec.convert(saved["identity"], Identity),
            msgspec.convert(saved["setup"], Setup, dec_hook=lambda kind, path: kind(path)),
            msgspec.convert(saved["history"], History),
            saved["folder"] and RunFolder(Path(saved["folder"])),
            saved["attempt"],
            msgspec.convert(saved.get("joiner"), Joiner | None),
        )

    def parts(self) -> Parts:
        warn = WarnOnce()
        recorder = Recorder(warn)
        recorder.become_guest(self.history.leader)
        recorder.clock, recorder.joiner = self.history.clock, self.joiner
        recorder.folder, recorder.attempt = self.folder, self.attempt
        return Parts(self.identity, self.setup, recorder, self.history, warn)


def plain_handover(identity: Identity, parts: Parts) -> dict[str, Any]:
    recorder, timeline = parts.recorder, parts.timeline
    with recorder.lock:
        history = History(
            clock=recorder.clock,
            checkpoints=parts.rankings.checkpoints,
            latest=timeline.latest,
            so_far=recorder.so_far,
            pending=timeline.training.pending,
            furthest=timeline.training.furthest,
            has_step_zero=timeline.has_step_zero,
            logged_step=timeline.logged_step,
            names=parts.names,
            leader=recorder.leader_of_copies(),
        )
        saved = {
            "identity": identity,
            "setup": parts.setup.portable(),
            "history": history,
            "folder": recorder.folder and recorder.folder.path,
            "attempt": recorder.attempt,
            "joiner": recorder.joiner,
        }
        return dict(msgspec.to_builtins(saved, enc_hook=os.fspath))
