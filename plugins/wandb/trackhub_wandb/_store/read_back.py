"""Reads a run for `trackhub verify`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trackhub.plugin import NameMap, ReadBack, RunInfo, Status, digest, flatten
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import OWN, REQUIREMENTS, RESERVED, STEP, media_file_name, repair_key
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store.config import as_logged
from trackhub_wandb._store.ledger import Labels
from trackhub_wandb._store.offline import has_file, records, row_values, run_files, staged_versions, values
from trackhub_wandb._store.outlet import EXIT_CODES
from trackhub_wandb._store.versions import Version

_LIMITS = frozenset({"no-rewind"})
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # as a server may spell them


def read_back(run: RunInfo, target: Target) -> ReadBack | None:
    return _online(run, target) if target.mode == "online" else _offline(run, target)


def _online(run: RunInfo, target: Target) -> ReadBack | None:
    from trackhub_wandb._store.online import connect

    store = connect(run, target)
    if not (held := store.look()).exists:
        return None
    series, cells = _rows(run, store.history())
    missing = store.missing({cell["path"] for _, _, cell in cells if "path" in cell})
    # A version cannot change once W&B has committed it, so the digest in its metadata holds.
    artifacts, versions = _artifacts(run, store.versions(run), lambda version: version.own.get("digest"))
    return ReadBack(
        series=series,
        params=_params(held.config),
        status=None if target.joined else store.state if store.state in EXIT_CODES else "running",
        summary=_summary(run, store.summary()),
        media=[(name, step) for name, step, cell in cells if cell.get("path") not in missing],
        artifacts=artifacts,
        versions=versions,
        limits=_LIMITS,
        **_account(run, target, held.labels, held.config, store.console(), store.text(REQUIREMENTS)),
    )


def _offline(run: RunInfo, target: Target) -> ReadBack | None:
    if not (files := run_files(Path(target.folder), str(target.id))):
        return None
    statuses = {code: status for status, code in EXIT_CODES.items()}
    status: Status | None = None
    config: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    labels, console, requirements = Labels(None, [], None), [], ""
    for file in files:
        status = None
        if (listing := file.with_name("files") / REQUIREMENTS).is_file():
            requirements = listing.read_text("utf-8", "replace")
        for record in records([file]):
            match record.WhichOneof("record_type"):
                case "run" | "config":
                    config.update(values(record.run.config.update) | values(record.config.update))
                    if record.HasField("run"):
                        labels = Labels(record.run.display_name, list(record.run.tags), record.run.notes)
                case "history" | "summary":
                    summary.update(values(record.history.item) | values(record.summary.update))
                    for removed in record.summary.remove:
                        summary.pop(removed.key, None)
                case "exit" if not record.exit.not_complete:
                    status = statuses.get(record.exit.exit_code, "failed")
                case "output_raw" | "output_logger":
                    console.append(record.output_raw.line + record.output_logger.line)
    series, cells = _rows(run, (row_values(record.history.item) for record in records(files)))
    artifacts, versions = _artifacts(
        run, staged_versions(files), lambda each: digest(each.path) if each.path else None
    )
    return ReadBack(
        series=series,
        params=_params(config),
        status=None if target.joined else status or "running",
        summary=_summary(run, summary),
        media=[(name, step) for name, step, cell in cells if "path" not in cell or has_file(files, cell)],
        artifacts=artifacts,
        versions=versions,
        limits=_LIMITS,
        **_account(run, target, labels, config, "".join(console), requirements),
    )


def _account(
    run: RunInfo, target: Target, labels: Labels, config: Mapping[str, Any], console: str, requirements: str
) -> dict[str, Any]:
    """Return the fields that tell about the run. In a joined run, all but the traceback are the user's."""
    error = {"error": (config.get(OWN) or {}).get("error") or ""}
    if target.joined:
        return error
    return error | {
        # WANDB_NAME and WANDB_NOTES stand in for the run's own.
        "name": run.name if labels.name == target.name and "edit" not in run.state else labels.name,
        "tags": _labels.as_logged(run, target, labels.tags),
        "note": "" if labels.notes == target.notes and "note" not in run.state else labels.notes or "",
        "console": console,
        "packages": requirements.splitlines(),
    }


def _rows(
    run: RunInfo, rows: Iterable[Mapping[str, Any]]
) -> tuple[dict[str, list[tuple[int, float]]], list[tuple[str, int, Mapping[str, Any]]]]:
    """Return the series, and the name, step and cell of each rich value."""
    names = NameMap(run, repair_key)
    series: dict[str, list[tuple[int, float]]] = {}
    cells: list[tuple[str, int, Mapping[str, Any]]] = []
    for row in rows:
        for key, value in row.items() if OWN in row else ():
            if key in RESERVED:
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
    return series, cells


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
    for version in sorted((each for each in held if each.own["run"] == run.id), key=lambda each: each.rank):
        name, slot = version.own["name"], version.own["slot"]
        found = newest[name, slot] = digest_of(version)
        if slot is None:
            versions.setdefault(name, {})[version.id or version.own["key"]] = found
    return newest, {name: list(digests.values()) for name, digests in versions.items()}


def _params(config: Mapping[str, Any]) -> dict[str, Any]:
    params = flatten({key: value for key, value in config.items() if key not in (OWN, "_wandb")})
    return {key: as_logged(value) for key, value in params.items()}
