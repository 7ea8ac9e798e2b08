"""Wrapping an SDK's function, so that the script can still do with it all that it could before."""

from __future__ import annotations

import copy
import functools
import pkgutil
from collections.abc import Callable
from types import FunctionType
from typing import Any, SupportsIndex

import wrapt


# wrapt's own wrappers cannot be copied or pickled, but a script may copy or pickle an object that holds a method.
class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        owner = getattr(self.__wrapped__, "__self__", None)
        return (
            self._self_parent.__reduce_ex__(protocol) if owner is None else (getattr, (owner, self.__name__))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        owner = getattr(self.__wrapped__, "__self__", None)
        return self if owner is None else getattr(copy.deepcopy(owner, memo), self.__name__)


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundWrapper
    _self_path: str
    """The dotted name by which another process finds the function when it is unpickled."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return pkgutil.resolve_name, (self._self_path,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


def wrap(owner: object, name: str, decorate: Callable[..., Callable[..., Any]]) -> None:
    """Replace a function with `decorate(function)`, or with `decorate(function, instance)` where it is bound."""
    if isinstance(owner, type) and isinstance(method := vars(owner).get(name), FunctionType):
        # Scripts log through ordinary methods. wrapt would build an object at each of those calls, which takes
        # about as long as writing the value to the journal.
        setattr(owner, name, functools.wraps(method)(decorate(method)))
        return

    def wrapper(function: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (decorate(function) if instance is None else decorate(function, instance))(*args, **kwargs)

    wrapped: Any = wrapt.wrap_object(owner, name, _Wrapper, (wrapper,))
    above = (
        f"{owner.__module__}.{owner.__qualname__}"
        if isinstance(owner, type)
        else getattr(owner, "__name__", "")
    )
    wrapped._self_path = f"{above}.{name}"  # noqa: SLF001
