"""Running the command, and recording runs for it."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import trackhub
from trackhub._cli import main
from trackhub._journal import frames
from trackhub._journal.records import ROWS
from trackhub._journal.writer import SegmentWriter


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    @property
    def lines(self):
        return [" ".join(line.split()) for line in self.out.splitlines()]

    def is_refusal(self, words):
        return self.status == 2 and not self.out and self.err.count("\n") == 1 and words in self.err


def cli(*arguments, columns=200, encoding="utf-8"):
    """Through `main()`, which turns errors into messages, and onto streams as strict as a terminal's."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["trackhub", *map(str, arguments)]),
        mock.patch.dict(os.environ, COLUMNS=str(columns), FORCE_COLOR="", TTY_COMPATIBLE="0"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit,
    ):
        os.environ.pop("FORCE_COLOR")
        main()
    return Outcome(exit.value.code, *(each.buffer.getvalue().decode(encoding) for each in (out, err)))


def install_trackers(folder, monkeypatch):
    info = folder / "cli_trackers-1.dist-info"
    info.mkdir(parents=True)
    write(info / "METADATA", "Metadata-Version: 2.1\nName: cli-trackers\nVersion: 1\n")
    classes = {"store": "Store", "scalars-only": "ScalarsOnly", "write-only": "WriteOnly"}
    entries = "".join(f"{name} = cli_trackers:{cls}\n" for name, cls in classes.items())
    write(info / "entry_points.txt", f"[trackhub]\n{entries}")
    monkeypatch.syspath_prepend(folder)
    return info


def start(id="one", *, project="demo", trackers=(), **arguments):
    options = trackers if isinstance(trackers, dict) else {name: {} for name in trackers}
    inline = {name: {"inline": True, **own} for name, own in options.items()}
    return trackhub.start(project, id=id, trackers=inline, **arguments)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return path


@contextlib.contextmanager
def tampering(id="one"):
    path = Path("store", f"{id}.json")
    held = json.loads(path.read_bytes())
    yield held
    write(path, json.dumps(held))


def segment(id="one"):
    return Path(".trackhub", id, "journal", "0001.journal")


def flip_a_byte(id="one"):
    """In a row of scalars near the end. A fixed place could hit the provenance, which comes at any time."""
    data = bytearray(segment(id).read_bytes())
    ends = [
        end for record, *_, end in frames.read(segment(id), 0, len(data), pytest.fail) if record.kind in ROWS
    ]
    data[ends[-4:][0] - 1] ^= 0xFF
    segment(id).write_bytes(data)


def write_newer_run(id):
    segment(id).parent.mkdir(parents=True)
    writer = SegmentWriter(segment(id), pytest.fail)
    writer.append(("start", 0.0, 0, None, {"format": frames.FORMAT + 1}))
    writer.close()


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
