"""`start()`: reading the settings, and choosing the trackers."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import WarnOnce, suggest
from trackhub._base.public import public
from trackhub._contract.hooks import check, register
from trackhub._run.opening.open_run import Opening, listed, optional
from trackhub._run.opening.request import Request
from trackhub._run.parts import Setup
from trackhub._run.ranks import detect_rank
from trackhub._run.run import Run, open_run
from trackhub._setup import settings as _settings
from trackhub._setup.discovery import Installed
from trackhub._setup.home import launch_folder
from trackhub._setup.settings import Settings
from trackhub._setup.targets import Choice
from trackhub._setup.tracker_defaults import with_defaults
from trackhub._values.params import remember_secrets, text_of
from trackhub._workers.process import Context, reserve_standard_streams

on_start: list[Callable[[], None]] = []
"""Called at the top of each `start()`."""


@public("trackhub")
def start(
    project: str | os.PathLike[str] | None = None,
    *,
    name: str | os.PathLike[str] | None = None,
    group: str | None = None,
    tags: Iterable[str] | None = None,
    config: Any = None,
    trackers: str | Iterable[str] | Mapping[str, Mapping[str, Any] | None] | None = None,
    plugins: Sequence[object] = (),
    resume: Mapping[str, Any] | None = None,
    fork: Mapping[str, Any] | None = None,
    id: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    strict: bool | None = None,
    timeout: float | None = None,
    disabled: bool | None = None,
    console: bool | None = None,
    send_console: bool | None = None,
    send_diff: bool | None = None,
) -> Run:
    """Start a run. Use it in a `with`, or call `finish()`; otherwise it ends with the script.

    Args:
        project: By default, the name of the current folder.
        name: What the run is called in each tracker.
        group: A label that related runs share.
        tags: Further labels.
        config: The first params; see `Run.log_params`.
        trackers: Names, or a dict from name to options. By default, all that are installed; `[]` for none.
        plugins: Objects with hooks, called in this process.
        resume: A `run.state_dict()` to continue from, or None for a new run. Under another name or id it forks.
        fork: A `run.state_dict()` to branch from: a new run that begins with that run's scalars.
        id: The run's identity. An existing run of this id is added to.
        dir: Where journals go; by default `./.trackhub`.
        rank: This process's global rank, if it cannot be detected.
        strict: Raise `DeliveryError` in the trainer when a tracker fails.
        timeout: For how many seconds without progress `finish()` waits; by default 30.
        disabled: Store nothing and open no tracker. Callbacks still run.
        console: Record what Python prints; by default True.
        send_console: Give the trackers what Python prints, which otherwise stays in the journal.
        send_diff: Give the trackers the uncommitted changes, which otherwise stay in the journal.

    Raises:
        SetupError: For a misspelt tracker, option or hook, a missing SDK or an unwritable folder.
    """
    for listener in list(on_start):
        listener()
    # First, so that its secrets are known when the name, the tags and the command are masked.
    remember_secrets(config)
    settings = _settings.load(
        project=project, name=name, group=group, tags=tags, trackers=trackers, dir=dir,
        rank=rank, strict=strict, timeout=timeout, disabled=disabled,
        console=console, send_console=send_console, send_diff=send_diff,
    )  # fmt: skip
    return start_from(settings, config=config, plugins=plugins, resume=resume, fork=fork, id=id)


def start_from(
    settings: Settings,
    *,
    config: Any = None,
    plugins: Sequence[object] = (),
    resume: Mapping[str, Any] | None = None,
    fork: Mapping[str, Any] | None = None,
    id: str | None = None,
    keep: Callable[[Choice], bool] = lambda _: True,
) -> Run:
    """Start a run in those of the chosen trackers that `keep` accepts."""
    if os.name != "posix":
        raise SetupError("trackhub needs Linux or macOS. On Windows, run it under WSL.")
    reserve_standard_streams()
    warn = WarnOnce()
    own_rank = detect_rank(warn) if settings.rank is None else settings.rank
    installed = Installed()
    records = own_rank == 0 and not settings.disabled
    choices, callbacks = _choose(settings, installed, warn, records=records)
    setup = Setup(
        root=settings.dir,
        rank=own_rank,
        records=records,
        strict=settings.strict,
        timeout=settings.timeout,
        trackers=list(filter(keep, choices)),
        console=settings.console,
        send_console=settings.send_console,
        send_diff=settings.send_diff,
        context=msgspec.structs.replace(Context.current(), cwd=str(launch_folder())),
    )
    request = Request(settings, None if id is None else text_of(id), resume, fork=fork, config=config)
    return open_run(Opening(setup, request, [*callbacks, *listed(plugins)], installed, warn), config)


def refuse_unknown(arguments: Mapping[str, Any]) -> None:
    """Check the names of `start()`'s arguments early, for callers that start the run later."""
    known = inspect.signature(start).parameters
    if unknown := sorted(arguments.keys() - known):
        raise SetupError(f"There is no option {unknown[0]!r}. {suggest(unknown[0], known)}")


def _choose(
    settings: Settings, installed: Installed, warn: WarnOnce, *, records: bool
) -> tuple[list[Choice], list[object]]:
    """Return the trackers to use, and an instance of each installed callback to use."""
    if settings.trackers is None:
        found = installed.all()
        for plugin in found:
            if plugin.state in ("broken", "outdated") and not settings.disabled:
                warn(f"{plugin.name} is {plugin.state} and left out: {plugin.problem}")
        choices = [
            Choice(name=each.name, plugin=each.name, named=False) for each in found if each.state == "ready"
        ]
    else:
        choices = [Choice.of(name, options) for name, options in settings.trackers.items()]
    trackers, callbacks = [], []
    for choice in map(with_defaults, choices):
        # Turning tracking off must work on a machine that lacks the trackers.
        with contextlib.suppress(*[SetupError] * settings.disabled), optional(choice, settings.strict, warn):
            plugin = installed.get(choice.plugin)
            instance = plugin.instantiate(choice.options)
            if plugin.kind == "callback":
                callbacks.append(register([instance])[0].plugin)
            else:
                if not records:  # Otherwise its hooks are checked when it is configured.
                    check(instance)
                trackers.append(choice)
    return trackers, callbacks
