"""Finds out where an online run's rows end, from the same fields as the SDK's own resume."""

from __future__ import annotations

from typing import Any

from trackhub.plugin import RunInfo
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import LEDGER, OWN, RECEIPT
from trackhub_wandb._store.ledger import Labels, Receipt, StoredRun, decode_marks
from trackhub_wandb._store.online import OnlineStore, is_catching_up, try_look


def check_resumable(run: RunInfo, target: Target, store: OnlineStore, held: StoredRun) -> None:
    """The SDK adds its rows after those that the server shows, so it would overwrite any that show late."""
    if is_catching_up(run, held):
        raise ConnectionError(f"{target.location} does not show the run's earlier rows yet.")
    if held.ledger.started > run.started and held.ledger.status is None and store.state()[0] == "running":
        raise ConnectionError(f"A newer attempt is writing the W&B run {target.id}. Sync after it.")


def sdk_view(native: Any, *, whole_summary: bool = False) -> StoredRun:
    """What the SDK's run knows: the server's answer to its resume, and what it has been given since."""
    # Only the needed keys are read, since each is a request to wandb-core.
    keys = native.summary.keys() if whole_summary else (OWN, LEDGER, RECEIPT)
    summary = {key: native.summary.get(key) for key in keys}
    return StoredRun(
        last_row=decode_marks(summary.get(OWN)),
        next_step=Receipt.decode(summary.get(RECEIPT)).next_step,
        summary=summary,
        config=dict(native.config),
        labels=Labels(native.name, list(native.tags or ()), native.notes),
        exists=True,
    )


def after_resume(
    run: RunInfo, target: Target, store: OnlineStore, native: Any, before: StoredRun | None
) -> StoredRun:
    """Return what the run holds. `before` is the server's answer from just before the SDK asked, if it gave one."""
    if before and not (before.exists or native.resumed):
        return before
    if before and (held := try_look(run, target, store)):
        if held.next_step != before.next_step:
            raise ConnectionError("Rows from an earlier connection were still arriving.")
        return held
    # The SDK passes on the summary and not the last row. Nearly always, both have the same marks.
    held = before or (sdk_view(native, whole_summary=True) if native.resumed else StoredRun())
    check_resumable(run, target, store, held)
    return held
