"""`join()`: a further writer of a run, which another process owns or has owned."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.leases import Lease
from trackhub._base.messages import describe
from trackhub._base.public import public
from trackhub._contract.data import Status
from trackhub._contract.info import Identity
from trackhub._delivery.state import DeliveryState
from trackhub._journal import roles
from trackhub._journal.console import ConsoleWriter
from trackhub._journal.folder import ID_PATTERN, RunFolder
from trackhub._journal.records import Kind
from trackhub._journal.roles import Joiner
from trackhub._reading.lookup import find_run, settings_for_reading
from trackhub._reading.outline import Outline, outline_of
from trackhub._run.context.console import console
from trackhub._run.context.run_context import traceback_of
from trackhub._run.ending.closing import deliver_as_guest
from trackhub._run.ending.exit import open_runs
from trackhub._run.logging.clock import Clock
from trackhub._run.logging.guest import Guest, Leader
from trackhub._run.opening.copies import Handover
from trackhub._run.opening.resume import History
from trackhub._run.parts import Parts, Setup
from trackhub._run.run import Run
from trackhub._setup.settings import Settings
from trackhub._setup.targets import saved_targets, unmasked
from trackhub._workers.guest_delivery import GuestDelivery


@public("trackhub")
def join(run: str | os.PathLike[str], *, role: str, dir: str | os.PathLike[str] | None = None) -> Run:
    """Log to a run that another process has started, as an evaluator or an actor does. It may be live or over.

    Values, files and summary values reach the run's trackers by the end of the `with`. The run's step, name,
    params and status stay as they are.

    Example:
        with trackhub.join("baseline", role="evaluator") as run:
            run.log({"test/acc": 0.93}, step=4000)

    Args:
        run: Its id or a unique beginning of that, its name, or its folder.
        role: What this process is called. Its console and its traceback are kept under this name.
        dir: Where the journals are; by default `.trackhub`, here or in the nearest folder above.

    Raises:
        SetupError: If there is no such run, several have the name, or its folder is not writable.
    """
    if not (isinstance(role, str) and ID_PATTERN.fullmatch(role)):
        raise SetupError(
            f"role= takes up to 64 letters, digits and _.-, with a letter or digit first; got {role!r}."
        )
    if not isinstance(run, (str, os.PathLike)):
        raise SetupError(f"join() takes a run's id, name or folder; got {type(run).__name__}. Pass run.id.")
    settings, reference = settings_for_reading(dir), os.fspath(run)
    if settings.disabled:
        now = time.time()
        identity = Identity(id=reference, project="default", name=reference, created=now, started=now)
        return Run(Handover(identity, _setup(settings, None), History(), None, 0, Joiner(role, 0)).parts())
    folder = find_run(settings.dir, reference)
    folder.refuse_links()
    outline = outline_of(folder)
    attempt = folder.attempt_to_join(outline.attempt)
    try:
        joiner, lease = roles.enter(folder, role)
    except OSError as error:
        raise SetupError(f"Cannot write to {folder.path} ({describe(error)}).") from error
    history = _history(outline, folder.own_segment(attempt).name, attempt)
    handover = Handover(outline.identity, _setup(settings, folder), history, folder, attempt, joiner)
    return _Joined(handover.parts(), folder, joiner, lease, with_console=settings.console)


class _Joined(Run):
    """What `join()` returns. Unlike a copy of a run, it finishes, and its status is recorded under its role."""

    def __init__(
        self, parts: Parts, folder: RunFolder, joiner: Joiner, lease: Lease, *, with_console: bool
    ) -> None:
        super().__init__(parts)
        self._joiner, self._lease, self._pid = joiner, lease, os.getpid()
        self._console = ConsoleWriter(roles.folder_of(folder, joiner.role), joiner.number, is_sent=False)
        if with_console:
            console.add(self._console)
        parts.recorder.guest = Guest(folder, joiner, GuestDelivery(folder, parts.warn), parts.warn)
        parts.recorder.emit(Kind.JOINED, msgspec.to_builtins(joiner))
        open_runs.add(id(self), self._finish)

    def epochs(self, count: int) -> Iterator[int]:
        """Yield the numbers and emit no events, since the run's epochs are the owner's."""
        for epoch in range(count):
            if self.stop_requested:
                return
            yield epoch

    def _finish(self, status: Status) -> dict[str, DeliveryState]:
        if os.getpid() != self._pid:
            return super()._finish(status)
        parts, recorder = self._parts, self._recorder
        for finish_child in list(parts.open_children):
            finish_child(status)
        if status == "finished":
            parts.inputs.wait()
        with recorder.lock:
            if self._finishing:
                return self._outcome
            self._finishing = True
        error, parts.error = parts.error or open_runs.ending or sys.exc_info()[1], None
        text = None if status == "finished" else traceback_of(error)
        with contextlib.ExitStack() as leaving:
            leaving.callback(self._lease.release)
            leaving.callback(open_runs.remove, id(self))
            left = msgspec.structs.replace(self._joiner, status=status, traceback=text)
            recorder.emit(Kind.JOINED, msgspec.to_builtins(left))
            console.remove(self._console)
            recorder.close(status)
            self._outcome = deliver_as_guest(parts, waits_for_owner=True)
        return self._outcome


def _setup(settings: Settings, folder: RunFolder | None) -> Setup:
    """Rebuild the run's setup, so that a joined process's child runs go to the same trackers."""
    targets = [
        unmasked(each, settings.file_options)
        for each in (saved_targets(folder, lambda _: None) if folder else ())
        if folder and each.fingerprint == folder.fingerprint()
    ]
    return Setup(
        root=folder.path.parent if folder else settings.dir,
        rank=0,
        records=folder is not None,
        strict=False,
        timeout=settings.timeout,
        trackers=[each.choice for each in targets],
        resolved={each.name: each.resolved for each in targets},
        context=None,
        console=settings.console,
    )


def _history(outline: Outline, owners_segment: str, attempt: int) -> History:
    """Build the history from the cached outline, so that a hundred actors do not each read a week's journal."""
    step = outline.step if outline.resumed_at is None or outline.status != "running" else outline.resumed_at
    history = History(
        clock=Clock(step=step, stepped=step > 0),
        so_far=outline.so_far,
        names={outline.identity.name},
        leader=Leader(owners_segment, outline.segments.get(attempt, {}).get(owners_segment, 0)),
    )
    for record in outline.rankings.values():
        history.checkpoints.follow(record)
    return history
