"""A run's config, which W&B stores apart from its rows."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from trackhub.plugin import Attempts, Input, TrackerRun, flatten
from trackhub_wandb._format.names import OWN
from trackhub_wandb._store.ledger import StoredRun, encode

# The SDK takes such a string as an order to fetch that artifact, and raises offline.
_ARTIFACT_LINK = "wandb-artifact://"


class Config:
    def __init__(self, run: TrackerRun, native: Any, held: StoredRun, attempts: Attempts) -> None:
        self._native = native
        self._attempts = attempts
        self._params = {key: value for key, value in held.config.items() if key not in (OWN, "_wandb")}
        self._own: dict[str, Any] = dict(held.config.get(OWN) or {})
        facts = {"id": run.id, "parent": run.parent and run.parent.id, "environment": dict(run.environment)}
        if held.ledger.started != run.started and not (attempts.is_late or run.edit_only):
            self._own.pop("error", None)  # An earlier attempt's traceback stays in the Logs tab.
        self._own = facts | self._own if attempts.is_late or run.edit_only else self._own | facts
        self._opening = os.urandom(4).hex()
        self.number = 0
        """How many changes this opening has sent."""

    def number_in(self, held: StoredRun) -> int:
        """Return how many of this opening's changes the store shows."""
        opening, _, number = str((held.config.get(OWN) or {}).get("receipt")).partition(" ")
        return int(number) if opening == self._opening else 0

    def send(self, keys: Iterable[str] | None = ()) -> None:
        """Send the given params, or all, with a receipt that covers every change so far, to the labels too."""
        self.number += 1
        self._own = self._own | {"receipt": f"{self._opening} {self.number}"}
        params = self._params if keys is None else {key: self._params[key] for key in keys}
        self._native.config.update({**params, OWN: self._own}, allow_val_change=True)

    def note(self, **facts: Any) -> None:
        """Add to what trackhub says of the run. A late attempt only fills gaps."""
        before, known = self._own, {key: fact for key, fact in facts.items() if fact is not None}
        self._own = known | before if self._attempts.is_late else before | known
        # The SDK holds a change back for seconds, and with it the acknowledgement.
        if self._own != before:
            self.send()

    def add_input(self, input: Input) -> None:
        """Offline, this is the input's only trace, since the SDK's `use_artifact()` needs a server."""
        held = self._own.get("inputs", [])
        if not any((each["name"], each.get("digest")) == (input.name, input.digest) for each in held):
            entry = {"name": input.name, "type": input.type, "uri": input.uri, "digest": input.digest}
            self._own = self._own | {"inputs": [*held, _storable(entry)]}
            self.send()

    def add(self, params: Mapping[str, Any]) -> None:
        """Keep the newest value of each param in its place, and the others under `earlier`."""
        new = {
            f"{key}_" if key in (OWN, "_wandb") else key: _storable(value) for key, value in params.items()
        }
        merged = self._attempts.merge(self._params, new)
        now, earlier = flatten(merged), dict(self._own.get("earlier", {}))
        for key, value in flatten(new if self._attempts.is_late else self._params).items():
            # Compared as JSON, where 1 is not True.
            known = [encode(each) for each in earlier.get(key, [])] + (
                [encode(now[key])] if key in now else []
            )
            if encode(value) not in known:
                earlier[key] = [*earlier.get(key, []), value]
        if encode([merged, earlier]) != encode([self._params, self._own.get("earlier", {})]):
            self._params = merged
            self._own = self._own | ({"earlier": earlier} if earlier else {})
            self.send(new)


def _storable(value: Any) -> Any:
    """Turn into text what the SDK would drop, make None, or act on."""
    if isinstance(value, Mapping):
        return {key: _storable(inner) for key, inner in value.items()} or "{}"
    if isinstance(value, list):
        return [_storable(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return f"<{value}>" if isinstance(value, str) and value.startswith(_ARTIFACT_LINK) else value


def as_logged(value: Any) -> Any:
    return value[1:-1] if isinstance(value, str) and value.startswith(f"<{_ARTIFACT_LINK}") else value
