"""Options that an adapter suggests for trackers, whether the user names those or they are discovered."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec

from trackhub._setup.targets import Choice

ByPlugin = Mapping[str, Mapping[str, Any]]
_suggested: ContextVar[ByPlugin | None] = ContextVar("tracker_defaults", default=None)


@contextlib.contextmanager
def tracker_defaults(options: ByPlugin) -> Iterator[None]:
    """Suggest options for the runs started in the block. They enable no tracker, and the user's own options win."""
    token = _suggested.set(options)
    try:
        yield
    finally:
        _suggested.reset(token)


def with_defaults(choice: Choice) -> Choice:
    defaults = (_suggested.get() or {}).get(choice.plugin, {})
    return msgspec.structs.replace(choice, options={**defaults, **choice.options})
