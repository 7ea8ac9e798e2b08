"""`trackhub edit` for an online run, which changes the run without opening it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trackhub.plugin import RunInfo, TrackerRun
from trackhub_wandb._destination import Target
from trackhub_wandb._store import labels
from trackhub_wandb._store.ledger import StoredRun
from trackhub_wandb._store.offline import mark_synced
from trackhub_wandb._store.online import OnlineStore, note_existence


def find(run: RunInfo, target: Target) -> tuple[OnlineStore, StoredRun]:
    store = OnlineStore(target, patient=True)
    note_existence(run, target, held := store.look())
    if not held.exists:
        raise ConnectionError(f"{target.location} does not show the run {target.id} yet.")
    return store, held


def edit(run: TrackerRun, target: Target, name: str, tags: Sequence[str], note: str | None) -> None:
    store, held = find(run, target)
    store.label(labels.edited(run, target, held.labels, name, tags, note))
    mark_synced(Path(target.folder), str(target.id), run)
