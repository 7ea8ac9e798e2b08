"""What a run records by itself: the trainer's console, its provenance, and the exception that ended it."""

from __future__ import annotations

import traceback

import msgspec

from trackhub._base.messages import encodable
from trackhub._base.secrets import mask_text
from trackhub._base.terminal import Terminal
from trackhub._contract.info import Identity
from trackhub._journal.console import ConsoleWriter, was_sent
from trackhub._journal.diff import keep_diff
from trackhub._journal.records import Kind, Provenance
from trackhub._run.context.console import console
from trackhub._run.context.environment import work_trees
from trackhub._run.context.provenance import Survey
from trackhub._run.logging.recorder import Recorder

_TRACEBACK_HEAD = 5000
_TRACEBACK_TAIL = 14_000
_LONGEST_LINE = 4000


class RunContext:
    def __init__(self, recorder: Recorder) -> None:
        self.parent: RunContext | None = None
        self._recorder = recorder
        self._console: ConsoleWriter | None = None
        self._survey: Survey | None = None

    def begin(
        self, identity: Identity, *, with_console: bool, send_console: bool | None, send_diff: bool
    ) -> None:
        recorder = self._recorder
        if not recorder.folder:
            return
        if with_console:
            is_sent = was_sent(recorder.folder) if send_console is None else send_console
            writer = self._console = ConsoleWriter(recorder.folder, recorder.attempt, is_sent=is_sent)
            console.add(writer)
            recorder.after_restoring = lambda: console.reopen(writer)
        if self.parent and (survey := self.parent.survey) and survey.is_complete:
            # A child run, such as a sweep's trial, has the same packages and code as its parent.
            self._store(survey.result)
        else:
            folders = work_trees() if "git_commit" in identity.environment else ()
            self._survey = Survey(folders, send_diff, self._store)

    @property
    def survey(self) -> Survey | None:
        return self._survey or (self.parent.survey if self.parent else None)

    def add_to_console(self, lines: str) -> None:
        if self._console:
            console.insert(self._console, lines)

    def end(self) -> None:
        if self._console:
            console.remove(self._console)
        if self._survey:
            self._survey.finish()

    def _store(self, provenance: Provenance) -> None:
        recorder = self._recorder
        # Only the parent keeps the diff, and not each of its children.
        if provenance.diff and recorder.folder and not (self.parent or provenance.send_diff):
            keep_diff(recorder.folder, recorder.attempt, provenance.diff)
        if self.parent or not provenance.send_diff:
            provenance = msgspec.structs.replace(provenance, diff=None)
        recorder.write_for_trackers(Kind.PROVENANCE, msgspec.to_builtins(provenance))


def traceback_of(error: BaseException | None) -> str | None:
    """Return the traceback, masked and shortened. None for an adapter's placeholder, which has no frames or message."""
    if error is None or not (error.__traceback__ or error.args):
        return None
    terminal = Terminal()
    text = "".join(traceback.format_exception(error))
    text = mask_text(terminal.write(text) + terminal.settle())
    # Long lines are cut, so that a huge message does not push out the name of its exception.
    lines = (
        line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in text.split("\n")
    )
    data = encodable("\n".join(lines)).encode()
    if (surplus := len(data) - _TRACEBACK_HEAD - _TRACEBACK_TAIL) > 0:
        gap = f"\n[trackhub: {surplus:,} bytes are left out]\n".encode()
        data = data[:_TRACEBACK_HEAD] + gap + data[-_TRACEBACK_TAIL:]
    return data.decode(errors="ignore")
