"""Telling a request that can never succeed from a 400 or 413 that will pass."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from trackhub_mlflow._store.errors import is_refusal

_Item = TypeVar("_Item")

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5)
REFUSALS_WHEN_FULL = 3
"""A store that refuses this many ordinary items in a row has reached a quota, and is not asked for the rest."""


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
        self,
        requests: Iterable[Sequence[_Item]],
        send: Callable[[Sequence[_Item]], object],
        *,
        is_ordinary: Callable[[_Item], bool] = lambda item: False,
    ) -> list[tuple[_Item, Exception]]:
        """Send the requests in order, and halve each that is refused. Return the items that can never be sent.

        `is_ordinary` tells whether the store could have nothing against the item itself.
        """
        refused: list[tuple[_Item, Exception]] = []
        waiting, in_a_row = [items for items in requests if items][::-1], 0
        while waiting:
            items = waiting.pop()
            request = functools.partial(send, items)
            error = attempt(request) if len(items) > 1 else self.insist(request)
            if error is None:
                in_a_row = 0
            elif len(items) > 1:
                waiting += [items[len(items) // 2 :], items[: len(items) // 2]]
            else:
                refused.append((items[0], error))
                in_a_row += is_ordinary(items[0])
                if in_a_row == REFUSALS_WHEN_FULL:
                    return refused + [(item, error) for rest in reversed(waiting) for item in rest]
        return refused
