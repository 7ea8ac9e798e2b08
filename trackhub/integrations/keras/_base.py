"""Importing Keras, and finding the `CallbackList` that calls a callback, which Keras does not pass to it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs

with needs("trackhub.integrations.keras", "keras"):
    import keras

__all__ = ["KERAS", "calling_lists", "keras"]

KERAS = Framework("keras", keras, oldest="3.6", below="4")


def calling_lists(callback: Any) -> Iterator[Any]:
    """Yield each `CallbackList` that holds `callback` and has a method running in this thread, the nearest first."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.callbacks.CallbackList) and callback in getattr(
                owner, "callbacks", ()
            ):
                yield owner
        frame = frame.f_back
