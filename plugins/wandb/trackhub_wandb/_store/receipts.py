"""Finds out whether the store holds all that a writer has sent."""

from __future__ import annotations

import os
import time
from dataclasses import asdict, replace
from typing import Any

import msgspec

from trackhub.plugin import Media, Row, RunInfo
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import EPOCH, LEDGER, RECEIPT, RESERVED, STEP
from trackhub_wandb._store import limits
from trackhub_wandb._store.ledger import Held, Mark, encode, furthest
from trackhub_wandb._store.outlet import Outlet

_encode = msgspec.json.Encoder().encode


class Receipts:
    """`newer_summary` is for a late attempt. W&B copies its rows into the summary, so each receipt puts that back."""

    def __init__(self, run: RunInfo, target: Target, held: Held, newer_summary: dict[str, Any]) -> None:
        self.ledger = replace(held.ledger, rows=held.rows, writer=run.started)
        self.rows = held.rows
        """The marks of all rows that the store held or has been sent."""
        self.is_due = False
        """Whether anything was sent after the last receipt."""
        self.confirmed = False
        self._target = target
        self._repeated = dict(held.last_row)
        self._newer_summary = {
            name: value
            for name, value in newer_summary.items()
            if name in (STEP, EPOCH) or name not in RESERVED
        }
        self._receipt = ""
        self._progress: object = None
        self._progress_at = time.monotonic()

    @property
    def has_all_rows(self) -> bool:
        return self.ledger.rows == self.rows

    def mark(self, record: Row | Media) -> str:
        """Note a row that is about to be sent, and return the marks that it must carry."""
        lane, position = record.id
        before = self.rows.get(lane)
        highest = before if before and before.step >= record.step else record
        self.rows[lane] = self._repeated[lane] = Mark(position, highest.step, highest.time)
        return _encode(self._repeated).decode()

    def wrote(self) -> None:
        if self.confirmed:
            self._progress_at = time.monotonic()
        self.is_due, self.confirmed = True, False

    def send(self, outlet: Outlet, *, with_ledger: bool = True) -> None:
        """Each row carries its own mark, so the ledger can be left out unless rows repeat other marks too."""
        update = dict(self._newer_summary)
        if with_ledger or len(self._repeated) > 1:
            update[LEDGER] = encode(asdict(self.ledger))
        update[RECEIPT] = self._receipt = os.urandom(6).hex()
        outlet.summary(update)
        if self.confirmed or self._target.mode != "online":
            self._progress_at = time.monotonic()
        self.is_due = self.confirmed = False

    def compare(self, held: Held, *, has_config: bool) -> bool:
        """Tell whether this is everything. Raise if the store has long stopped gaining."""
        self.ledger.rows = furthest(self.ledger.rows, held.rows)
        self._repeated = {
            lane: mark for lane, mark in self._repeated.items() if held.ledger.rows.get(lane) != mark
        }
        now, progress = time.monotonic(), (held.row_count, held.receipt, has_config)
        patience = limits.LAG if self._target.mode == "online" else limits.PATIENCE
        if self.has_all_rows and held.receipt == self._receipt and has_config:
            self.confirmed = True
        elif progress != self._progress:
            self._progress_at = now
        elif now - self._progress_at > patience:
            raise TimeoutError(f"{self._target.location} has stored nothing for {patience:.0f} s.")
        self._progress = progress
        return self.confirmed
