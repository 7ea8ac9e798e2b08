"""Reads a run for `trackhub verify`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trackhub.plugin import NameMap, ReadBack, RunInfo, digest, flatten
from trackhub_wandb._destination import Target
from trackhub_wandb._format.fold import RunContents, run_files
from trackhub_wandb._format.names import (
    FILLED,
    OWN,
    REQUIREMENTS,
    RESERVED,
    STEP,
    media_file_name,
    repair_key,
)
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store.config import as_logged
from trackhub_wandb._store.ledger import Labels, StoredRun
from trackhub_wandb._store.offline import OfflineStore, has_file
from trackhub_wandb._store.online import OnlineStore, is_catching_up
from trackhub_wandb._store.server import QueryRefused
from trackhub_wandb._store.versions import Version

_T = TypeVar("_T")
_LIMITS = frozenset({"no-rewind"})
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # as a server may spell them


def read_back(run: RunInfo, target: Target) -> ReadBack | None:
    return _online(run, target) if target.mode == "online" else _offline(run, target)


def _online(run: RunInfo, target: Target) -> ReadBack | None:
    """What the server does not tell stays None, which `verify` reports as unchecked."""

    def unless_refused(ask: Callable[[], _T]) -> _T | None:
        try:
            return ask()
        except QueryRefused:
            return None

    store = OnlineStore(target, patient=True)
    held = unless_refused(store.look)
    if held is None or (is_catching_up(run, held) and not held.exists):
        return ReadBack(limits=_LIMITS)
    if not held.exists:
        return None
    series = latest_time = media = artifacts = versions = None
    if not is_catching_up(run, held) and (rows := unless_refused(lambda: _rows(run, store.history()))):
        series, latest_time, cells = rows
        missing = unless_refused(
            lambda: store.missing({cell["path"] for _, _, cell in cells if "path" in cell})
        )
        if missing is not None:
            media = [(name, step) for name, step, cell in cells if cell.get("path") not in missing]
    if (stored := unless_refused(lambda: store.versions(run))) is not None:
        # A version cannot change once W&B has committed it, so the digest in its metadata holds.
        artifacts, versions = _artifacts(run, stored, lambda version: version.own.get("digest"))
    state, _ = store.state()
    status = state and _status(state if state in ("finished", "failed", "killed") else "running", held)
    texts = unless_refused(store.console), unless_refused(lambda: store.text(REQUIREMENTS))
    return ReadBack(
        series=series,
        latest_time=latest_time,
        params=_params(held.config),
        status=None if target.joined else status or None,
        summary=_summary(run, held.summary),
        media=media,
        artifacts=artifacts,
        versions=versions,
        tables=unless_refused(lambda: _online_tables(run, store)),
        inputs=unless_refused(store.inputs),
        limits=_LIMITS,
        **_details(run, target, held, *texts),
    )


def _online_tables(run: RunInfo, store: OnlineStore) -> dict[str, str]:
    names = run.state.get("tables", ())
    return {name: hashlib.sha256(store.content(f"tables/{name}")).hexdigest() for name in names}


def _offline(run: RunInfo, target: Target) -> ReadBack | None:
    folder, wandb_id = Path(target.folder), str(target.id)
    if not (files := run_files(folder, wandb_id)):
        return None
    contents = RunContents()
    series, latest_time, cells = _rows(run, contents.rows(files))
    labels = Labels(contents.name, contents.tags, contents.notes)
    held = StoredRun(summary=contents.summary, config=contents.config, labels=labels)
    listings = [listing for file in files if (listing := file.with_name("files") / REQUIREMENTS).is_file()]
    requirements = listings[-1].read_text("utf-8", "replace") if listings else ""
    artifacts, versions = _artifacts(
        run,
        OfflineStore(folder, wandb_id).read_versions(),
        lambda each: digest(each.path) if each.path else None,
    )
    is_uploaded = all(file.with_suffix(".wandb.synced").exists() for file in files)
    return ReadBack(
        series=series,
        latest_time=latest_time,
        params=_params(held.config),
        status=None if target.joined else _status(contents.status or "running", held),
        summary=_summary(run, held.summary),
        media=[(name, step) for name, step, cell in cells if "path" not in cell or has_file(files, cell)],
        artifacts=artifacts,
        versions=versions,
        tables={path.name: digest(path) for file in files for path in file.parent.glob("files/tables/*.csv")},
        inputs=[(each["name"], each.get("digest")) for each in held.config.get(OWN, {}).get("inputs", ())],
        limits=_LIMITS if is_uploaded else _LIMITS | {"outbox"},
        **_details(run, target, held, contents.console, requirements),
    )


def _status(shown: Any, held: StoredRun) -> Any:
    """The SDK leaves a run whose delivery is interrupted as killed."""
    return "running" if shown == "killed" and held.ledger.status is None else shown


def _details(
    run: RunInfo, target: Target, held: StoredRun, console: str | None, requirements: str | None
) -> dict[str, Any]:
    """Return the error, axes, labels, console and packages. In a joined run, only the first two are trackhub's."""
    own, labels = held.config.get(OWN) or {}, held.labels
    ours = {"error": own.get("error") or "", "axes": json.loads(own.get("axes") or "{}")}
    if target.joined:
        return ours
    return ours | {
        # WANDB_NAME and WANDB_NOTES stand in for the run's own.
        "name": run.name if labels.name == target.name and "edit" not in run.state else labels.name,
        "tags": _labels.as_logged(run, target, labels.tags),
        "note": "" if labels.notes == target.notes and "note" not in run.state else labels.notes or "",
        "console": console,
        "packages": None if requirements is None else requirements.splitlines(),
    }


