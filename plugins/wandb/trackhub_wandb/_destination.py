"""Decides where a run goes. This happens in the training process, so the SDK is never imported."""

from __future__ import annotations

import contextlib
import netrc
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import asdict, replace

from trackhub.plugin import AccessDenied, Destination, RunInfo, SetupError, safe_name, writable_folder
from trackhub_wandb._format.names import project_name

_HOSTED = "https://api.forge.coreweave.com"
_HOSTED_NAMES = ("api.forge.coreweave.com", "api.wandb.ai")
_MODES = {
    "online": "online",
    "run": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "disabled",
}

# WANDB_RUN_ID names one run, so the first run of this process that may use it keeps it.
_run_id_owners: dict[str, str] = {}
open_runs: dict[str, Any] = {}
"""The SDK's runs that trackhub has open in this process, by id. Before wandb 0.19.10, `wandb.run` can be one."""
capture_probes: list[Callable[[list[bool]], None]] = []
"""A probe appends to the list while the script's own W&B runs are being captured. trackhub must not join those."""


class Target(Struct, frozen=True, kw_only=True):
    """Everything that decides where a run goes. A target is stored, so new fields need defaults."""

    mode: str
    folder: str
    base_url: str
    project: str
    entity: str | None = None
    id: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = []
    job_type: str | None = None
    notes: str | None = None
    sweep: str | None = None
    joined: bool = False

    @property
    def location(self) -> str:
        if self.mode == "online":
            return "/".join(filter(None, [self.base_url, self.entity, self.project]))
        return self.folder if self.mode == "offline" else "disabled"

    def of(self, run: RunInfo) -> Target:
        """Fill in what the run itself says. A child has its parent's target, but is a run of its own."""
        if run.parent is None:
            own = replace(self, id=self.id or run.id, name=self.name or run.name)
            group = run.group or self.group
        else:
            root = run.parent
            while root.parent is not None:
                root = root.parent
            own = replace(self, id=run.id, name=run.name, sweep=None, joined=False)
            family = root.name if root.id in root.name else f"{root.name}-{root.id}"
            group = run.group or root.group or self.group or family
        return replace(own, group=_shortened(group, 128), job_type=_shortened(self.job_type, 64))


def _shortened(name: str | None, limit: int) -> str | None:
    """The server refuses a run whose group or job type is too long."""
    return safe_name(name, str, max_bytes=limit) if name and len(name) > limit else name


def destination(run: RunInfo, options: Mapping[str, Any], *, named: bool) -> Destination:
    open_run = getattr(sys.modules.get("wandb"), "run", None)
    captured: list[bool] = []
    for probe in capture_probes:
        probe(captured)
    if captured and open_run is not None:
        target = replace(_own(run, options, named), id=None, sweep=None)
    elif open_run is not None and not (open_run.disabled or run.parent or open_run.id in open_runs):
        target = _joined(open_run)
    else:
        target = _own(run, options, named)
    live = {"_join": True} if target.joined else {}
    return Destination(
        location=target.location, options={"_target": asdict(target)}, live_options=live, inline=target.joined
    )


def _joined(open_run: Any) -> Target:
    return Target(
        mode="offline" if open_run.offline else "online",
        folder=os.path.abspath(open_run.settings.wandb_dir),
        base_url=open_run.settings.base_url,
        project=open_run.project,
        entity=open_run.entity or None,
        id=open_run.id,
        name=open_run.name,
        group=open_run.group or None,
        joined=True,
    )


