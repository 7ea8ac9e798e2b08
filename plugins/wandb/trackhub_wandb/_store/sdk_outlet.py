"""Sends a run through the SDK: online, or in the training process, where users can reach the SDK's run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub.plugin import RunInfo, Status
from trackhub_wandb import _sdk
from trackhub_wandb._store import limits
from trackhub_wandb._store.ledger import Labels


class SdkOutlet:
    def __init__(self, run: RunInfo, native: Any) -> None:
        self.native = native
        self.file = Path(native.settings.sync_file)
        self._run = run

    def log(self, rows: Sequence[dict[str, Any]]) -> None:
        if not (limits.in_worker() and _sdk.log_together(self.native, rows)):
            for row in rows:
                self.native.log(row)

    def define(self, name: str, axis: str | None) -> None:
        self.native.define_metric(name, step_metric=axis, hidden=axis is None)

    def config(self, values: Mapping[str, Any]) -> None:
        self.native.config.update(values, allow_val_change=True)

    def chart(self, key: tuple[str, ...], panel: Mapping[str, Any]) -> None:
        _sdk.show_chart(self.native, self._run, key, panel)

    def summary(self, values: Mapping[str, Any]) -> None:
        self.native.summary.update(values)

    def label(self, labels: Labels) -> None:
        # Each assignment is a request.
        if labels.name not in (None, self.native.name):
            self.native.name = labels.name
        if labels.tags != list(self.native.tags):
            self.native.tags = labels.tags
        if labels.notes not in (None, self.native.notes):
            self.native.notes = labels.notes

    def describe_trainer(self) -> None:
        _sdk.describe_trainer(self.native, self._run)

    def console(self, text: str) -> None:
        self.native.write_logs(text)

    def add_file(self, path: str) -> None:
        _sdk.add_file(self.native, path)

    def add_artifact(self, artifact: Any, aliases: Sequence[str]) -> None:
        self.native.log_artifact(artifact, aliases=list(aliases))

    def end(self, status: Status | None) -> None:
        _sdk.end_run(self.native, self._run, status)
