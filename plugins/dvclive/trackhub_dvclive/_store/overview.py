"""params.yaml, run.yaml and metrics.json, as DVCLive writes them.

The SDK is not used here: importing it loads most of DVC, which is 100 MB and a second of CPU.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trackhub.plugin import merge, write_atomically
from trackhub_dvclive._store.ledger import Contents


class Overview:
    """Joins what the run has logged with what the user has logged through `run.native()`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._params: dict[str, Any] = {}
        self.run_summary: dict[str, Any] = {}

    def add_params(self, params: Mapping[str, Any]) -> None:
        self._params.update(params)
        write_atomically(self._folder / "params.yaml", _yaml(self._params))

    def describe(self, contents: Contents) -> None:
        write_atomically(self._folder / "run.yaml", run_yaml(contents))

    def write_summary(self, native: Mapping[str, Any]) -> None:
        # The SDK takes NumPy's numbers, and `item` makes them Python's.
        text = json.dumps(merge(native, self.run_summary), indent=4, default=lambda number: number.item())
        write_atomically(self._folder / "metrics.json", f"{text}\n".encode())


def run_yaml(contents: Contents) -> bytes:
    changed = {"changed_params": contents["changed_params"]} if contents["changed_params"] else {}
    # By name, so that `dvc exp show` and `dvc params diff` tell which input differs. Of two versions, the later.
    inputs = {
        each["name"]: {key: value for key, value in each.items() if value and key != "name"}
        for each in contents.get("inputs", ())
    }
    return _yaml({"run": {**contents["run"], **changed}, **({"inputs": inputs} if inputs else {})})


def _yaml(content: dict[str, Any]) -> bytes:
    yaml, stream = YAML(), io.BytesIO()
    yaml.default_flow_style = False
    yaml.dump(content, stream)
    return stream.getvalue()
