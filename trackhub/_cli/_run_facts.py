"""The parts of a run in words, for both the brief and the whole view of `trackhub show`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from rich.text import Text

from trackhub._base.errors import SetupError
from trackhub._cli._run_table import delivery_word, silence
from trackhub._cli._screen import Column, Screen, amount, counted, date, number
from trackhub._journal.folder import RunFolder
from trackhub._journal.freed import freed
from trackhub._maintenance.wanted import reference
from trackhub._reading.lineage import producers
from trackhub._reading.listing import ListedRun
from trackhub._reading.recorded_run import RecordedRun
from trackhub._reading.roles import RecordedRole, by_role
from trackhub._reading.series import Point

_LONGEST_VALUE = 300


def details_as_json(run: ListedRun) -> dict[str, Any]:
    found = run.outline.provenance(run.folder)
    return run.as_json() | {
        "environment": run.outline.identity.environment,
        "provenance": found and {"packages": found.packages, "dirty": found.dirty, "diff": found.diff},
        "roles": {
            name: {"statuses": each.statuses, "errors": each.errors} for name, each in roles(run).items()
        },
        "inputs": inputs(run),
        "artifacts": files(run),
        "media": media(run),
        "alerts": [{"text": each.text, "step": each.step, "time": each.time} for each in run.outline.alerts],
    }


def facts(run: ListedRun) -> dict[str, str]:
    outline, identity = run.outline, run.outline.identity
    minutes, seconds = divmod(round(max(outline.last_time - identity.created, 0)), 60)
    provenance = outline.provenance(run.folder)
    is_dirty = bool(provenance and provenance.dirty)
    found = {
        "id": identity.id,
        "status": outline.status,
        "silent for": silence(run),
        "project": identity.project,
        "group": identity.group,
        "tags": ", ".join(identity.tags),
        "parent": identity.parent and _name_of(run, identity.parent.id, identity.parent.name),
        "forked from": _origin(run),
        "started": date(identity.created),
        "elapsed": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        "step": f"{outline.step:,}",
        "resumed at": ", ".join(f"{max(step, 0):,}" for step in outline.rewinds),
        "commit": identity.environment.get("git_commit", "")[:12] + " (dirty)" * is_dirty,
        "note": outline.note,
    }
    return {key: fact or "" for key, fact in found.items()}


def roles(run: ListedRun) -> dict[str, RecordedRole]:
    return by_role(run.folder, run.outline.joiners.values())


def joined(run: ListedRun) -> list[str]:
    """Describe each role, as in "actor (7 running, 1 failed)"."""
    counts = {name: Counter(role.statuses) for name, role in roles(run).items()}
    return [
        f"{name} ({', '.join(f'{n} {word}' for word, n in each.items())})" for name, each in counts.items()
    ]


def alerts(run: ListedRun) -> list[str]:
    return [
        f"{date(each.time)}, step {each.step:,}: {' '.join(each.text.split())}" for each in run.outline.alerts
    ]


def _origin(run: ListedRun) -> str | None:
    if not run.outline.forked_from:
        return None
    id, step = run.outline.forked_from
    name = _name_of(run, id, id)
    return f"{id if name == id else f'{name} ({id})'} at step {step:,}"


def _name_of(run: ListedRun, id: str, otherwise: str) -> str:
    """Return the current name of the run `id` in the same folder, or `otherwise` if it cannot be read."""
    try:
        return RunFolder(run.folder.path.with_name(id)).newest()[1].name
    except (SetupError, OSError, ValueError):
        return otherwise


def params(run: ListedRun) -> dict[str, str]:
    return {key: _written(value) for key, value in run.params.items()}


def shortened(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"{value[:60]}... ({len(value):,} characters)"


def _written(value: Any) -> str:
    """Format a param. Text is quoted where it could pass for another value, so that "1" differs from 1."""
    if isinstance(value, str) and value.strip() == value and value not in ("", "-"):
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value, ensure_ascii=False, default=str)


def summary(run: ListedRun) -> dict[str, str]:
    return {key: number(value) for key, value in run.outline.so_far.summary.items()}


def series_columns(screen: Screen, run: ListedRun, names: Sequence[str]) -> list[Column]:
    sketches = [run.outline.sketches[name] for name in names]
    columns = [
        screen.column("", names, least=12),
        screen.column("points", [f"{each.count:,}" for each in sketches], right=True),
        screen.column("last", [number(each.last[1]) for each in sketches], right=True),
        screen.column("min (step)", [_with_step(each.lowest) for each in sketches], right=True),
        screen.column("max (step)", [_with_step(each.highest) for each in sketches], right=True),
    ]
    if any(each.not_finite for each in sketches):
        counts = [f"{each.not_finite:,}" if each.not_finite else "" for each in sketches]
        columns.append(screen.column("NaN/inf", counts, right=True))
    return columns


def _with_step(point: Point | None) -> str:
    return f"{number(point[1])} ({point[0]:,})" if point else ""


def files(run: ListedRun) -> list[dict[str, Any]]:
    cleaned, found = freed(run.folder), []
    artifacts = RecordedRun(run.folder, run.outline).artifacts
    for logged, artifact in zip(run.outline.files.values(), artifacts, strict=True):
        here = artifact.path.exists()
        found.append({
            **{key: getattr(artifact, key) for key in ("name", "type", "slot", "aliases", "step", "metadata")},
            "size": logged.file.size,
            "path": str(artifact.path) if here else None,
            "cleaned": not here and logged.file.token in cleaned,
        })  # fmt: skip
    return found


def inputs(run: ListedRun) -> list[dict[str, Any]]:
    """List the run's inputs, each with the run that logged those bytes, if that run is in the same folder."""
    origins = {
        digest: {"id": other.identity.id, "name": other.identity.name, "artifact": reference(logged)}
        for digest, (other, logged) in producers(run.folder, run.outline).items()
    }
    return [
        {**msgspec.to_builtins(each), "logged_by": origins.get(each.digest or "")}
        for each in run.outline.inputs
    ]


def described(input: dict[str, Any]) -> str:
    origin = input["logged_by"]
    words = [input["type"], (input["digest"] or "")[:12]]
    words += [f"{origin['artifact']} of {origin['name']} {origin['id']}"] if origin else []
    return ", ".join(filter(None, words))


def media(run: ListedRun) -> list[dict[str, Any]]:
    """One entry for each name of rich values."""
    found: dict[str, dict[str, Any]] = {}
    for logged in run.outline.media:
        entry = found.setdefault(logged.name, {"name": logged.name, "kind": logged.kind, "steps": []})
        entry["steps"].append(logged.step)
    return list(found.values())


def tracker_lines(screen: Screen, run: ListedRun) -> list[Text]:
    if not run.trackers:
        return [screen.text(f"None. To choose one: trackhub sync {run.folder.path.name} --to TRACKER")]
    lines, width = [], max(map(len, run.trackers))
    for name, state in run.trackers.items():
        notes = [f"{amount(state.pending_bytes)} behind"] if state.pending_bytes else []
        notes += [f"{counted(state.pending_uploads, 'upload')} pending"] if state.pending_uploads else []
        notes += [state.error] if state.error else []
        notes += [f"{counted(state.rejected, 'record')} set aside"] if state.rejected else []
        rest = (f" ({', '.join(notes)})" if notes else "") + (f"  {state.link}" if state.link else "")
        word = screen.state(delivery_word(run, state))
        lines.append(Text.assemble(f"{name:{width}}  ", word, screen.text(rest)))
    return lines
