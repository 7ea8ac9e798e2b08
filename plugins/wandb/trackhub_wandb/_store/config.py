"""A run's config, which W&B stores apart from its rows."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from trackhub.plugin import Attempts, TrackerRun, flatten
from trackhub_wandb._format.names import OWN
from trackhub_wandb._store.ledger import Held, encode
from trackhub_wandb._store.outlet import Outlet

# The SDK takes such a string as an order to fetch that artifact, and raises offline.
_ARTIFACT_LINK = "wandb-artifact://"


class Config:
    def __init__(self, run: TrackerRun, held: Held, attempts: Attempts) -> None:
        self._attempts = attempts
        self._params = {key: value for key, value in held.config.items() if key not in (OWN, "_wandb")}
        self._own: dict[str, Any] = dict(held.config.get(OWN) or {})
        facts = {"id": run.id, "parent": run.parent and run.parent.id, "environment": dict(run.environment)}
        if held.ledger.started != run.started and not (attempts.is_late or run.edit_only):
            self._own.pop("error", None)  # That of an earlier attempt stays in the Logs tab.
        self._own = facts | self._own if attempts.is_late or run.edit_only else self._own | facts
        self._renew()

    @property
    def values(self) -> dict[str, Any]:
        return {**self._params, OWN: self._own}

    def is_in(self, held: Held) -> bool:
        return bool((held.config.get(OWN) or {}).get("receipt") == self._own["receipt"])

    def send(self, outlet: Outlet, keys: Iterable[str] = ()) -> None:
        """Send the given params, and a receipt that covers every change so far, to the name and the tags too."""
        self._renew()
        outlet.config({**{key: self._params[key] for key in keys}, OWN: self._own})

    def note(self, outlet: Outlet, **facts: Any) -> None:
        """Add to what trackhub says of the run. A late attempt only fills gaps."""
        before, known = self._own, {key: fact for key, fact in facts.items() if fact is not None}
        self._own = known | before if self._attempts.is_late else before | known
        # The SDK holds a change back for seconds, and with it the acknowledgement.
        if self._own != before:
            self.send(outlet)

    def add(self, outlet: Outlet, params: Mapping[str, Any]) -> None:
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
            self.send(outlet, new)

    def _renew(self) -> None:
        self._own = self._own | {"receipt": os.urandom(6).hex()}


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
