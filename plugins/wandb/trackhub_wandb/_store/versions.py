"""Which versions of an artifact a W&B run holds, and what that leaves to do for one that arrives."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.plugin import Artifact, RunInfo, digest, rank_version
from trackhub_wandb._format.names import OWN, alias_name


class Version(NamedTuple):
    own: Mapping[str, Any]
    """trackhub's own metadata, as `describe()` made it."""
    aliases: Iterable[str]
    id: str = ""
    """The id on the server."""
    path: Path | None = None
    """The copy in an offline run's folder."""

    @property
    def order(self) -> tuple[float, ...]:
        return tuple(self.own["order"])


def own_in(metadata: str | None) -> dict[str, Any]:
    own = (json.loads(metadata or "{}") or {}).get(OWN, {})
    # The key names a folder that is read and deleted.
    if not (isinstance(own, dict) and str(own.get("key", "")).isalnum()):
        return {}
    if "order" not in own:  # Format 1, which has no digest either.
        position, step, started = own["mark"]
        own["order"] = [started, 0, step, position]
    return own


def series_of(own: Mapping[str, Any]) -> str:
    """Versions compete only within one series."""
    return json.dumps([own["run"], own["name"], own["slot"]])


def key_of(run: RunInfo, artifact: Artifact) -> str:
    """The key is the same in every delivery and format."""
    series = f"{run.id}/{artifact.slot or ''}/{artifact.name if artifact.aliases else ''}"
    identity = f"{artifact.id.source} {series} {artifact.id.position}"
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def describe(run: RunInfo, artifact: Artifact) -> dict[str, Any]:
    """Return what goes into the version's metadata."""
    return {
        "run": run.id,
        "name": artifact.name,
        "slot": artifact.slot,
        "step": artifact.step,
        "key": key_of(run, artifact),
        "order": list(artifact.order),
        "digest": digest(artifact.path),
    }


def to_store(artifact: Artifact, own: Mapping[str, Any], series: Sequence[Version]) -> Version | None:
    """Return the version to add to its series, or None if the run holds it or has no use for it."""
    if any(each.own["key"] == own["key"] for each in series):
        return None
    as_logged = {alias_name(alias): alias for alias in artifact.aliases}
    rank = rank_version(
        artifact,
        [(each.order, [as_logged[name] for name in as_logged.keys() & each.aliases]) for each in series],
    )
    aliases = [alias_name(alias) for alias in rank.aliases]
    has_twin = any(
        each.own.get("digest") == own["digest"] and {*aliases} <= {*each.aliases} for each in series
    )
    return Version(own, aliases) if rank.is_newest or not (artifact.slot or has_twin) else None
