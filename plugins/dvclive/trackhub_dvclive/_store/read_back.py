"""What a run's folder holds, for `trackhub verify`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from trackhub.plugin import ReadBack, digest, flatten
from trackhub_dvclive._format.params import read_params
from trackhub_dvclive._store import about, ledger, media, series


def read_back(folder: Path) -> ReadBack | None:
    contents = ledger.read(folder)
    if contents is None:
        return None
    points: dict[str, list[tuple[int, float]]] = {}
    latest = 0
    for name, each in contents["series"].items():
        for milliseconds, step, value in series.read(series.tsv(folder, each)):
            points.setdefault(name, []).append((step, value))
            latest = max(latest, milliseconds)
    digests: dict[tuple[str, str | None], list[str | None]] = {}
    for version in contents["artifacts"]:
        path = folder / version["path"]
        digests.setdefault((version["name"], version["slot"]), []).append(
            digest(path) if path.exists() else None
        )
    return ReadBack(
        series=points,
        latest_time=latest / 1000 or None,
        params=flatten(read_params(folder / "params.yaml")),
        status=contents["run"].get("status"),
        summary=_summary(folder, contents),
        media=[
            (name, step)
            for name, each in contents["media"].items()
            for step in media.whole_steps(folder, each)
        ],
        artifacts={key: each[-1] for key, each in digests.items() if each[-1]},
        versions={name: list(filter(None, each)) for (name, slot), each in digests.items() if not slot},
        axes=contents.get("axes", {}),
        tables={path.name: digest(path) for path in folder.glob("tables/*.csv")},
        limits=frozenset({"no-old-files", "no-old-models"}),
        name=contents["run"].get("name"),
        tags=contents["run"].get("tags", ()),
        inputs=[(each["name"], each["digest"]) for each in contents.get("inputs", ())],
        **about.read_back(folder),
    )


def _summary(folder: Path, contents: ledger.Contents) -> dict[str, Any]:
    try:
        metrics = flatten(json.loads((folder / "metrics.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}
    keys = {name: series.summary_key(contents, name) for name in contents["summary"]}
    return {name: metrics[key] for name, key in keys.items() if key in metrics}
