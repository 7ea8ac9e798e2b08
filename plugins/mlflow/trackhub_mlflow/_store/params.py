"""Params, which in MLflow are short strings that never change."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any

from trackhub.plugin import flatten, safe_name
from trackhub_mlflow._format import names, tags
from trackhub_mlflow._store.run import StoredRun
from trackhub_mlflow._store.services import Limits

FOLDER = "params"
OVERFLOW = f"{FOLDER}/overflow"
"""The folder for params that MLflow has no room for. The files' names sort as they were logged."""


class Params:
    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._key = run.keys("param", run.latest.data.params)

    def log(self, params: Mapping[str, Any]) -> None:
        run, limits = self._run, self._run.store.limits
        whole = {self._key(name): str(value) for name, value in flatten(params).items()}
        texts = {key: names.shortened(text, limits.param_length) for key, text in whole.items()}
        run.refresh()
        stored = run.latest.data.params
        changed = [key for key, text in texts.items() if stored.get(key, text) != text]
        if changed or texts != whole:
            started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(run.info.started))
            self._keep(f"{FOLDER}/{started}-{names.short_hash(json.dumps(params))}.json", params)
        new = [key for key in texts if key not in stored]
        room = max(limits.params_per_run - len(stored), 0) if limits.params_per_run else len(new)
        if overflow := run.log_params({key: texts[key] for key in new[:room]}) + new[room:]:
            self._keep_overflow({key: whole[key] for key in overflow})
        if run.attempts.is_late:
            return
        if changed:
            run.info.warn(
                f"MLflow cannot change the param {changed[0]!r}. The new value is in the tag "
                f"{changed_tag(changed[0], limits)}."
            )
        # A param that goes back to its first value needs its tag to follow.
        tagged = {*changed, *(key for key in texts if changed_tag(key, limits) in run.tags)}
        run.set_tags({changed_tag(key, limits): self._for_tag(texts[key], whole[key]) for key in tagged})

    def _for_tag(self, text: str, whole: str) -> str:
        """Always shorten the whole text, since the short form ends in the hash by which the whole is found."""
        if len(text) <= self._run.tag_length(len(text)):
            return text
        return self._run.fitted(whole)

    def _keep_overflow(self, params: Mapping[str, str]) -> None:
        info = self._run.info
        number = info.state["param_overflows"] = info.state.get("param_overflows", 0) + 1
        self._keep(f"{OVERFLOW}/{names.milliseconds(info.started):014}-{number:06}.json", params)
        self._run.set_tags({tags.HAS_OVERFLOW: "true"})
        info.warn(
            f"MLflow does not take all of the params. The others are in the run's files, under {OVERFLOW}."
        )

    def _keep(self, path: str, params: Mapping[str, Any]) -> None:
        self._run.info.defer(f"the file {path}", {"path": path, "json": params})


def changed_tag(key: str, limits: Limits) -> str:
    room = limits.tag_key_length - len(names.CHANGED_PARAM)
    return names.CHANGED_PARAM + safe_name(key, names.repair_key, max_bytes=room)
