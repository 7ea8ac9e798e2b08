"""The state file in a Ray Train job's folder, which may be in a bucket. A new driver resumes the run from it."""

from __future__ import annotations

import posixpath
from typing import Any

import pyarrow.fs

from trackhub import Run
from trackhub.integrations._shared import state_file


class JobState(state_file.Saved):
    step: int = 0
    """The trainer's step at the last checkpoint."""


class JobStateFile:
    def __init__(self, run_config: Any) -> None:
        self._files, storage = run_config.storage_filesystem, run_config.storage_path
        if not self._files:
            self._files, storage = pyarrow.fs.FileSystem.from_uri(storage)
        self._path = posixpath.join(storage, run_config.name, "trackhub.json")

    def read(self) -> JobState | None:
        return state_file.read_as(JobState, self._path, get=self._get)

    def write(self, run: Run, state: JobState) -> None:
        state_file.write(run, self._path, state, put=self._put)

    def _get(self, path: str) -> bytes:
        with self._files.open_input_stream(path) as stream:
            return bytes(stream.readall())

    def _put(self, path: str, content: bytes) -> None:
        with self._files.open_output_stream(f"{path}.draft") as stream:
            stream.write(content)
        self._files.move(f"{path}.draft", path)
