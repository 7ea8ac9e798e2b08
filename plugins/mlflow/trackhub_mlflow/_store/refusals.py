"""Telling a request that can never succeed from a 400 or 413 that will pass."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from trackhub_mlflow._store.errors import is_refusal

_Item = TypeVar("_Item")

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5)


def attempt(send: Callable[[], object]) -> Exception | None:
    """Return the error if the request is refused. Any other is raised."""
    try:
        send()
    except Exception as error:
        if not is_refusal(error):
            raise
        return error
    return None


class Refusals:
    """A refusal is final when it comes six times, while `probe`, a harmless request of the same kind, succeeds.

    If the probe fails too, its error is raised, and the request comes again like after any other fault.
    """

    def __init__(self, probe: Callable[[], object]) -> None:
        self._probe = probe
        self._is_patient = True

    def insist(self, send: Callable[[], object]) -> Exception | None:
        """Send a request that cannot be split, and return the error if it can never succeed."""
        error = attempt(send)
        for number, pause in enumerate(PAUSES):
            if error is None:
                return None
            if number == len(PAUSES) // 2:
                self._probe()
            if self._is_patient:
                time.sleep(pause)
            error = attempt(send)
        # A server that refuses one thing often refuses a thousand, and the pauses would add up to hours.
        self._is_patient = self._is_patient and error is None
        return error

    def split(
        self, items: Sequence[_Item], send: Callable[[Sequence[_Item]], object]
    ) -> list[tuple[_Item, Exception]]:
        """Send items in order, in as many requests as it takes. Return those that can never be sent."""
        if len(items) == 1:
            error = self.insist(lambda: send(items))
            return [(items[0], error)] if error else []
        if not items or attempt(lambda: send(items)) is None:
            return []
        half = len(items) // 2
        return self.split(items[:half], send) + self.split(items[half:], send)
