"""Masking secrets before they reach a journal or a message.

A program can print a secret in any layout, so the mask works by value: what was recognised once in a variable, a
param or a flag is remembered for the life of the process, and masked wherever it appears.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from trackhub._base.secret_layouts import secret_spans
from trackhub._base.secret_names import Secrecy, is_secret, secrecy

MASK = "***"
# A shorter value would be found all over ordinary text.
_SHORTEST_REMEMBERED = 6


class _KnownSecrets:
    def __init__(self) -> None:
        self._values: set[str] = set()
        self.longest_first: list[str] = []
        self._watched_variables: list[Any] = []
        self._last_signature: tuple[Any, ...] = ()

    def add(self, secret: str) -> None:
        lines = {line.strip() for line in secret.splitlines()}
        spellings = {
            spelling
            for line in lines
            if len(line) >= _SHORTEST_REMEMBERED
            for spelling in (
                line,
                repr(line)[1:-1],
                json.dumps(line)[1:-1],
                quote(line, "", errors="replace"),
            )
        }
        if not spellings <= self._values:
            self._values |= spellings
            self.longest_first = sorted(self._values, key=len, reverse=True)

    def values(self) -> list[str]:
        # `os.environ` decodes each entry that it is asked for, which takes 100 times as long.
        variables = getattr(os.environ, "_data", None) or dict(os.environ)
        if self._signature(variables) != self._last_signature:
            self._read(variables.copy())
        return self.longest_first

    def _signature(self, variables: dict[Any, Any]) -> tuple[Any, ...]:
        """Return a cheap value that changes when a secret variable changes, or any variable is added."""
        try:
            return (
                len(variables),
                next(reversed(variables), None),
                *map(variables.get, self._watched_variables),
            )
        except RuntimeError:  # Another thread is adding a variable.
            return ()

    def _read(self, variables: dict[Any, Any]) -> None:
        for name, value in variables.items():
            mask_named(os.fsdecode(name), os.fsdecode(value))
        mask_arguments(sys.orig_argv)
        self._watched_variables = [
            name for name in variables if secrecy(os.fsdecode(name)) is not Secrecy.NONE
        ]
        self._last_signature = self._signature(variables)


_known = _KnownSecrets()


def remember(secret: str) -> None:
    _known.add(secret)


def mask_text(text: str) -> str:
    """Mask the remembered secrets, and those that can be recognised in the text itself."""
    return mask_location(mask_known(text))


def mask_known(text: str) -> str:
    for value in _known.values():
        if value in text:
            text = _masked_value(value, text)
    return text


def mask_location(text: str) -> str:
    """Mask only the secrets that can be recognised in the text itself, and not the remembered ones.

    Use this for a path or URI that must still work later. A remembered password such as "postgres" may be part of it.
    """
    if not (spans := secret_spans(text)):
        return text
    pieces: list[str] = []
    position = 0
    for start, end in spans:
        if start >= position:
            pieces += text[position:start], MASK
        position = max(position, end)
    return "".join(pieces) + text[position:]


def mask_named(name: str, value: str) -> str:
    """Mask the value of a param, flag or variable, and remember the secrets in it."""
    if is_secret(name, value):
        remember(value)
        return MASK
    for start, end in secret_spans(value):
        remember(value[start:end])
    return mask_location(value)


def mask_arguments(arguments: Iterable[str]) -> list[str]:
    """Mask the values of secret flags in a command, and remember them."""
    masked, flag = [], ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and not is_secret(flag, argument) and is_secret(name, value):
            masked.append(f"{name}={mask_named(name, value)}")
        else:
            masked.append(mask_named("" if argument.startswith("--") else flag, argument))
        flag = argument if argument.startswith("-") and not equals else ""
    return masked


def mask_unfinished(line: str) -> str:
    """Mask as `mask_text` does, and also mask the start of a known secret whose rest has yet to be written."""
    line = mask_text(line)
    for value in _known.longest_first:  # `mask_text` has just brought these up to date.
        start = line.find(value[:4], -len(value))
        while start >= 0 and not value.startswith(line[start:]):
            start = line.find(value[:4], start + 1)
        if start >= 0:
            return line[:start] + MASK
    return line


def _masked_value(value: str, text: str) -> str:
    # Match whole words and numbers only: the password "postgres" must not mask "postgresql", nor "123456" "0.123456".
    if value.isdigit():
        return re.sub(rf"(?<![\d.]){value}(?!\.?\d)", MASK, text)
    if value.isalpha() and len(value) < 12:
        return re.sub(rf"(?:(?<![^\W\d_])|(?<=\\n)){value}(?![^\W\d_])", MASK, text)
    return text.replace(value, MASK)
