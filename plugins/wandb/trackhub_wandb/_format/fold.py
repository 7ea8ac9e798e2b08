"""What the records of a run's files add up to. Import, read-back and recovery all read runs through this."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trackhub.plugin import Status
from trackhub_wandb._format.records import sound_records
from trackhub_wandb._format.values import DEEPEST, FAULTS, drop, key_of, leaves, put, value_of

_INTERRUPTED = 255


@dataclass
class RunContents:
    id: str = ""
    project: str = ""
    group: str = ""
    name: str = ""
    notes: str = ""
    tags: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    """As W&B shows it, with the last value of each key of the rows."""
    axes: dict[str, str] = field(default_factory=dict)
    """The `step_metric` of each name or pattern that was given to `define_metric()`."""
    artifacts: list[Any] = field(default_factory=list)
    """The artifacts' records."""
    output: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """A message for each value that is left out."""
    row_count: int = 0
    resumed: bool = False
    started: float = 0.0
    ended: float = 0.0
    """0 where the records do not tell."""
    status: Status | None = None
    """None unless the latest file says that the run is over."""

    @property
    def console(self) -> str:
        return "".join(self.output)

    def rows(self, paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
        """Add these files, and yield their rows on the way. Damage costs only the records that it touches."""
        for path in paths:
            self.status = None
            for record in sound_records(path):
                if (row := self.add(record)) is not None:
                    yield row

    def add(self, record: Any) -> dict[str, Any] | None:
        """Return the record's row, if it is one. A nested or rich value is a dict in it."""
        match kind := record.WhichOneof("record_type"):
            case "history":
                return self._add_row(record.history)
            case "run":
                self._add_run(record.run)
            case "config":
                self._change(self.config, record.config.update, record.config.remove)
            case "summary":
                given = (item for item in record.summary.update if not item.latest_from_history)
                self._change(self.summary, given, record.summary.remove)
            case "metric" if record.metric.step_metric:
                self.axes[record.metric.glob_name or record.metric.name] = record.metric.step_metric
            case "artifact":
                self.artifacts.append(record.artifact)
            case "output" | "output_raw" | "output_logger":
                self.output.append(getattr(record, kind).line)
            case "exit":
                self._add_exit(record.exit)
        return None

    def _add_row(self, history: Any) -> dict[str, Any]:
        row: dict[str, Any] = {"_step": history.step.num} if history.HasField("step") else {}
        self._change(row, history.item)
        self.row_count += 1
        for key, value in leaves(row):
            put(self.summary, key, value, keep_statistics=True)
        return row

    def _add_run(self, run: Any) -> None:
        """A later record can rename the run, or change its tags."""
        self.id, self.project = run.run_id or self.id, run.project or self.project
        self.group = run.run_group or self.group or run.sweep_id
        self.name, self.tags, self.notes = run.display_name or self.name, list(run.tags), run.notes
        self.started = self.started or _seconds(run.start_time)
        self.resumed |= run.resumed
        facts = {
            "host": run.host,
            "git_commit": run.git.commit,
            "python": run.telemetry.python_version,
            "job_type": run.job_type,
        }
        self.environment |= {key: fact for key, fact in facts.items() if fact}
        self._change(self.config, run.config.update)

    def _add_exit(self, exit: Any) -> None:
        self.status = None if exit.not_complete else status_of(exit.exit_code)
        # A resumed run's `runtime` includes its earlier parts.
        if self.started and not self.resumed:
            self.ended = self.started + (exit.relative_time_ms / 1000 or exit.runtime)

    def _change(self, tree: dict[str, Any], updates: Iterable[Any], removals: Iterable[Any] = ()) -> None:
        for item in updates:
            key = key_of(item)
            try:
                if len(key) > DEEPEST:
                    raise ValueError(f"it is nested more than {DEEPEST} deep")
                put(tree, key, value_of(item))
            except FAULTS as error:
                self.unreadable.append(f"{'/'.join(key)!r:.200} cannot be read: {error}")
        for item in removals:
            drop(tree, key_of(item))


def read(paths: Iterable[Path]) -> RunContents:
    contents = RunContents()
    for _ in contents.rows(paths):
        pass
    return contents


def run_files(folder: Path, wandb_id: str) -> list[Path]:
    """Return an offline run's files, oldest first. Folder names cannot tell the order: they are in local time."""
    return sorted(folder.glob(f"offline-run-*/run-{glob.escape(wandb_id)}.wandb"), key=start_time)


def start_time(path: Path) -> float:
    """0 for a file that was cut off before its run began."""
    return next((_seconds(each.run.start_time) for each in sound_records(path) if each.HasField("run")), 0.0)


def status_of(exit_code: int) -> Status:
    return "killed" if exit_code == _INTERRUPTED else "failed" if exit_code else "finished"


def _seconds(timestamp: Any) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)
