"""Opening a run in two parts: the journal, which can still be withdrawn, and then the trackers and callbacks."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.files import writable_folder
from trackhub._base.messages import WarnOnce, describe, say
from trackhub._contract.hooks import register
from trackhub._contract.info import Identity, RunInfo
from trackhub._journal.folder import RunFolder, make_root
from trackhub._journal.frames import FORMAT
from trackhub._journal.records import Kind, PriorOutcome
from trackhub._journal.status import outcome_to_keep
from trackhub._run import announcing, notebook
from trackhub._run.logging.local_plugins import LocalPlugins
from trackhub._run.logging.recorder import Recorder
from trackhub._run.opening.request import Request
from trackhub._run.opening.resume import History
from trackhub._run.parts import Parts, Setup
from trackhub._setup import settings as _settings
from trackhub._setup.discovery import Installed
from trackhub._setup.home import in_launch_folder
from trackhub._setup.settings import Settings
from trackhub._setup.targets import Choice, Target, configure
from trackhub._workers.process import Context
from trackhub._workers.trackers import Trackers

_OTHER_FOLDER = "Choose another folder with dir= or TRACKHUB_DIR."


class Opening:
    def __init__(
        self, setup: Setup, request: Request, plugins: list[object], installed: Installed, warn: WarnOnce
    ) -> None:
        """Begin an attempt in the journal, or raise `SetupError` and leave no trace."""
        self._request = request
        self._parent_key = ""
        self._hooks = register(
            [each for each in plugins if setup.rank == 0 or not getattr(each, "chief_only", False)]
        )
        recorder, state = Recorder(warn), request.state
        try:
            history = (
                _take_over(recorder, RunFolder(setup.root / request.id), warn) if setup.records else History()
            )
            identity = history.edits.applied_to(request.identity(history.identity, warn))
            kept = None
            # A reopened child does not keep its earlier status, since its parent decides how it ends.
            if history.identity and history.status and not request.parent:
                kept = outcome_to_keep(
                    identity,
                    history.identity,
                    history.status,
                    has_trained=history.has_trained,
                    resumes=bool(state),
                )
            self._is_new_fork = request.forks and not history.identity
            if state and self._is_new_fork and recorder.folder and recorder.attempt == 1:
                recorder.folder.inherit_past(RunFolder(setup.root / state.run.id), state.run, state.position)
            self._targets = _configure_trackers(setup, recorder, identity, kept, installed, warn)
            recorder.guard_folder(self._targets)
        except BaseException as error:
            recorder.withdraw()
            if isinstance(error, OSError):
                raise SetupError(
                    f"Cannot write to {setup.root} ({describe(error)}). {_OTHER_FOLDER}"
                ) from error
            raise
        history.pending.status = kept is not None
        # An adapter that reopens its own run needs no rewind, unless it had only scored an earlier checkpoint.
        self._goes_back = bool(state) and not (
            state and request.is_continuation and history.clock.position <= state.position
        )
        self._stood_at = history.clock.position_or(history.logged_step)
        if state:
            history.inherit(state, same_run=not request.forks)
            if self._is_new_fork:
                history.furthest = state.position
        recorder.clock = history.clock
        # An adapter that reopens its own run, as for an evaluation, is still the job that trained it.
        recorder.failure_counts = request.is_continuation
        setup = msgspec.structs.replace(
            setup,
            trackers=[target.choice for target in self._targets],
            resolved={target.name: target.resolved for target in self._targets},
        )
        self._so_far = history.so_far
        self.parts = Parts(identity, setup, recorder, history, warn)

    @classmethod
    def of_child(
        cls,
        parent: Parts,
        name: str,
        ordinal: int,
        tags: Iterable[str] | None,
        plugins: Sequence[object],
        resume: Mapping[str, Any] | None,
        config: Any,
    ) -> Opening:
        identity = parent.identity
        settings = Settings(
            project=identity.project,
            name=name,
            group=identity.group,
            tags=identity.tags if tags is None else _settings.parse("tags", tags, "tags="),
            dir=parent.setup.root,
        )
        derived = hashlib.sha256(f"{identity.id}/{ordinal}/{name}".encode()).hexdigest()[:12]
        request = Request(
            settings, None if resume else derived, resume, config=config, parent=identity, new_id=derived
        )
        opening = cls(parent.setup, request, listed(plugins), Installed(rescan=False), WarnOnce())
        opening.parts.context.parent = parent.context
        opening._parent_key = parent.peers.key
        return opening

    def begin(self, run: RunInfo) -> None:
        """Start the trackers and the callbacks."""
        parts, request, targets = self.parts, self._request, self._targets
        recorder, setup = parts.recorder, parts.setup
        series = f"{self._parent_key}/{parts.identity.name}" if request.parent else ""
        parts.timeline.starts_over = request.decision.kind == "by id"
        # This can start a thread, which would wait for a core once the workers are importing their SDKs.
        parts.peers.open(parts.identity.id, series, with_console=setup.console)
        if recorder.folder:
            if not request.parent:
                announcing.say_start(parts, targets)
            if self._is_new_fork:
                announcing.say_fork(parts, request)
            context = setup.context or Context.current()
            recorder.trackers = Trackers(
                recorder.folder, targets, parts.warn, context, setup.timeout, setup.strict
            )
        parts.context.begin(
            parts.identity,
            with_console=setup.console,
            send_console=setup.send_console,
            send_diff=setup.send_diff,
        )
        if parts.rankings.checkpoints.rankings:
            with parts.rankings.changing():
                pass  # This writes the rankings, so that a joined process sees those that came from the state.
        parts.timeline.is_fork = self._is_new_fork
        if state := request.state:
            parts.plugin_states = state.plugins
            if self._goes_back:
                parts.timeline.training.go_back_to(state.clock, state.position, self._stood_at)
        if self._hooks:
            recorder.plugins = LocalPlugins(run, self._hooks, parts.plugin_states, self._so_far)
            recorder.plugins.open()
        recorder.settle()


def listed(plugins: Any) -> list[object]:
    return (
        list(plugins)
        if isinstance(plugins, Iterable) and not isinstance(plugins, str)
        else [plugins] * bool(plugins)
    )


@contextlib.contextmanager
def optional(choice: Choice, strict: bool, warn: WarnOnce) -> Iterator[None]:
    """Turn a `SetupError` into a warning if the plugin was only discovered, and the user did not name it."""
    try:
        yield
    except SetupError as error:
        if choice.named or strict:
            raise
        warn(f"{choice.name} is left out. {error}")


def _take_over(recorder: Recorder, folder: RunFolder, warn: WarnOnce) -> History:
    make_root(writable_folder(folder.path.parent, fix=_OTHER_FOLDER))
    notebook.finish_left_open(folder.path)
    folder.wait_out_other_nodes(say)
    recorder.own(folder)
    return History.of(folder, warn)


def _configure_trackers(
    setup: Setup,
    recorder: Recorder,
    identity: Identity,
    kept: PriorOutcome | None,
    installed: Installed,
    warn: WarnOnce,
) -> list[Target]:
    if not (folder := recorder.folder):
        return []
    targets = []
    for choice in setup.trackers:
        inherited = setup.resolved.get(choice.name, {})
        with optional(choice, setup.strict, warn), in_launch_folder():
            targets.append(configure(choice, installed, folder, identity, recorder.attempt, warn, inherited))
    # Targets are saved before the head, since joined processes write to an attempt as soon as it has one.
    for target in targets:
        target.save(folder)
    head = {"format": FORMAT, **msgspec.to_builtins(identity)}
    if kept:
        head["kept"] = msgspec.to_builtins(kept)
    # The head is written twice: if its only copy were damaged, the whole attempt would be unreadable.
    for _ in range(2):
        recorder.write(Kind.START, head)
    recorder.sync()
    return targets
