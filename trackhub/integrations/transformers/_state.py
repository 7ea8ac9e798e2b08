"""The run's state within the Trainer's own, which the Trainer can save at any moment and without notice."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


class LiveState(dict[str, Any]):
    """A dict that refreshes itself when it is saved. A `state_dict()` at every step would double the adapter's time.

    The Trainer's `ExportableState` is not used, since a resume would rebuild the callback without its run and options.
    """

    source: Callable[[], Mapping[str, Any] | None] | None = None

    def refresh(self) -> None:
        if self.source:
            self.update(self.source() or {})

    def items(self) -> Any:
        """`dataclasses.asdict()` and `json` both read a dict through this."""
        self.refresh()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)
