"""Which versions of an artifact a W&B run holds, and what that leaves to do for one that arrives."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.plugin import Artifact, RunInfo, digest
from trackhub_wandb._format.names import OWN, alias_name


class Version(NamedTuple):
    own: Mapping[str, Any]
    """What `describe` made. Format 1 has no digest or order, but a `mark`: position, step, attempt's start."""
    aliases: Iterable[str]
    id: str = ""
    """On the server."""
    path: Path | None = None
    """In an offline run's folder."""

    @property
    def rank(self) -> tuple[float, ...]:
        if "order" in self.own:
            return tuple(self.own["order"])
        position, step, started = self.own["mark"]
        return started, 0, step, position


def own_in(metadata: str | None) -> dict[str, Any]:
    own = (json.loads(metadata or "{}") or {}).get(OWN, {})
    # The key names a folder that is read and deleted.
    return dict(own) if isinstance(own, dict) and str(own.get("key", "")).isalnum() else {}


def describe(run: RunInfo, artifact: Artifact) -> dict[str, Any]:
    """Return what goes into the version's metadata. Its key is the same in every delivery and format."""
    series = f"{run.id}/{artifact.slot or ''}/{artifact.name if artifact.aliases else ''}"
    identity = f"{artifact.id.source} {series} {artifact.id.position}"
    return {
        "run": run.id,
        "name": artifact.name,
        "slot": artifact.slot,
        "step": artifact.step,
        "key": hashlib.sha256(identity.encode()).hexdigest()[:16],
        "order": list(artifact.order),
        "digest": digest(artifact.path),
    }


def to_store(artifact: Artifact, own: Mapping[str, Any], held: Iterable[Version]) -> Version | None:
    """Return the version to add, or None if the run holds it or has no use for it."""
    same = [each for each in held if all(each.own[field] == own[field] for field in ("run", "name", "slot"))]
    if any(each.own["key"] == own["key"] for each in same):
        return None
    as_format_1 = (artifact.order[0], 0, artifact.step, artifact.id.position)
    newer = [each for each in same if each.rank > (artifact.order if "order" in each.own else as_format_1)]
    taken = {alias for each in newer for alias in each.aliases}
    aliases = [alias for alias in map(alias_name, artifact.aliases) if alias not in taken]
    has_twin = any(each.own.get("digest") == own["digest"] and {*aliases} <= {*each.aliases} for each in same)
    if newer and (artifact.slot or has_twin):
        return None
    if any("order" not in each.own for each in newer):
        own = {**own, "order": list(as_format_1)}
    return Version(own, aliases)
