"""Turning what the user logs into plain numbers, once, so that every tracker gets the same."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from trackhub._base.messages import WarnOnce, describe
from trackhub._values.base import Value
from trackhub._values.computing import Computing, Element, is_computing
from trackhub._values.limits import MOST_CHARACTERS, MOST_KEYS, TOO_DEEP, Allowance, TooLarge, spare_name
from trackhub._values.params import text_of
from trackhub._values.tensors import ShardedTensorError, may_be_on_a_device, read_together, refuse_sharded

LONGEST_VECTOR = 100

_INT64 = range(-(2**63), 2**63)
# What `numbers()` catches: an unknown key or type, or a value that is not one real number in host memory.
_UNFAMILIAR = (KeyError, TypeError, ValueError, OverflowError, RuntimeError)

_Names = dict[str, tuple[str, "_Names | None"]]
"""The known keys of one dict. Each maps to its flat name and, if its value was a dict, to that dict's keys."""


class _Call(NamedTuple):
    allowance: Allowance
    allow_text: bool
    read_devices: bool
    may_defer: bool


class Normaliser:
    """Flattens logged values. `split()` checks them in full, and caches names and types for the quick `numbers()`."""

    def __init__(self, warn: WarnOnce) -> None:
        self._warn = warn
        self._names: _Names = {}
        self.good_names: set[str] = set()
        """Top-level keys that have passed the checks, and are their own flat names."""
        self._keys_known = self._characters_known = 0
        self._readers: dict[type, Callable[[Any], float]] = {}

    def numbers(self, values: Any, names: _Names | None = None) -> dict[str, float] | None:
        """Flatten a call whose names and number types were all seen before. Otherwise return None: use `split()`."""
        if not isinstance(values, dict):
            return {} if values is None and names is None else None
        if names is None:
            names = self._names
        numbers: dict[str, float] = {}
        count = len(values)
        try:
            for key, value in values.items():
                name, below = names[key]
                if type(value) is float:
                    numbers[name] = value
                elif below is not None and (inner := self.numbers(value, below)) is not None:
                    numbers |= inner
                    count += len(inner) - 1
                else:
                    numbers[name] = self._readers[type(value)](value)
        except _UNFAMILIAR:
            return None
        # If two values have the same flat name, one was overwritten. `split()` deals with that.
        return numbers if len(numbers) == count else None

    def split(
        self,
        values: Any,
        *,
        allow_text: bool = False,
        read_devices: bool = True,
        unfinished: dict[str, Element] | None = None,
    ) -> tuple[dict[str, Any], dict[str, Value]]:
        """Return a call's scalars and its rich values, under flat names. A bad value is left out, with a warning.

        With `read_devices=False`, each tensor on an accelerator becomes NaN, so that nothing waits. If `unfinished` is
        given, JAX values that are still being computed are put into it instead of being waited for.
        """
        if (numbers := self.numbers(values)) is not None:
            return numbers, {}
        scalars: dict[str, Any] = {}
        media: dict[str, Value] = {}
        if isinstance(values, Mapping):
            may_defer = unfinished is not None and read_devices and "jax" in sys.modules
            leaves = self._flattened(
                values, _Call(Allowance(self._warn), allow_text, read_devices, may_defer)
            )
            if may_defer and unfinished is not None:
                for name, value in list(leaves.items()):
                    if type(value) is Element:
                        unfinished[name] = leaves.pop(name)
                    elif type(value) is not float and is_computing(value) and value.size == 1:
                        unfinished[name] = Element(leaves.pop(name), 0)
            if not read_devices:
                leaves |= {name: math.nan for name, value in leaves.items() if may_be_on_a_device(value)}
            self._sort(leaves, scalars, media, allow_text)
        else:
            self._warn(f"Log a dict such as {{'loss': 0.5}}; got {type(values).__name__}, which is left out.")
        return scalars, media

    def _sort(
        self, leaves: dict[str, Any], scalars: dict[str, Any], media: dict[str, Value], allow_text: bool
    ) -> None:
        for name, value in (leaves | read_together(leaves)).items():
            if type(value) is float:
                scalars[name] = value
            elif isinstance(value, Value):
                media[name] = value
            elif allow_text and isinstance(value, str):
                scalars[name] = value
            else:
                try:
                    scalars[name] = number(value)
                except Exception as error:
                    self._warn(f"{name!r} is left out: {_explain(value, error)}", key=("value", name))
                else:
                    if type(value) not in self._readers and (reader := _reader_of(value)):
                        self._readers[type(value)] = reader

    def _flattened(self, values: Mapping[Any, Any], call: _Call) -> dict[str, Any]:
        found = self._leaves(values, self._names, "", (), call)
        leaves = {name: value for name, value, _ in found}
        if len(leaves) < len(found):
            taken, leaves = set(leaves), {}
            # The less nested value keeps the name, whatever the order of the keys.
            for name, value, _ in sorted(found, key=operator.itemgetter(2)):
                if name in leaves:
                    taken.add(name := spare_name(name, taken, self._warn))
                leaves[name] = value
        return leaves

    def _leaves(
        self,
        values: Mapping[Any, Any],
        names: _Names,
        prefix: str,
        above: tuple[int, ...],
        call: _Call,
    ) -> list[tuple[str, Any, int]]:
        """Return each value with its flat name and depth. `above` has the ids of the dicts that contain `values`."""
        if id(values) in above:
            raise TooLarge(TOO_DEEP)
        leaves: list[tuple[str, Any, int]] = []
        depth, allowance = len(above), call.allowance
        for key, value in allowance.items(values, depth):
            used = allowance.used
            try:
                allowance.take_name(prefix, key)
                known = names.get(key) if type(key) is str else None
                name, below = known or (prefix + text_of(key), None)
                if not name:
                    self._warn("A value with an empty name is left out. Give it a name.")
                    continue
                if type(value) is float:
                    leaves.append((name, value, depth))
                elif isinstance(value, Mapping):
                    below = below or {}
                    leaves += self._leaves(value, below, f"{name}/", (*above, id(values)), call)
                elif parts := _parts(name, value, call):
                    allowance.take_keys(len(parts), depth)
                    allowance.take_text(len(name) * len(parts))
                    leaves += [(each, part, depth + (each != name)) for each, part in parts.items()]
                else:
                    if call.allow_text and isinstance(value, str):
                        allowance.take_text(len(value))
                    leaves.append((name, value, depth))
                self._remember(names, key, name, below)
            except TooLarge as error:
                allowance.refuse(prefix, key, error, used, depth)
        return leaves

    def _remember(self, names: _Names, key: Any, name: str, below: _Names | None) -> None:
        """Cache a name. The cache never exceeds one call's limits, so `numbers()` does not have to check them."""
        if type(key) is not str:  # 1, 1.0 and True are the same dict key, but have different names.
            return
        if key not in names:
            self._keys_known += 1
            self._characters_known += len(name)
            if self._keys_known > MOST_KEYS or self._characters_known > MOST_CHARACTERS:
                return
        names[key] = name, below
        if names is self._names and name == key:
            self.good_names.add(key)


