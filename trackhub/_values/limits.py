"""How much one call may hold. A vocabulary or a dataset that slips into a config must not end the training."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from itertools import count, islice
from typing import Any

MOST_KEYS = 100_000
MOST_CHARACTERS = 10_000_000
LONGEST_NAME = 10_000
DEEPEST = 50
# A key that is left out gives back what it had used of the limits. This happens only a few times per call, or a call
# with many oversized values would take very long.
_MOST_REFUNDS = 3

TOO_DEEP = f"it is nested more than {DEEPEST} deep"
_TOO_MANY = f"a call takes up to {MOST_KEYS:,} keys and list items"
_TOO_LONG = f"a call takes up to {MOST_CHARACTERS:,} characters of text"

Warn = Callable[[str], None]


class TooLarge(Exception):
    """A single value exceeds a limit. Only that value's key is left out."""


class CallIsFull(TooLarge):
    """The values together exceed a limit. The top-level key that was being read is left out, with all below it."""


class Allowance:
    """Counts the keys and characters of one call against the limits. Sizes are checked before anything is copied."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._keys = self._characters = self._refunds = 0
        self.refusals = 0

    @property
    def used(self) -> tuple[int, int]:
        return self._keys, self._characters

    def items(self, values: Mapping[Any, Any], depth: int) -> list[tuple[Any, Any]]:
        """Count a dict's keys and return its items. With too many, a nested dict raises, and the top one is cut."""
        if depth or len(values) <= MOST_KEYS:
            self.take_keys(len(values), depth)
            return list(values.items())
        *items, (first_refused, _) = islice(values.items(), MOST_KEYS + 1)
        self._warn(
            f"{_short('', first_refused)} and the keys after it are left out: {_TOO_MANY}, "
            f"and this one has {len(values):,}."
        )
        self._keys = MOST_KEYS
        return items

    def take_keys(self, number: int, depth: int) -> None:
        if depth >= DEEPEST:
            raise TooLarge(TOO_DEEP)
        if number > MOST_KEYS:
            raise TooLarge(_TOO_MANY)
        if self._keys + number > MOST_KEYS:
            raise CallIsFull(_TOO_MANY)
        self._keys += number

    def take_name(self, prefix: str, key: Any) -> None:
        length = len(prefix) + (len(key) if isinstance(key, (str, bytes)) else 0)
        if length > LONGEST_NAME:
            raise TooLarge(f"a name has up to {LONGEST_NAME:,} characters")
        if prefix:  # Trackers repeat the prefix in each nested name, so it counts as text each time.
            self.take_text(length)

    def take_text(self, length: int) -> None:
        if length > MOST_CHARACTERS:
            raise TooLarge(_TOO_LONG)
        if self._characters + length > MOST_CHARACTERS:
            raise CallIsFull(_TOO_LONG)
        self._characters += length

    def refuse(
        self, prefix: str, key: Any, error: TooLarge, used_before: tuple[int, int], depth: int
    ) -> None:
        """Warn that a key is left out. If the whole call is full, raise again until the top-level key is reached."""
        if isinstance(error, CallIsFull):
            if depth:
                raise error
            self._refunds += 1
            if self._refunds <= _MOST_REFUNDS:
                self._keys, self._characters = used_before
        # Thousands of keys can be refused for the same reason, so warn of the first few only.
        self.refusals += 1
        if self.refusals <= 10:
            self._warn(
                f"{_short(prefix, key)} is left out: {error}. Save it to a file, and use log_artifact()."
            )


def spare_name(name: str, taken: Container[str], warn: Warn) -> str:
    """Return a free name, such as `loss_2`, for a value whose name is taken, and warn about the clash."""
    spare = next(each for number in count(2) if (each := f"{name}_{number}") not in taken)
    warn(f"Two values in one call have the name {name!r}, so one is logged as {spare!r}. Rename one of them.")
    return spare


def _short(prefix: str, key: Any) -> str:
    name = prefix + str(key[:200] if isinstance(key, (str, bytes)) else key)
    return repr(name if len(name) <= 100 else f"{name[:100]}...")