def _own(run: RunInfo, options: Mapping[str, Any], named: bool) -> Target:
    root = Path(options["dir"] or _variable("DIR") or ".").expanduser()
    folder = root / (".wandb" if (root / ".wandb").exists() else "wandb")
    saved = _saved_settings(folder)
    base_url = _server(options["base_url"] or _variable("BASE_URL") or saved.get("base_url") or _HOSTED)
    sweep = _variable("SWEEP_ID")

    asked = options["mode"] or _variable("MODE")
    if not asked:
        wants_server = named or options["base_url"] or _variable("BASE_URL") or sweep
        asked = saved.get("mode", "online") if wants_server else "offline"
    if (mode := _MODES.get(asked)) is None:
        raise SetupError(f"W&B's mode is {asked!r}. Use 'online', 'offline' or 'disabled'.")
    if mode == "online" and not _has_login(base_url, folder):
        mode = "offline"
        run.warn(
            f"You are not logged in to {base_url}, so the W&B run stays offline. To upload it later, run "
            f"`wandb login`, then `WANDB_MODE=online trackhub sync {run.id} --to wandb`."
        )
    if mode != "disabled":
        folder = writable_folder(
            folder, fix="Set WANDB_DIR, or the tracker's option `dir`, to another folder."
        )

    # A sweep's agent has already made the run, in the sweep's project.
    project = _variable("PROJECT") if sweep or "project" not in run.given else None
    project = options["project"] or project or run.project
    if project_name(project) != project:
        run.warn(f"W&B cannot take the project name {project!r}, so it is {project_name(project)!r} there.")
    wandb_id = _variable("RUN_ID") if sweep or "id" not in run.given else None
    if wandb_id and (run.parent or _run_id_owners.setdefault(wandb_id, run.id) != run.id):
        wandb_id = None
    if wandb_id and (set(wandb_id) & set(":;,#?/'") or wandb_id != wandb_id.strip()):
        raise SetupError(f"WANDB_RUN_ID is {wandb_id!r}. Use only letters, digits and _.- in it.")
    if _MODES[asked] == "offline" and _MODES.get(_variable("MODE") or "") == "online":
        run.warn(
            f"This run has the option mode={asked!r}, which outranks WANDB_MODE, so nothing is uploaded. "
            f"To upload it, run `{upload_command(os.path.abspath(folder), wandb_id or run.id)}`."
        )
    return Target(
        mode=mode,
        folder=os.path.abspath(folder),
        base_url=base_url,
        project=project_name(project),
        entity=options["entity"] or _variable("ENTITY") or saved.get("entity"),
        id=wandb_id,
        name=None if "name" in run.given else _variable("NAME"),
        group=_variable("RUN_GROUP"),
        tags=[tag for tag in (_variable("TAGS") or "").split(",") if tag],
        job_type=options["job_type"] or _variable("JOB_TYPE"),
        notes=options["notes"] or _variable("NOTES"),
        sweep=sweep if wandb_id else None,
    )


def upload_command(folder: str, wandb_id: str) -> str:
    # A run has a folder for each time that it was opened.
    return f"wandb sync {shlex.quote(folder)}/offline-run-*/{shlex.quote(f'run-{wandb_id}.wandb')}"


def _variable(name: str) -> str | None:
    return os.environ.get(f"WANDB_{name}") or None


def _saved_settings(folder: Path) -> dict[str, str]:
    """Read what `wandb login --host`, `wandb init` and `wandb offline` have saved."""
    parents = Path(_variable("CONFIG_DIR") or "~/.config/wandb").expanduser(), folder
    if not (paths := [each / "settings" for each in parents if os.path.exists(each / "settings")]):
        return {}
    import configparser

    parser = configparser.ConfigParser(interpolation=None)
    for path in paths:
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(path, encoding="utf-8")
    return dict(parser["default"]) if parser.has_section("default") else {}


def _server(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise SetupError(
            "W&B's base URL must look like https://host, with no user or password. "
            "Correct WANDB_BASE_URL or the option `base_url`, and put the key in WANDB_API_KEY."
        )
    return url.rstrip("/")


def api_key(base_url: str) -> str | None:
    """Return the key as it is now, or None where an identity token takes its place."""
    if _variable("IDENTITY_TOKEN_FILE"):
        return None
    if key := _stored_key(base_url, Path(_variable("DIR") or ".", "wandb")):
        return key
    raise AccessDenied(f"You are not logged in to {base_url}. Run `wandb login`, or set WANDB_API_KEY.")


def _has_login(base_url: str, folder: Path) -> bool:
    return bool(_variable("IDENTITY_TOKEN_FILE") or _stored_key(base_url, folder))


def _stored_key(base_url: str, folder: Path) -> str | None:
    keys = [_variable("API_KEY")]
    host = urlsplit(base_url).netloc
    with contextlib.suppress(OSError, UnicodeError, netrc.NetrcParseError):
        logins = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser())
        found = map(logins.authenticators, [host, *_HOSTED_NAMES] if host in _HOSTED_NAMES else [host])
        keys += [login[2] for login in found if login]
    return next(filter(None, keys), None) or _saved_settings(folder).get("api_key")
