"""Delivering recorded runs after their trainer has gone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from trackhub._base.errors import SetupError
from trackhub._base.messages import WarnOnce
from trackhub._delivery.cursor import stored_state
from trackhub._journal.folder import RunFolder
from trackhub._setup.discovery import Installed
from trackhub._setup.settings import Settings
from trackhub._setup.targets import Choice, Target, configure, saved_targets, unmasked
from trackhub._workers.handles import Handle
from trackhub._workers.pool import WorkerHandle
from trackhub._workers.process import Context, reserve_standard_streams
from trackhub._workers.waiting import wait


class Sync:
    def __init__(self, settings: Settings) -> None:
        reserve_standard_streams()
        self._settings = settings
        self._installed = Installed()
        self._context = Context.current()
        self._warn = WarnOnce()
        self.met_damage = False

    def targets(self, folder: RunFolder, to: Sequence[str] = ()) -> list[Target]:
        """Return the trackers that still lack something of the run, or with `to` the named ones as set up now."""
        folder.refuse_links()
        saved = {target.name: target for target in saved_targets(folder, self._warn if to else self._damaged)}
        if to:
            return [self._configure_again(folder, name, saved.get(name), named=True) for name in to]
        return [
            self.set_up(folder, target, store=True)
            for target in saved.values()
            if stored_state(folder, target).state != "delivered"
        ]

    def set_up(self, folder: RunFolder, target: Target, *, store: bool) -> Target:
        """Return the target with its secrets. For a run that has moved, take all its settings from this machine."""
        if target.fingerprint == folder.fingerprint():
            return unmasked(target, self._settings.file_options)
        return self._configure_again(folder, target.name, target, named=target.choice.named, store=store)

    def deliver(
        self, folder: RunFolder, targets: Sequence[Target], show: Callable[[list[Handle]], None]
    ) -> list[Handle]:
        timeout = self._settings.timeout
        handles: list[Handle] = [
            WorkerHandle(folder, target, self._warn, self._context, timeout) for target in targets
        ]
        try:
            wait([(handle, None) for handle in handles], patience=timeout, show=show)
        finally:
            for handle in handles:
                handle.give_up()
        return handles

    def _damaged(self, message: str) -> None:
        self.met_damage = True
        self._warn(message)

    def _configure_again(
        self, folder: RunFolder, name: str, saved: Target | None, *, named: bool, store: bool = True
    ) -> Target:
        has_not_moved = saved is not None and saved.fingerprint == folder.fingerprint()
        options: dict[str, Any] = {"plugin": saved.choice.plugin} if saved else {}
        if saved and has_not_moved:
            options |= unmasked(saved, self._settings.file_options).choice.options
        choice = Choice.of(name, options | self._settings.file_options.get(name, {}), named=named)
        if self._installed.get(choice.plugin).kind != "tracker":
            raise SetupError(f"{name} is a callback, so a recorded run cannot be sent to it.")
        last, identity = folder.newest()
        target = configure(choice, self._installed, folder, identity, last, self._warn)
        if store:
            target.save(folder)
        return target.as_stored()
