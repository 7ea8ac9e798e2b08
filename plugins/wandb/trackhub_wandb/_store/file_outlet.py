"""Writes an offline run's file as the SDK would, but without it and its wandb-core process."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trackhub.plugin import RunInfo, Status
from trackhub.sources import read_yaml
from trackhub_wandb._destination import Target
from trackhub_wandb._format import run_file
from trackhub_wandb._format.names import OWN
from trackhub_wandb._format.protos import pb
from trackhub_wandb._store.ledger import Labels
from trackhub_wandb._store.offline import OfflineStore
from trackhub_wandb._store.outlet import EXIT_CODES, environment_record, row_items

# What the SDK puts into its own files: the oldest release that may sync them.
_MIN_CONSUMER = "0.70.0"


class FileOutlet:
    native = None

    def __init__(
        self, run: RunInfo, target: Target, store: OfflineStore, config: Mapping[str, Any], labels: Labels
    ) -> None:
        self._run = run
        self._target = target
        self._store = store
        self._numbers = itertools.count(1)
        self._rows = 0
        self._swept = _sweep_config() if target.sweep else {}
        # Like W&B, count the time of all attempts, and not the time between them.
        earlier = store.summary()
        self._runtime = float(earlier.get("_runtime", 0))
        self._origin = max(run.started, earlier.get("_timestamp", 0)) - self._runtime

        release, opened = version("wandb"), time.time()
        self._header = pb.RunRecord(
            run_id=target.id,
            entity=target.entity,
            project=target.project,
            run_group=target.group,
            job_type=target.job_type,
            sweep_id=target.sweep,
            host=run.environment.get("host"),
            git={"commit": run.environment.get("git_commit")},
            config={"update": _items({"_wandb": {}, **config, **self._swept})},
            telemetry={"cli_version": release, "python_version": run.environment.get("python")},
        )
        if hasattr(self._header, "resume"):
            self._header.resume = True
        self._header.start_time.FromMicroseconds(int(opened * 1e6))

        self.file = _new_folder(Path(target.folder), str(target.id)) / f"run-{target.id}.wandb"
        self._appender = run_file.Appender(self.file)
        self._write(header={"version_info": {"producer": release, "min_consumer": _MIN_CONSUMER}})
        self.label(labels)
        self._header.ClearField("config")

    def log(self, rows: Sequence[dict[str, Any]]) -> None:
        records, latest = [], dict[str, Any]()
        record = pb.Record()
        history = record.history
        for row in rows:
            row["_step"], row["_runtime"] = self._rows, max(row["_timestamp"] - self._origin, 0)
            latest |= row
            history.ParseFromString(row_items(row))
            history.step.num, record.num = self._rows, next(self._numbers)
            records.append(record.SerializeToString())
            self._rows += 1
        self._runtime = latest["_runtime"]
        # `wandb sync` does not work out the summary from the rows.
        summary = pb.Record(summary={"update": _items(latest)})
        summary.summary.update.add(nested_key=["_wandb", "runtime"], value_json=str(int(self._runtime)))
        start = self._appender.append([summary.SerializeToString()])
        self._store.spare(start, self._appender.append(records), len(rows), latest[OWN])

    def define(self, name: str, axis: str | None) -> None:
        options = {"defined": True, "hidden": axis is None, "step_sync": axis is not None}
        self._write(metric={"name": name, "step_metric": axis, "options": options})

    def config(self, values: Mapping[str, Any]) -> None:
        self._write(config={"update": _items({**values, **self._swept})})

    def chart(self, key: tuple[str, ...], panel: Mapping[str, Any]) -> None:
        self._write(config={"update": [{"nested_key": key, "value_json": json.dumps(panel)}]})

    def summary(self, values: Mapping[str, Any]) -> None:
        self._write(summary={"update": _items(values)})

    def label(self, labels: Labels) -> None:
        self._header.display_name, self._header.notes = labels.name or "", labels.notes or ""
        self._header.tags[:] = labels.tags
        self._write(run=self._header)

    def describe_trainer(self) -> None:
        self._write(environment=environment_record(self._run))

    def console(self, text: str) -> None:
        self._write(output_raw={"line": text, "output_type": "STDOUT"})

    def add_file(self, path: str) -> None:
        self._write(files={"files": [{"path": path}]})

    def add_artifact(self, artifact: Any, aliases: Sequence[str]) -> None:
        from trackhub_wandb._store.sdk_files import artifact_record

        self._write(artifact=artifact_record(artifact, self._target, aliases))

    def end(self, status: Status | None) -> None:
        outcome = {"not_complete": True} if status is None else {"exit_code": EXIT_CODES[status]}
        try:
            self._write(exit={"runtime": int(self._runtime), **outcome})
        finally:
            self._appender.close()

    def _write(self, **content: Any) -> None:
        self._appender.append([pb.Record(num=next(self._numbers), **content).SerializeToString()])


def _items(values: Mapping[str, Any]) -> Iterable[dict[str, str]]:
    return [{"key": key, "value_json": json.dumps(value)} for key, value in values.items()]


def _sweep_config() -> dict[str, Any]:
    """What a sweep's agent has chosen. As in the SDK, it beats the run's own values."""
    path = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    entries = read_yaml(path) if path.is_file() else None
    return {key: entry["value"] for key, entry in (entries or {}).items() if key != "wandb_version"}


def _new_folder(parent: Path, wandb_id: str) -> Path:
    name = f"offline-run-{time.strftime('%Y%m%d_%H%M%S')}-{wandb_id}"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(1)))
    folder = next(parent / each for each in names if not (parent / each).exists())
    (folder / "files").mkdir(parents=True)
    # W&B's commands look here by default. Not every file system has links.
    with contextlib.suppress(OSError):
        (parent / "latest-run").unlink(missing_ok=True)
        (parent / "latest-run").symlink_to(folder.name)
    return folder