def _rows(
    run: RunInfo, rows: Iterable[Mapping[str, Any]]
) -> tuple[dict[str, list[tuple[int, float]]], float | None, list[tuple[str, int, Mapping[str, Any]]]]:
    """Return the series, the time of their latest point, and the name, step and cell of each rich value."""
    names = NameMap(run, repair_key)
    series: dict[str, list[tuple[int, float]]] = {}
    cells: list[tuple[str, int, Mapping[str, Any]]] = []
    latest_time = 0.0
    for row in rows:
        filled = json.loads(row.get(FILLED) or "[]")
        for key, value in row.items() if OWN in row else ():
            if key in RESERVED or key in filled:
                continue
            step = int(row[STEP])
            if isinstance(value, dict):
                # A chart is stored as the table "<name>_table", whose file has the chart's own name.
                chart = names.original(key.removesuffix("_table"))
                file = value.get("path", "").rpartition("/")[2]
                is_chart = file.startswith(f"{media_file_name(chart)}_{step}_")
                cells.append((chart if is_chart else names.original(key), step, value))
            elif isinstance(value, int | float) or value in _NOT_FINITE:
                point = (step, float(value) if isinstance(value, str) else value)
                series.setdefault(names.original(key), []).append(point)
                latest_time = max(latest_time, row.get("_timestamp", 0))
    return series, latest_time or None, cells


def _summary(run: RunInfo, summary: Mapping[str, Any]) -> dict[str, float | str]:
    names, logged = NameMap(run, repair_key), run.state.get("summary", {})
    return {
        names.original(key): float(value) if value in _NOT_FINITE and logged.get(key) != value else value
        for key, value in summary.items()
        if key not in RESERVED and isinstance(value, int | float | str)
    }


def _artifacts(
    run: RunInfo, held: Iterable[Version], digest_of: Callable[[Version], str | None]
) -> tuple[dict[tuple[str, str | None], str | None], dict[str, list[str | None]]]:
    """Return the digest of each artifact's newest version, and those of all its versions."""
    newest: dict[tuple[str, str | None], str | None] = {}
    versions: dict[str, dict[str, str | None]] = {}
    for version in sorted((each for each in held if each.own["run"] == run.id), key=lambda each: each.order):
        name, slot = version.own["name"], version.own["slot"]
        found = newest[name, slot] = digest_of(version)
        if slot is None:
            versions.setdefault(name, {})[version.id or version.own["key"]] = found
    return newest, {name: list(digests.values()) for name, digests in versions.items()}


def _params(config: Mapping[str, Any]) -> dict[str, Any]:
    params = flatten({key: value for key, value in config.items() if key not in (OWN, "_wandb")})
    return {key: as_logged(value) for key, value in params.items()}
