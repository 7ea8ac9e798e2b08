"""Loads an exported PyTorch model for `mlflow.pyfunc`. Each model's folder has a copy, so serving needs no trackhub.

MLflow's own loader takes one tensor and returns one, and older releases cannot read an exported model.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


class Predictor:
    def __init__(self, folder: Path) -> None:
        self._module = torch.export.load(str(folder / "model.pt2")).module()
        self._inputs = json.loads((folder / "inputs.json").read_bytes())

    def get_raw_model(self) -> Any:
        return self._module

    def predict(self, data: Any, params: Any = None) -> Any:
        """Take an array, or a dict of arrays by name. Return an array, or a dict of them."""
        types = self._inputs["types"]
        given = data if isinstance(data, Mapping) else {next(iter(types)): data}
        tensors = {name: _tensor(given[name], kind) for name, kind in types.items()}
        with torch.no_grad():
            result = self._module(**tensors) if self._inputs["by_name"] else self._module(*tensors.values())
        if isinstance(result, torch.Tensor):
            return as_array(result)
        return {name: as_array(tensor) for name, tensor in named_tensors(result).items()}


def named_tensors(result: Any, name: str = "") -> dict[str, torch.Tensor]:
    """Flatten what a model returns. A tuple's members are named by their positions."""
    if result is None or isinstance(result, torch.Tensor):
        return {} if result is None else {name: result}
    if not isinstance(result, (Mapping, list, tuple)):
        raise TypeError(f"it returns a {type(result).__name__}, and not tensors alone")
    found: dict[str, torch.Tensor] = {}
    for key, value in result.items() if isinstance(result, Mapping) else enumerate(result):
        found |= named_tensors(value, f"{name}.{key}" if name else str(key))
    return found


def as_array(tensor: torch.Tensor) -> Any:
    # NumPy has no bfloat16.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _tensor(data: Any, kind: str) -> torch.Tensor:
    return torch.tensor(data.to_numpy() if hasattr(data, "to_numpy") else data, dtype=getattr(torch, kind))


def _load_pyfunc(path: str) -> Predictor:
    return Predictor(Path(path))
