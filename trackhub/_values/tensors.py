"""Reading a call's tensors off their devices with one wait, where `.item()` would wait once for each."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def may_be_on_a_device(value: Any) -> bool:
    """Whether reading a value could wait for an accelerator. NumPy's never do, and PyTorch's tensors tell."""
    is_array = hasattr(value, "item") or hasattr(value, "numpy")
    return is_array and type(value).__module__ != "numpy" and not getattr(value, "is_cpu", False)


class OnlyAShare(ValueError):
    """A distributed tensor of which this rank holds a part."""


def refuse_share(value: Any) -> None:
    """PyTorch reads a DTensor's local part as if it were the whole. Gathering it would wait for the other ranks."""
    placements = getattr(value, "placements", ())
    if any(
        not each.is_replicate() and value.device_mesh.size(axis) > 1 for axis, each in enumerate(placements)
    ):
        raise OnlyAShare("this rank holds only a share of the DTensor. Call full_tensor() on every rank.")


def fetched(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers in those of `values` that are one-element PyTorch tensors on an accelerator.

    Whatever cannot be read together is left out, to be read, or warned of, by itself.
    """
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    devices: dict[Any, dict[str, Any]] = defaultdict(dict)
    try:
        for name, value in values.items():
            if tensor and isinstance(value, tensor):
                if not value.is_cpu and value.numel() == 1 and not hasattr(value, "placements"):
                    devices[value.device][name] = value
            elif hasattr(value, "copy_to_host_async") and value.size == 1:
                value.copy_to_host_async()  # JAX's transfers then overlap.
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
            # As bytes, since a common type would round large counts, and not every device has float64.
            joined = torch.cat([stack.view(torch.uint8) for stack in stacks]).cpu()
            parts = joined.split([stack.numel() * stack.element_size() for stack in stacks])
            stacks = [part.clone().view(dtype) for part, dtype in zip(parts, names, strict=True)]
        return {
            name: number
            for group, stack in zip(names.values(), stacks, strict=True)
            for name, number in zip(group, stack.tolist(), strict=True)
        }
