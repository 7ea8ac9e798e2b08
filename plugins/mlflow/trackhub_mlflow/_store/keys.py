"""The keys of a run's metrics, params and tags.

Under `plain_names=True`, a plain key goes to the first name that asks for it. That depends on order, so each
claim is noted in the run's ledger.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from trackhub.plugin import NameMap, RunInfo, safe_name
from trackhub_mlflow._format import tags
from trackhub_mlflow._format.names import RESERVED, short_hash

Kind = Literal["series", "summary", "param", "tag"]

# A summary value is a metric or a tag.
_RIVALS: dict[Kind, tuple[Kind, ...]] = {
    "series": ("series", "summary"),
    "summary": ("series", "summary", "tag"),
    "param": ("param",),
    "tag": ("summary",),
}


def claimed(notes: Mapping[str, Any]) -> dict[tuple[Kind, str], str]:
    """Return the name for each kind and key."""
    claims = tags.section(notes, tags.CLAIM).values()
    return {(kind, key): name for kind, key, name in claims}


class Claims:
    """Which name has which plain key. An earlier attempt's claims always hold, so that no series is split."""

    def __init__(
        self, notes: Mapping[str, Any], note: Callable[[Mapping[str, Any]], None], *, are_wanted: bool
    ) -> None:
        self.are_wanted = are_wanted
        self.used: dict[Kind, set[str]] = {kind: set() for kind in _RIVALS}
        self.names = claimed(notes)
        self.keys = {(kind, name): key for (kind, key), name in self.names.items()}
        self._note = note

    def is_taken(self, kind: Kind, key: str) -> bool:
        return any((rival, key) in self.names for rival in _RIVALS[kind])

    def take(self, kind: Kind, key: str, name: str) -> bool:
        if self.is_taken(kind, key) or any(key in self.used[rival] for rival in _RIVALS[kind]):
            return False
        self._note({tags.CLAIM + short_hash([kind, key]): [kind, key, name]})
        self.names[kind, key], self.keys[kind, name] = name, key
        return True


class Keys:
    """Legal keys for one kind of name."""

    def __init__(
        self,
        run: RunInfo,
        kind: Kind,
        claims: Claims,
        repair: Callable[[str], str],
        *,
        length: int,
        prefix: str = "",
        reserved: tuple[str, ...] = (),
        files: Iterable[str] | None = None,
    ) -> None:
        """`files` are the keys in use in a file store, where `time` and `time/load` would clash."""
        self._kind = kind
        self._claims = claims
        self._repair_key = repair
        self._prefix = prefix
        self._reserved = reserved
        self._files = None if files is None else set(files)
        self._room = length - len(prefix)
        self._map = NameMap(run, self._repair, max_bytes=self._room)
        self._keys: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._keys:
            key = (
                self._claims.keys.get((self._kind, name))
                or self._plain(name)
                or self._prefix + self._map(name)
            )
            self._keys[name] = key
            self._claims.used[self._kind].add(key)
            if self._files is not None:
                self._files.add(key)
        return self._keys[name]

    def _plain(self, name: str) -> str | None:
        if not self._claims.are_wanted or self._kind == "tag" or len(name.encode()) > self._room:
            return None
        key = re.sub(r"[^\w .\-:/]", "", name)
        if self._repair_key(key) != key:
            key = key.replace(":", "")
        is_legal = self._repair_key(key) == key and not (key.startswith(RESERVED) or self._clashes(key))
        usual = self._prefix + safe_name(name, self._repair, max_bytes=self._room)
        if not is_legal or key == self._prefix + name or usual in self._claims.used[self._kind]:
            return None
        return key if self._claims.take(self._kind, key, name) else None

    def _repair(self, name: str) -> str:
        key = self._repair_key(name)
        is_taken = key == name and self._claims.is_taken(self._kind, self._prefix + key)
        if is_taken or key.startswith(self._reserved) or self._clashes(self._prefix + key):
            return "_" + key.replace("/", "_")
        return key

    def _clashes(self, key: str) -> bool:
        return any(key.startswith(f"{used}/") or used.startswith(f"{key}/") for used in self._files or ())
