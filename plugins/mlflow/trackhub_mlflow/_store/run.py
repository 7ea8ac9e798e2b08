"""One attempt's view of an MLflow run: its tags, its params and its status."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag

from trackhub.plugin import Attempts, Status, TrackerRun
from trackhub_mlflow import _sdk
from trackhub_mlflow._format import earlier, names, tags
from trackhub_mlflow._store import bulk, description, keys, overflow, services
from trackhub_mlflow._store.errors import ignoring
from trackhub_mlflow._store.files import Files
from trackhub_mlflow._store.opening import Store
from trackhub_mlflow._store.refusals import Refusals

# MLflow's documented limit, and nginx's default, is 1 MB a request.
_REQUEST_BYTES = 500_000
_ITEMS_PER_REQUEST = 100


class StoredRun:
    """An MLflow run as it was last read. Each thread needs an instance of its own."""

    def __init__(self, store: Store, info: TrackerRun, latest: Run) -> None:
        self.store = store
        self.client = store.client
        self.info = info
        self.id: str = latest.info.run_id
        self.files = Files(latest.info.artifact_uri, store.uri)
        self.refusals = Refusals(lambda: self.log_batch(pairs=[(names.ID, info.id)]))
        self._hides = not services.is_managed(store.uri)
        self.refresh(latest)
        self.is_first_delivery = not self.attempts.is_late and not self._has_begun()
        """Whether MLflow held nothing of this attempt when it was opened, nor of a newer one."""
        # A run that the user made keeps its name and `mlflow.*` tags. While it is open, its status is theirs.
        self.is_given = self.id == store.settings.run_id
        self.joined = self.is_given and bool(store.settings.joined)

    def refresh(self, latest: Run | None = None) -> None:
        self.latest = latest or self.client.get_run(self.id)
        self.tags = tags.revealed(self.latest.data.tags) | overflow.held(self.info)
        newest, step = float(self.tags.get(tags.ATTEMPT, 0)), self.tags.get(names.RESUMED_AT)
        rewinds = [[newest, newest, int(step)]] if step else []
        self.attempts = Attempts(self.info, {"attempt": newest, "rewinds": rewinds})

    def convert_earlier_format(self) -> None:
        """The new tags are written before the old are deleted, so this can break off anywhere."""
        stored = self.latest.data.tags
        wanted = earlier.converted(stored, self.tag_length(0))
        if obsolete := stored.keys() - set(map(self._stored, wanted)):
            self._send_tags(
                {key: text for key, text in wanted.items() if stored.get(self._stored(key)) != text}
            )
            for key in obsolete:
                with ignoring("RESOURCE_DOES_NOT_EXIST"):
                    self.client.delete_tag(self.id, key)
            self.refresh()

    @property
    def notes(self) -> dict[str, Any]:
        return tags.entries(self.tags, tags.NOTES)

    def note(self, ledger: str, changes: Mapping[str, Any]) -> None:
        """Change entries of a ledger. The run is read anew first, since another machine may be syncing to the run."""
        if any(tags.entry(self.tags, ledger, key) != value for key, value in changes.items()):
            self.refresh()
            self.set_tags(tags.with_entries(self.tags, ledger, changes, self.tag_length(0)))

    @functools.cached_property
    def claims(self) -> keys.Claims:
        claims = keys.Claims(
            self.notes, functools.partial(self.note, tags.NOTES), are_wanted=self.store.settings.plain_names
        )
        claims.used["tag"].update(self.tags, self.info.tags)
        return claims

    def keys(
        self, kind: keys.Kind, used: Collection[str], *, prefix: str = "", reserved: tuple[str, ...] = ()
    ) -> keys.Keys:
        self.claims.used[kind].update(used)
        files = used if self.store.is_file_store else None
        length = self.store.limits.tag_key_length if kind in ("tag", "summary") else names.MAX_KEY_LENGTH
        return keys.Keys(
            self.info,
            kind,
            self.claims,
            self.repair_key,
            length=length,
            prefix=prefix,
            reserved=reserved,
            files=files,
        )

    def is_summary(self, key: str) -> bool:
        return key.startswith(names.SUMMARY) or ("summary", key) in self.claims.names

    def repair_key(self, name: str) -> str:
        return names.repair_key(name, colons=":" in name and self._takes_colons())

    def fitted(self, text: str) -> str:
        """Shorten a tag's value to what the store takes."""
        return names.shortened(text, self.tag_length(len(text)))

    def tag_length(self, wanted: int) -> int:
        """Return how much a tag holds. The store is asked only if that matters for the `wanted` length."""
        if limit := self.store.limits.tag_length:
            return limit
        if wanted <= names.OLD_TAG_LENGTH:
            return names.OLD_TAG_LENGTH
        if not self.tags.get(tags.TAG_LENGTH, "").isdigit():
            # Older stores cut a longer value short without a word.
            self._try_tag(tags.TAG_LENGTH, probe := "x" * names.MAX_TAG_LENGTH)
            held = tags.revealed(self.client.get_run(self.id).data.tags).get(tags.TAG_LENGTH)
            is_whole = held in (probe, str(len(probe)))
            self._remember(tags.TAG_LENGTH, str(names.MAX_TAG_LENGTH if is_whole else names.OLD_TAG_LENGTH))
        return int(self.tags[tags.TAG_LENGTH])

    def _takes_colons(self) -> bool:
        """The answer stays with the run, so that an upgrade of the server does not split a series in two."""
        if tags.TAKES_COLONS not in self.tags:
            if takes := self._try_tag(probe := f"{tags.TAKES_COLONS}:", "?"):
                self.delete_tag(probe)
            self._remember(tags.TAKES_COLONS, json.dumps(takes))
        return self.tags[tags.TAKES_COLONS] == "true"

    def _try_tag(self, key: str, value: str) -> bool:
        return self.refusals.insist(lambda: self.log_batch(pairs=[(key, value)])) is None

    def _remember(self, key: str, value: str) -> None:
        self._try_tag(key, value)
        self.tags[key] = value

    def _has_begun(self) -> bool:
        return self.tags.get(tags.ATTEMPT) == repr(self.info.started)

    def begin_attempt(self) -> None:
        if self.attempts.is_late or self._has_begun():
            return
        name = None if self.is_given else names.run_name(self.info.name)
        renamed = name not in (None, self.latest.info.run_name)
        if not self.joined and (renamed or self.latest.info.status != "RUNNING"):
            self.client.update_run(self.id, "RUNNING", name)
        if names.ERROR in self.tags:
            self.delete_tag(names.ERROR)
        description.describe_attempt(self)
        # This tag makes a later delivery skip the steps above, so it is set once they have succeeded.
        self.set_tags({tags.ATTEMPT: repr(self.info.started)})

    def end_attempt(self, status: Status, time: float) -> None:
        self.refresh()
        if self.joined or self.attempts.is_late:
            return
        end = names.milliseconds(max(time, self.info.started))
        # MLflow would print links with emoji, which raises under an ASCII locale.
        with _variable_set("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true"):
            self.client.set_terminated(self.id, status.upper(), end)

    def note_resume(self, step: int) -> None:
        if not self.attempts.is_late:
            self.set_tags({names.RESUMED_AT: str(step)})

    def note_outdated(self, after_step: int) -> None:
        if not (self.attempts.is_late and names.REWIND in self.tags):
            self.set_tags({names.REWIND: str(after_step)})

    def note_step(self, step: int) -> None:
        """Tag the run as rewound if a late attempt brings a step that a newer one went back before."""
        if self.attempts.is_rewound(step):
            self.note_outdated(int(self.tags[names.RESUMED_AT]))

    def set_tags(self, values: Mapping[str, str]) -> None:
        short = {key: self.fitted(value) for key, value in values.items()}
        changed = {key: value for key, value in short.items() if self.tags.get(key) != value}
        surplus = self._without_room(changed)
        for key in surplus:
            overflow.put(self.info, key, changed[key])
        if surplus and tags.HAS_OVERFLOW not in self.tags:
            changed[tags.HAS_OVERFLOW] = "true"
        self._send_tags({key: value for key, value in changed.items() if key not in surplus})
        self.tags.update(changed)

    def _without_room(self, wanted: Collection[str]) -> list[str]:
        limit = self.store.limits.named_tags
        if limit is None or all(map(tags.is_fixed, wanted)):
            return []
        self.refresh()
        used = {key for key in self.latest.data.tags if not tags.is_fixed(key)}
        in_files = overflow.held(self.info)
        new = [key for key in wanted if not (tags.is_fixed(key) or key in used or key in in_files)]
        return [key for key in wanted if key in in_files] + new[max(limit - len(used), 0) :]

    def _send_tags(self, values: Mapping[str, str]) -> None:
        for (key, _), error in self.refusals.split(
            _requests(values), lambda some: self.log_batch(pairs=some)
        ):
            self.info.reject(f"MLflow does not take the tag {key}. ({error})")

    def delete_tag(self, key: str) -> None:
        if key in overflow.held(self.info):
            overflow.put(self.info, key, None)
        else:
            with ignoring("RESOURCE_DOES_NOT_EXIST"):
                self.client.delete_tag(self.id, self._stored(key))
        self.tags.pop(key, None)

    def log_params(self, params: Mapping[str, str]) -> list[str]:
        """Return the keys of those that MLflow does not take."""
        # The shortest go first, so that after several refusals the rest is hopeless, be it for a size or a quota.
        requests = _requests(dict(sorted(params.items(), key=lambda item: len(item[1]))))
        refused = self.refusals.split(requests, lambda some: self.log_batch(params=some), is_ordinary=bool)
        return [key for (key, _), _ in refused]

    def requests_of(self, points: Sequence[Metric]) -> list[Sequence[Metric]]:
        size = self.store.points_at_once
        return [points[start : start + size] for start in range(0, len(points), size)]

    def log_batch(
        self,
        points: Sequence[Metric] = (),
        *,
        params: Iterable[tuple[str, str]] = (),
        pairs: Iterable[tuple[str, str]] = (),
    ) -> None:
        """`pairs` are tags."""
        params, pairs = list(params), [(self._stored(key), value) for key, value in pairs]
        if self.store.database:
            if len(points) > bulk.FEW:
                points = bulk.insert_history(self.store.database, self.id, points)
        elif not self.store.is_file_store and _sdk.post_batch(
            self.client, _batch(self.id, points, params, pairs)
        ):
            return
        # The client would split the request too, but send the tags ahead of some points.
        limit = self.store.limits.points_per_request
        while len(points) > limit:
            self.client.log_batch(self.id, list(points[:limit]), synchronous=True)
            points = points[limit:]
        entities = [Param(*each) for each in params], [RunTag(*each) for each in pairs]
        self.client.log_batch(self.id, list(points), *entities, synchronous=True)

    def _stored(self, key: str) -> str:
        return tags.hidden(key) if self._hides else key


def _batch(
    run_id: str, points: Sequence[Metric], params: Iterable[tuple[str, str]], pairs: Iterable[tuple[str, str]]
) -> dict[str, Any]:
    metrics = [
        {"key": each.key, "value": _number(each.value), "timestamp": each.timestamp, "step": each.step}
        for each in points
    ]
    params_json, tags_json = (
        [{"key": key, "value": value} for key, value in each] for each in (params, pairs)
    )
    return {"run_id": run_id, "metrics": metrics, "params": params_json, "tags": tags_json}


def _number(value: float) -> float | str:
    # The protocol has "NaN" and "Infinity" as strings.
    return value if math.isfinite(value) else json.dumps(value)


def _requests(values: Mapping[str, str]) -> Iterator[list[tuple[str, str]]]:
    part: list[tuple[str, str]] = []
    size = 0
    for item in values.items():
        part.append(item)
        size += len(json.dumps(item))
        if size > _REQUEST_BYTES or len(part) == _ITEMS_PER_REQUEST:
            yield part
            part, size = [], 0
    if part:
        yield part


@contextlib.contextmanager
def _variable_set(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})
