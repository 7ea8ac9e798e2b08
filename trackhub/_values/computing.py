"""JAX values that the device has yet to compute. Nothing here waits for one, except `read()`."""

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
        # Reading a value that is spread over several hosts fails, and is warned of at once.
        return bool(value.is_fully_addressable or value.is_fully_replicated)
    except Exception:  # It is no JAX array, or it has failed.
        return False


class Computing:
    """The unfinished values of one call, safe from a later step that donates their arrays."""

    def __init__(self, elements: Mapping[str, Element]) -> None:
        self.elements = elements
        # Only rank 0 gets here, so it must start no computation that spans hosts.
        arrays = {
            id(array): array if array.is_fully_addressable else array.addressable_data(0)
            for array, _ in elements.values()
        }
        try:
            copies = _copier()([*arrays.values()])
        except Exception:  # They lie on different devices.
            copies = [_copy_or_wait(array) for array in arrays.values()]
        self._arrays = {key: (copy, array) for (key, array), copy in zip(arrays.items(), copies, strict=True)}

    def read(self) -> tuple[dict[str, Any], dict[str, Exception]]:
        """Wait for the device. Return the values by name, and the fault of each that has none."""
        import numpy

        values: dict[str, Any] = {}
        faults: dict[str, Exception] = {}
        for copy, _ in self._arrays.values():
            with contextlib.suppress(Exception):
                copy.copy_to_host_async()  # The transfers then overlap.
        for name, (array, position) in self.elements.items():
            # One array that fails spoils the copies of all, and the other originals may still be there.
            for candidate in self._arrays[id(array)]:
                try:
                    values[name] = numpy.asarray(candidate).item(position)
                    break
                except Exception as error:
                    faults.setdefault(name, error)
        return values, {name: fault for name, fault in faults.items() if name not in values}


@functools.cache
def _copier() -> Any:
    """One dispatch for all the arrays of a call, where `array.copy()` would take one for each."""
    jax = sys.modules["jax"]
    return jax.jit(lambda arrays: [jax.numpy.copy(array) for array in arrays])


def _copy_or_wait(array: Any) -> Any:
    with contextlib.suppress(Exception):
        return _copier()([array])[0]
    with contextlib.suppress(Exception):
        return sys.modules["jax"].device_get(array)
    return array
