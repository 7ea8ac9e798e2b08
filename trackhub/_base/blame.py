"""Marking the exceptions that must reach the trainer. An adapter's guard turns any other into a warning."""

from __future__ import annotations

from types import TracebackType
from typing import TypeVar

from trackhub._base.errors import TrackhubError

_MARK = "_trackhub_is_for_trainer"
_E = TypeVar("_E", bound=BaseException)


def for_trainer(error: _E) -> _E:
    """Mark `error` as the user's or the framework's own, so that no adapter's guard catches it."""
    vars(error)[_MARK] = True  # Not `setattr`, which a frozen dataclass refuses.
    return error


def is_for_trainer(error: BaseException) -> bool:
    return isinstance(error, TrackhubError) or not isinstance(error, Exception) or _MARK in vars(error)


class _Unguarded:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            for_trainer(error)


unguarded = _Unguarded()
"""Any exception that is raised in `with unguarded:` is marked with `for_trainer()`."""
