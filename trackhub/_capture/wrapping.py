"""Wrapping an SDK's function, so that the script can still do with it all that it could before."""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Callable
from typing import Any, SupportsIndex

import wrapt


# wrapt's own wrappers refuse to be copied or pickled, and a script may keep a method in an object that is.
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
    """The name under which another process finds it."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return pkgutil.resolve_name, (self._self_path,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(wrapped, instance, args, kwargs)` called in place of a function or method."""
    wrapped: Any = wrapt.wrap_object(owner, name, _Wrapper, (wrapper,))
    above = (
        f"{owner.__module__}.{owner.__qualname__}"
        if isinstance(owner, type)
        else getattr(owner, "__name__", "")
    )
    wrapped._self_path = f"{above}.{name}"  # noqa: SLF001
