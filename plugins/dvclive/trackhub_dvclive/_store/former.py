"""Folders of format 1. No other module knows how they differ."""

from __future__ import annotations

import math

from trackhub.plugin import Artifact
from trackhub_dvclive._store import series
from trackhub_dvclive._store.ledger import Ledger, Version


def defuse_headers(ledger: Ledger) -> None:
    """Format 1 has a series' bare name in its header, where a spreadsheet may take it for a formula."""
    for each in ledger.contents["series"].values():
        name = each["stored"].rpartition("/")[2]
        if series.column(name) != name and (path := series.tsv(ledger.folder, each)).exists():
            header = series.header(each).encode()
            with path.open("r+b") as file:
                if len(file.readline()) == len(header):
                    file.seek(0)
                    file.write(header)


def is_same(version: Version, artifact: Artifact) -> bool:
    """Format 1 knows a version by its time, and not by the source of its record."""
    started, time, position = version["order"]
    if "source" in version:
        return artifact.id == (version["source"], position)
    return (artifact.order[0], artifact.time, artifact.id.position) == (started, time, position)


def order(version: Version, artifact: Artifact) -> tuple[float, float]:
    """Return a stored version's order, as it compares with that of `artifact`.

    Format 1 did not number the versions of an attempt, so no conversion can give them their `Artifact.order`.
    Those that followed in such an attempt get other numbers when its delivery starts over.
    """
    started, number, position = version["order"]
    if artifact.id.source == version.get("source"):
        is_older = position < artifact.id.position
    elif "source" in version:
        return started, number
    else:
        step = version["metadata"].get("step")
        is_behind = isinstance(step, int) and step < artifact.step
        is_older = (is_behind if artifact.slot else position < artifact.id.position) or number < artifact.time
    return started, -math.inf if is_older else math.inf
