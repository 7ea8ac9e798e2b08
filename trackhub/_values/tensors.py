"""Reading a call's tensors off their devices with one wait, where `.item()` would wait once for each."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def may_be_on_a_device(value: Any) -> bool:
    """Whether reading a value could wait for an accelerator. NumPy values and PyTorch's CPU tensors never do."""
    is_array = hasattr(value, "item") or hasattr(value, "numpy")
    return is_array and type(value).__module__ != "numpy" and not getattr(value, "is_cpu", False)


class ShardedTensorError(ValueError):
    """The value is a distributed tensor, and this rank holds only a shard of it."""


def refuse_sharded(value: Any) -> None:
    """Raise for a sharded DTensor. Reading it gives only the local shard, and gathering it waits for other ranks."""
    placements = getattr(value, "placements", ())
    if any(
        not each.is_replicate() and value.device_mesh.size(axis) > 1 for axis, each in enumerate(placements)
    ):
        raise ShardedTensorError(
            "this rank holds only a shard of the DTensor. Call full_tensor() on every rank."
        )


def read_together(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read the one-element PyTorch tensors among `values`, with one transfer per accelerator.

    The result lacks every value that cannot be read that way. The caller reads those one by one.
    """
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    devices: dict[Any, dict[str, Any]] = defaultdict(dict)
    try:
        for name, value in values.items():
            if tensor and isinstance(value, tensor):
                if not value.is_cpu and value.numel() == 1 and not hasattr(value, "placements"):
                    devices[value.device][name] = value
            elif hasattr(value, "copy_to_host_async") and value.size == 1:
                value.copy_to_host_async()  # Start JAX's transfers now, so that they overlap.
        numbers = {}
        for tensors in devices.values():
            if len(tensors) > 1:
                numbers.update(in_one_transfer(tensors))
    except Exception:
        return {}
    return numbers


def in_one_transfer(tensors: Mapping[str, Any]) -> dict[str, Any]:
    torch = sys.modules["torch"]
    names: dict[Any, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        names[tensor.dtype].append(name)
    with torch.no_grad():
        stacks = [torch.cat([tensors[name].reshape(1) for name in group]) for group in names.values()]
        if len(stacks) > 1:
            # Join the dtypes as bytes. A common dtype would round large counts, and some devices lack float64.
            joined = torch.cat([stack.view(torch.uint8) for stack in stacks]).cpu()
            parts = joined.split([stack.numel() * stack.element_size() for stack in stacks])
            stacks = [part.clone().view(dtype) for part, dtype in zip(parts, names, strict=True)]
        return {
            name: number
            for group, stack in zip(names.values(), stacks, strict=True)
            for name, number in zip(group, stack.tolist(), strict=True)
        }