def _parts(name: str, value: Any, call: _Call) -> Mapping[str, Any]:
    """Expand a vector, an unwrapped picture or a list of pictures into named values. Return {} for anything else."""
    if isinstance(value, (int, float, str, Value)):
        return {}
    try:
        numbers = _vector(value, call)
    except Exception:
        return {}  # The warning comes later, when the value is read as a single number.
    if numbers:
        return {f"{name}/{index}": each for index, each in enumerate(numbers)}
    from trackhub._values.bare import rich_values

    return rich_values(name, value)


def _vector(value: Any, call: _Call) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        # An array of one element is not a vector. It is logged as a number, without an index in its name.
        shape: Sequence[int] = getattr(value, "shape", ())
        if len(shape) != 1 or not 1 < shape[0] <= LONGEST_VECTOR:
            return ()
        if not call.read_devices and may_be_on_a_device(value):
            return [math.nan] * shape[0]
        if call.may_defer and is_computing(value):
            return [Element(value, position) for position in range(shape[0])]
        refuse_sharded(value)
        value = (value if hasattr(value, "tolist") else value.numpy()).tolist()
    return value if len(value) <= LONGEST_VECTOR and all(map(_is_one_number, value)) else ()


def _is_one_number(value: Any) -> bool:
    """Whether a value is a single number. Only its shape or type is checked, since reading could wait for a device."""
    if hasattr(value, "shape") and not isinstance(value, (str, bytes)):
        return bool(math.prod(value.shape) == 1)
    return isinstance(value, Real)


def _reader_of(value: Any) -> Callable[[Any], float] | None:
    """Return the quickest reader for values of this type, or None if it could raise errors outside `_UNFAMILIAR`."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        return _cpu_tensor
    if isinstance(value, (float, getattr(sys.modules.get("numpy"), "floating", float))):
        return float
    if type(value) is int:
        return _whole
    return number if type(value) is bool or type(value).__module__ == "numpy" else None


def _cpu_tensor(tensor: Any) -> float:
    if not tensor.is_cpu:
        raise TypeError
    value = tensor.item()
    return value if type(value) is float else number(value)


def _whole(value: int) -> float:
    return value if value in _INT64 else float(value)


def number(value: Any) -> float:
    """Return a Python float, or an int of up to 64 bits, for any number or one-element array."""
    if not isinstance(value, (int, float)) and hasattr(value, "item"):
        refuse_sharded(value)
        value = value.item()
    elif hasattr(value, "numpy"):  # TensorFlow's tensors have no item()
        value = value.numpy().item()
    if isinstance(value, int):
        return _whole(int(value))
    if isinstance(value, (str, bytes, bytearray, memoryview)):
        raise TypeError
    return float(value)


def numbers_of(computing: Computing, warn: WarnOnce) -> dict[str, float]:
    """Wait for the device, and return the numbers. A value that cannot be read is left out, with a warning."""
    values, faults = computing.read()
    numbers = {}
    for name, value in values.items():
        try:
            numbers[name] = number(value)
        except Exception as error:
            warn(f"{name!r} is left out: {_explain(value, error)}", key=("value", name))
    for name, fault in faults.items():
        warn(f"{name!r} is left out: {_unreadable(fault)}", key=("value", name))
    return numbers


def whole_number(value: Any) -> int | None:
    """Return a step or an epoch as an int, or None if it cannot be one."""
    try:
        value = number(value)
        whole = operator.index(int(value))
    except Exception:
        return None
    return whole if whole == value and 0 <= whole < 2**63 else None


def _unreadable(error: Exception) -> str:
    return f"its array was donated, or its computation failed ({describe(error)[:300]})."


def _explain(value: Any, error: Exception) -> str:
    if isinstance(error, ShardedTensorError):
        return str(error)
    if value is None:
        return "it is None. Log a number, or leave the key out."
    if isinstance(value, (str, bytes)):
        return "it is a string. Wrap it in trackhub.Text(), or use log_params() or log_summary()."
    if isinstance(error, RuntimeError) and hasattr(value, "is_ready"):
        return _unreadable(error)
    if isinstance(value, (list, tuple, set)) or hasattr(value, "shape"):
        return (
            f"it is neither a single real number nor a vector of up to {LONGEST_VECTOR}. Reduce it, or wrap it "
            "in trackhub.Histogram() or trackhub.Image()."
        )
    return f"its {type(value).__name__} is not a number that a tracker can take ({describe(error)})."
