"""Reads offline W&B runs from their run files, with none of the plugin's code."""

import json
import re
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from released import unpacked
from stored import Stored
from wandb.proto.wandb_internal_pb2 import Record

STEP = "trainer/global_step"
BLOCK = 32768


@dataclass
class OfflineRun:
    """All the folders of one W&B run, laid over each other as `wandb sync` would."""

    folders: list = field(default_factory=list)
    header: object = None  # the newest run record
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    axes: dict = field(default_factory=dict)
    charts: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)
    console: str = ""

    def series(self, name):
        return [(row[STEP], row[name]) for row in self.rows if name in row]

    def file(self, value):
        """The bytes of a rich value in a row."""
        paths = [folder / "files" / value["path"] for folder in self.folders]
        return next(path for path in paths if path.exists()).read_bytes()

    def versions(self, alias=None):
        """`wandb sync` commits no version whose files are gone, as those of a replaced checkpoint are."""
        logged = [each for each in self.artifacts if each.type != "run_table" and self._has_files(each)]
        return [each for each in logged if alias is None or alias in each.aliases]

    def _has_files(self, artifact):
        # A fixture's records name the place where it was made.
        paths = (re.sub(r".*/(?=offline-run-)", "", each.local_path) for each in artifact.manifest.contents)
        return all((self.folders[0].parent / path).exists() for path in paths)


def contents(artifact):
    return {entry.path: unpacked(entry.local_path).read_bytes() for entry in artifact.manifest.contents}


def read_records(path):
    data, at, pending = path.read_bytes(), 7, b""
    while True:
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
        if at + 7 > len(data):
            return
        checksum, length, kind = struct.unpack_from("<IHB", data, at)
        chunk = data[at + 7 : at + 7 + length]
        if len(chunk) < length:
            return
        assert zlib.crc32(bytes([kind]) + chunk) == checksum, f"{path} is damaged at {at}"
        at, pending = at + 7 + length, pending + chunk
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def _nested(items):
    result = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        inner = result
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = json.loads(item.value_json or "null")
    return result


def offline_runs(folder=Path()):
    """Return the runs below `folder`/wandb by their W&B id."""
    files = []
    for path in Path(folder).absolute().glob("wandb/offline-run-*/run-*.wandb"):
        records = list(read_records(path))
        if header := next((record.run for record in records if record.HasField("run")), None):
            files.append((header.start_time.ToMicroseconds(), header.run_id, path, records))
    runs = {}
    for _, wandb_id, path, records in sorted(files):
        run = runs.setdefault(wandb_id, OfflineRun())
        run.folders.append(path.parent)
        run.exit_code = None
        for record in records:
            _apply(run, record)
    return runs


def _apply(run, record):
    match record.WhichOneof("record_type"):
        case "run":
            run.header = record.run
            run.config |= _nested(record.run.config.update)
        case "config":
            update = _nested(record.config.update)
            run.charts |= update.pop("_wandb", {}).get("visualize", {})
            run.config |= update
        case "history":
            run.rows.append(_nested(record.history.item))
            run.summary |= run.rows[-1]
        case "summary":
            run.summary |= _nested(item for item in record.summary.update if item.value_json)
        case "metric":
            run.axes[record.metric.name] = record.metric.step_metric
        case "artifact":
            run.artifacts.append(record.artifact)
        case "output_raw" | "output_logger":
            run.console += getattr(record, record.WhichOneof("record_type")).line
        case "exit" if not getattr(record.exit, "not_complete", False):
            run.exit_code = record.exit.exit_code


def _is_users(key):
    own = (
        "_step",
        "_timestamp",
        "_runtime",
        "_wandb",
        "_trackhub",
        "_trackhub_ledger",
        "_trackhub_receipt",
        "_trackhub_filler",
        STEP,
        "trainer/epoch",
    )
    return key not in own


def _flat(nested, prefix=""):
    for key, value in nested.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def stored_runs(folder):
    result = []
    for wandb_id, run in offline_runs(folder).items():
        stored = Stored(
            id=run.config.get("_trackhub", {}).get("id", wandb_id),
            name=run.header.display_name,
            status={None: "running", 0: "finished", 255: "killed"}.get(run.exit_code, "failed"),
            params=dict(_flat({key: value for key, value in run.config.items() if _is_users(key)})),
            summary={
                key: value
                for key, value in run.summary.items()
                if _is_users(key) and not isinstance(value, dict)
            },
        )
        for row in run.rows:
            for key in filter(_is_users, row if STEP in row else ()):
                if isinstance(row[key], dict):
                    chart = key.removesuffix("_table")
                    stored.media.setdefault(chart if chart in run.charts else key, []).append(row[STEP])
                else:
                    stored.series.setdefault(key, []).append((row[STEP], row[key]))
        for artifact in run.versions():
            for path, data in contents(artifact).items():
                stored.files.setdefault(Path(path).name, []).append(data)
        result.append(stored)
    return result


def hosted_runs(stub):
    """The same for the stub's runs. A rich value counts once its file is there."""
    result = []
    for wandb_id, run in stub.runs.items():
        stored = Stored(id=wandb_id, name=run.fields.get("displayName"), status=run.state)
        for row in run.rows:
            for key in filter(_is_users, row):
                if not isinstance(row[key], dict):
                    stored.series.setdefault(key, []).append((row[STEP], row[key]))
                elif row[key]["path"] in run.files:
                    stored.media.setdefault(key, []).append(row[STEP])
        for version in stub.committed():
            for path, data in version.files.items() if version.run == wandb_id else ():
                stored.files.setdefault(path, []).append(data)
        result.append(stored)
    return result
