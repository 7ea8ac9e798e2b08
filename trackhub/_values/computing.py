"""JAX values that the device has yet to compute. Only `Computing.read()` is meant to wait for them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple


class Element(NamedTuple):
    """One number of an array that is still being computed."""

    array: Any
    position: int


def is_computing(value: Any) -> bool:
    try:
        # `is_ready()` of a deleted array can crash the process.
        if value.is_deleted() or value.is_ready():
            return False
        # An array that is sharded over several hosts cannot be read. Treat it as ready, so that the warning comes now.
        return bool(value.is_fully_addressable or value.is_fully_replicated)
    except Exception:  # The value is not a JAX array, or its computation failed.
        return False


class Computing:
    """The unfinished values of one call. Their arrays are copied, since a later step may donate the originals."""

    def __init__(self, elements: Mapping[str, Element]) -> None:
        self.elements = elements
        # Use only this host's data. Only rank 0 gets here, so a computation that spans hosts would hang.
        arrays = {
            id(array): array if array.is_fully_addressable else array.addressable_data(0)
            for array, _ in elements.values()
        }
        try:
            copies = _copier()([*arrays.values()])
        except Exception:  # The arrays are on different devices.
            copies = [_copy_or_wait(array) for array in arrays.values()]
        self._arrays = {key: (copy, array) for (key, array), copy in zip(arrays.items(), copies, strict=True)}

    def read(self) -> tuple[dict[str, Any], dict[str, Exception]]:
        """Wait for the device. Return the values by name, and the error for each value that could not be read."""
        import numpy

        values: dict[str, Any] = {}
        faults: dict[str, Exception] = {}
        for copy, _ in self._arrays.values():
            with contextlib.suppress(Exception):
                copy.copy_to_host_async()  # Start all transfers first, so that they overlap.
        for name, (array, position) in self.elements.items():
            # If one array fails, all the copies fail with it. So try the original next, which may still exist.
            for candidate in self._arrays[id(array)]:
                try:
                    values[name] = numpy.asarray(candidate).item(position)
                    break
                except Exception as error:
                    faults.setdefault(name, error)
        return values, {name: fault for name, fault in faults.items() if name not in values}


@functools.cache
def _copier() -> Any:
    """Return a function that copies a list of arrays in one dispatch. `array.copy()` takes one per array."""
    jax = sys.modules["jax"]
    return jax.jit(lambda arrays: [jax.numpy.copy(array) for array in arrays])


def _copy_or_wait(array: Any) -> Any:
    with contextlib.suppress(Exception):
        return _copier()([array])[0]
    with contextlib.suppress(Exception):
        return sys.modules["jax"].device_get(array)
    return array
