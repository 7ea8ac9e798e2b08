"""What a writer sends a run through, and the records that are the same whichever way they go."""

from __future__ import annotations

import functools
import json
import operator
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec

from trackhub.plugin import RunInfo, Status
from trackhub_wandb._format.protos import pb
from trackhub_wandb._store.ledger import Labels

# 255 is what the SDK itself reports after Ctrl-C.
EXIT_CODES: dict[Status, int] = {"finished": 0, "failed": 1, "killed": 255}

_encode = msgspec.json.Encoder().encode


class Outlet(Protocol):
    """One opening of a W&B run. What it is given counts as stored only once the store shows it."""

    native: Any
    """The SDK's run, if there is one."""
    file: Path
    """The run file. Its folder also has `files/`."""

    def log(self, rows: Sequence[dict[str, Any]]) -> None: ...

    def define(self, name: str, axis: str | None) -> None:
        """Give a series its x axis. Without one it is itself an axis, and gets no chart."""

    def config(self, values: Mapping[str, Any]) -> None: ...

    def chart(self, key: tuple[str, ...], panel: Mapping[str, Any]) -> None:
        """Add a chart's panel without adding a row."""

    def summary(self, values: Mapping[str, Any]) -> None: ...

    def label(self, labels: Labels) -> None: ...

    def describe_trainer(self) -> None:
        """Fill the overview page."""

    def console(self, text: str) -> None:
        """Add whole lines to the Logs tab."""

    def add_file(self, path: str) -> None:
        """Tell an offline run of a file in `files/`, for `wandb sync` to upload."""

    def add_artifact(self, artifact: Any, aliases: Sequence[str]) -> None: ...

    def end(self, status: Status | None) -> None:
        """Without a status, the run is not over."""


def row_items(row: Mapping[str, Any]) -> bytes:
    """Serialize the `item` field of a row's message, several times quicker than protobuf's own calls would."""
    texts = list(map(_encode, row.values()))
    if b"null" in texts:  # msgspec has no spelling for NaN and the infinities.
        texts = [json.dumps(value).encode() for value in row.values()]
    return b"".join(map(operator.add, map(_before_value, row, map(len, texts)), texts))


@functools.lru_cache(maxsize=16_384)
def _before_value(key: str, size: int) -> bytes:
    """An item's value is its last field, so the bytes before it depend only on the value's size."""
    return bytes(pb.HistoryRecord(item=[{"key": key, "value_json": "0" * size}]).SerializeToString()[:-size])


def environment_record(run: RunInfo) -> Any:
    """The SDK's own probe can only describe the process that it runs in."""
    facts = run.environment
    try:
        words = shlex.split(facts.get("command", ""))
    except ValueError:
        words = facts["command"].split()
    program = os.path.basename(facts.get("program", ""))
    after_program = next((at + 1 for at, word in enumerate(words) if os.path.basename(word) == program), 1)
    record = pb.EnvironmentRecord(
        writer_id="trackhub",
        program=facts.get("program"),
        args=words[after_program:],
        root=facts.get("cwd"),
        host=facts.get("host"),
        username=facts.get("user"),
        python=facts.get("python"),
        git={"commit": facts.get("git_commit")},
    )
    record.started_at.FromMicroseconds(int(run.created * 1e6))
    return record
