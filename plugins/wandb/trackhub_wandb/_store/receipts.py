"""Finds out how much of what the SDK was given has reached the store, since `log()` promises nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import msgspec

from trackhub.plugin import Media, Row, TrackerRun
from trackhub_wandb._format.names import EPOCH, LEDGER, OWN, RECEIPT, RESERVED, STEP
from trackhub_wandb._store.config import Config
from trackhub_wandb._store.ledger import Mark, Marks, Receipt, StoredRun, encode, furthest

_MOST_OUTSTANDING = 20
_encode = msgspec.json.Encoder().encode


class _Outstanding(NamedTuple):
    """A moment of the delivery that is acknowledged once the store shows this much."""

    receipt: int
    config: int
    rows: Marks
    time: float
    acknowledge: Callable[[], None]


class Receipts:
    """For one opening of the SDK's run."""

    def __init__(
        self, run: TrackerRun, native: Any, held: StoredRun, config: Config, *, is_late: bool
    ) -> None:
        self.ledger = replace(held.ledger, rows=held.rows, writer=run.started)
        self.rows = held.rows
        """The marks of all rows that the store held or has been sent."""
        self.is_due = False
        """Whether anything was sent after the last receipt."""
        self.confirmed = False
        """Whether the store has been seen to hold everything."""
        self.last = Receipt(os.urandom(4).hex(), next_step=held.next_step)
        self.waiting_since = time.monotonic()
        """When the store last gained something, or last had it all."""
        self._run, self._native, self._config = run, native, config
        self._next_step = held.next_step
        self._repeated = {
            lane: mark for lane, mark in held.last_row.items() if held.ledger.rows.get(lane) != mark
        }
        self._outstanding: list[_Outstanding] = []
        self._progress: object = None
        # W&B copies a late attempt's rows into the summary, so each receipt puts the newer values back.
        self._newer_summary = {
            name: value
            for name, value in held.summary.items()
            if is_late and (name in (STEP, EPOCH) or name not in RESERVED)
        }

    def holds(self, record: Row | Media) -> bool:
        """Rich values are rows in W&B, so they share the mark of the scalars."""
        mark = self.rows.get(record.id.source)
        return mark is not None and record.id.position <= mark.position

    def log(self, record: Row | Media, row: dict[str, Any]) -> None:
        """Give the SDK the record's row, with the marks that it must carry."""
        lane, position = record.id
        before = self.rows.get(lane)
        highest = before if before and before.step >= record.step else record
        self.rows[lane] = self._repeated[lane] = Mark(position, highest.step, highest.time)
        row[OWN] = _encode(self._repeated).decode()
        self._native.log(row)
        self._next_step += 1

    def wrote(self) -> None:
        if self.confirmed:
            self.waiting_since = time.monotonic()
        self.is_due, self.confirmed = True, False

    def send(self, *, with_ledger: bool = True) -> None:
        """Each row carries its own mark, so the ledger can be left out unless rows repeat other marks too."""
        self.wrote()
        update = dict(self._newer_summary)
        if with_ledger or len(self._repeated) > 1:
            update[LEDGER] = encode(asdict(self.ledger))
        self.last = Receipt(self.last.opening, self.last.number + 1, self._next_step, round(time.time(), 3))
        update[RECEIPT] = self._run.state["receipt"] = encode(self.last)
        self._native.summary.update(update)
        self.is_due = False

    def await_last(self, spacing: float) -> None:
        """Have the delivery up to here acknowledged when it shows. Call it in `on_flush`, with no receipt due."""
        now, waiting = time.monotonic(), self._outstanding
        if waiting and (waiting[-1].receipt == self.last.number or now - waiting[-1].time < spacing):
            return
        del waiting[_MOST_OUTSTANDING - 1 :]
        acknowledge = self._run.acknowledge_later()
        waiting.append(_Outstanding(self.last.number, self._config.number, dict(self.rows), now, acknowledge))

    def compare(self, held: StoredRun) -> None:
        self.ledger.rows = stored = furthest(self.ledger.rows, held.rows)
        self._repeated = {
            lane: mark for lane, mark in self._repeated.items() if held.ledger.rows.get(lane) != mark
        }
        receipt = held.receipt.number if held.receipt.opening == self.last.opening else 0
        config = self._config.number_in(held)

        def shows(receipt_number: int, config_number: int, rows: Marks) -> bool:
            return receipt >= receipt_number and config >= config_number and furthest(stored, rows) == stored

        while self._outstanding and shows(*self._outstanding[0][:3]):
            self._outstanding.pop(0).acknowledge()
        self.confirmed = not self.is_due and shows(self.last.number, self._config.number, self.rows)
        if (stored, receipt, config) != self._progress:
            self._progress, self.waiting_since = (stored, receipt, config), time.monotonic()
