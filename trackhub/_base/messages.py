"""Messages to the user. Nothing here raises, since a closed terminal must not end a training."""

from __future__ import annotations

import contextlib
import difflib
import sys
from collections.abc import Hashable, Iterable
from typing import IO

from trackhub._base.errors import TrackhubError
from trackhub._base.secrets import mask_text


def printable(text: str) -> str:
    """Escape control characters, so that a logged name cannot send commands to the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def encodable(text: str, encoding: str = "utf-8") -> str:
    """Return a plain `str`, with escapes for the characters that `encoding` cannot hold, such as lone surrogates."""
    return str.encode(text, encoding, "backslashreplace").decode(encoding)


def write_to(stream: IO[str], text: str) -> None:
    """Write and flush. A stream that is closed, missing or limited to ASCII is no error."""
    # RuntimeError: a signal handler has interrupted another write.
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
        stream.write(encodable(text, getattr(stream, "encoding", None) or "utf-8"))
        stream.flush()


def say(message: str, *, end: str = "\n") -> None:
    write_to(sys.stderr, f"trackhub: {printable(mask_text(message))}{end}")


def warn(message: str) -> None:
    # Not `warnings`: under `-W error`, that would turn a bad value into a dead job.
    import logging

    with contextlib.suppress(OSError, ValueError):
        logging.getLogger("trackhub").warning("trackhub: %s", printable(mask_text(message)))


class WarnOnce:
    """Shows each warning once. Those with the same `key` count as the same."""

    _MOST = 1000

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def __call__(self, message: str, key: Hashable = None) -> None:
        key = message if key is None else key
        if key not in self._seen and len(self._seen) < self._MOST:
            self._seen.add(key)
            warn(message)


def describe(error: BaseException) -> str:
    """Describe an exception in one line, with secrets masked."""
    text = " ".join(mask_text(str(error)).split())[:500]
    if isinstance(error, TrackhubError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or else all of them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(choices[:20]) + (", and more" if choices[20:] else "")
    return f"Choose from: {listed}." if choices else "There is none to choose from."
