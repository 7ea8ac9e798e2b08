"""A run's name, tags and notes. `run.state` remembers edits, since a run that is opened again has its first labels."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from trackhub.plugin import RunInfo, TrackerRun
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import tag_name
from trackhub_wandb._store.ledger import Labels

_REWOUND = re.compile(r"rewound-to--?\d+")


def at_opening(run: TrackerRun, target: Target, held: Labels, *, keep_held: bool) -> Labels:
    name, tags = target.name, run.tags
    if edit := run.state.get("edit"):
        name, tags = (edit["name"], edit["tags"]) if edit["attempt"] >= run.started else (run.name, run.tags)
    if run.edit_only:
        return held
    run.state["tags"] = _distinct([*run.state.get("tags", ()), *tags])
    return Labels(
        held.name or name if keep_held else name,
        _distinct([*held.tags, *tags, *target.tags]),
        run.state.get("note", target.notes or held.notes),
    )


def edited(
    run: RunInfo, target: Target, before: Labels, name: str, tags: Sequence[str], note: str | None
) -> Labels:
    """Tags from elsewhere, such as W&B's page, stay. Where the state does not say which are the run's, all are."""
    own = run.state.get("tags", [tag for tag in before.tags if not _REWOUND.fullmatch(tag)])
    kept = [tag for tag in before.tags if tag not in own]
    run.state["tags"] = _distinct(tags)
    run.state["edit"] = {"attempt": run.started, "name": name, "tags": list(tags)}
    if note is not None:
        run.state["note"] = note
    return Labels(name, _distinct([*tags, *target.tags, *kept]), before.notes if note is None else note)


def rewound(labels: Labels, step: int) -> Labels:
    return labels._replace(tags=_distinct([*labels.tags, f"rewound-to-{step}"]))


def as_logged(run: RunInfo, target: Target, stored: Iterable[str]) -> list[str]:
    """Return the tags without those that the plugin has added."""
    originals = {tag_name(tag): tag for tag in [*run.tags, *run.state.get("edit", {}).get("tags", ())]}
    added = set(_distinct(target.tags))
    return [
        originals.get(tag, tag)
        for tag in stored
        if tag in originals or not (tag in added or _REWOUND.fullmatch(tag))
    ]


def _distinct(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(tag_name, tags)))
