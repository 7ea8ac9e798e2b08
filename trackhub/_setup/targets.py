"""Where each tracker puts a run: decided at `start()`, and kept in the run's folder for `trackhub sync`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.files import write_atomically
from trackhub._base.messages import describe
from trackhub._base.secrets import MASK, mask_location, remember
from trackhub._contract.data import Destination
from trackhub._contract.hooks import only_hook
from trackhub._contract.info import Identity, RunInfo
from trackhub._journal.folder import RunFolder
from trackhub._setup.discovery import Installed
from trackhub._values.params import plain_options

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


class Choice(msgspec.Struct, frozen=True, kw_only=True):
    """A tracker as the user asked for it, or as it was discovered."""

    name: str
    plugin: str
    options: dict[str, Any] = {}
    named: bool = True
    inline: bool = False
    notifies: bool = False
    """True for a notifier, which posts messages and stores no run. Nobody waits for it, and its options are secret."""

    @classmethod
    def of(cls, name: str, options: Mapping[str, Any], *, named: bool = True) -> Choice:
        if not _NAME.fullmatch(name):
            raise SetupError(f"{name!r} cannot name a tracker. Use letters, digits and _.-")
        own = dict(options)
        plugin, inline = str(own.pop("plugin", name)).lower(), bool(own.pop("inline", False))
        return cls(name=name, plugin=plugin, options=own, named=named, inline=inline)


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """A choice with its paths and variables resolved: where one tracker puts one run."""

    choice: Choice
    location: str = ""
    resolved: dict[str, Any] = {}
    last_attempt: int
    fingerprint: str
    """The run folder's fingerprint when this was resolved. If the run has moved since, the options are not trusted."""
    live_options: dict[str, Any] = {}
    """Options that only the live attempt's own delivery uses. Like `inline`, they are never stored."""
    inline: bool = False

    @property
    def name(self) -> str:
        return self.choice.name

    @property
    def options(self) -> dict[str, Any]:
        return self.choice.options | self.resolved | self.live_options

    @property
    def takes_files(self) -> bool:
        return self.choice.options.get("files") is not False

    def as_stored(self) -> Target:
        return msgspec.structs.replace(self, live_options={}, inline=False)

    def folder_in(self, run: RunFolder) -> Path:
        return run.path / "trackers" / self.name

    def is_saved(self, run: RunFolder) -> bool:
        return (self.folder_in(run) / "target.json").exists()

    def save(self, run: RunFolder) -> None:
        options = {} if self.choice.notifies else plain_options(self.choice.options)
        choice = msgspec.structs.replace(self.choice, options=options)
        masked = msgspec.structs.replace(
            self.as_stored(), choice=choice, resolved=plain_options(self.resolved)
        )
        self.folder_in(run).mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder_in(run) / "target.json", msgspec.json.encode(masked))


def configure(
    choice: Choice,
    installed: Installed,
    folder: RunFolder,
    identity: Identity,
    attempt: int,
    warn: Callable[[str], None],
    inherited: dict[str, Any] | None = None,
) -> Target:
    """Ask a tracker where the run will go. Raises `SetupError`."""
    plugin = installed.get(choice.plugin)
    if getattr(plugin.cls, "notifies", False):
        choice = msgspec.structs.replace(choice, notifies=True)
        for value in choice.options.values():
            if isinstance(value, str) and "://" in value:
                remember(value)
    hooks = only_hook(plugin.instantiate(choice.options | (inherited or {})), "on_configure")
    run = RunInfo(identity, folder.path, {}, lambda message: warn(f"{choice.name}: {message}"))
    try:
        destination = hooks.call("on_configure", run=run, named=choice.named) or Destination(location="")
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"Cannot set up {choice.name}: {describe(error)}") from error
    inline = choice.inline or destination.inline
    live_options = dict(destination.live_options)
    if not inline:
        choice = msgspec.structs.replace(choice, options=_for_worker(choice.name, choice.options))
        live_options = _for_worker(choice.name, live_options)
    return Target(
        choice=choice,
        location=mask_location(os.fspath(destination.location)),
        resolved=(inherited or {}) | _for_worker(choice.name, destination.options),
        last_attempt=attempt,
        fingerprint=folder.fingerprint(),
        live_options=live_options,
        inline=inline,
    )


def _for_worker(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(msgspec.to_builtins(dict(options), enc_hook=os.fspath, str_keys=True))
    except TypeError:
        raise SetupError(
            f"The options of {name} go to another process, so they must be JSON values or paths. "
            'To pass an object, add "inline": True.'
        ) from None


def saved_targets(
    run: RunFolder, warn: Callable[[str], None], *, with_notifiers: bool = False
) -> list[Target]:
    """Return the run's stored targets. Notifiers are left out by default, having nothing to sync, verify or fetch."""
    targets = []
    for path in sorted(run.path.glob("trackers/*/target.json")):
        try:
            target = msgspec.json.decode(path.read_bytes(), type=Target)
            if target.name != path.parent.name or not _NAME.fullmatch(target.name):
                raise ValueError("it names another tracker")
            if with_notifiers or not target.choice.notifies:
                targets.append(target.as_stored())
        except (OSError, ValueError, msgspec.DecodeError) as error:
            warn(f"{path} cannot be read ({error}). Name the tracker again, with --to {path.parent.name}.")
    return targets


def unmasked(target: Target, file_options: Mapping[str, Mapping[str, Any]]) -> Target:
    """Fill in a stored target's masked secrets from this process's settings and variables."""
    local = file_options.get(target.name, {})

    def restored(options: dict[str, Any]) -> dict[str, Any]:
        pairs = ((key, _restore(value, local.get(key))) for key, value in options.items())
        return {key: value for key, value in pairs if value != MASK}

    choice = msgspec.structs.replace(target.choice, options=restored(target.choice.options))
    return msgspec.structs.replace(target, choice=choice, resolved=restored(target.resolved))


def _restore(stored: Any, local: Any) -> Any:
    if MASK not in str(stored):
        return stored
    if stored == MASK or not isinstance(stored, str):
        return MASK if local is None else local
    for candidate in (local, *os.environ.values()):
        if isinstance(candidate, str) and mask_location(candidate) == stored:
            return candidate
    # Without its password, a URI leaves the SDK to use its own credentials. A database still needs the user.
    return re.sub(rf"(https?://)[^/@]*{re.escape(MASK)}@", r"\1", stored).replace(f":{MASK}@", "@")
