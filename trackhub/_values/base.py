"""What all rich values share: they hold either their content, or what was wrong with the input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import msgspec

from trackhub._base.messages import encodable

_V = TypeVar("_V", bound="Value")


class Content(msgspec.Struct, frozen=True, kw_only=True):
    """A value as the journal stores it. The fields of each subclass are part of the journal's format."""


class Value:
    """The base of `Image`, `Audio`, `Video`, `Histogram`, `Table`, `ConfusionMatrix`, `Curve` and `Text`.

    A constructor never raises for bad data, since that would end the training. Instead, `run.log()` warns about
    the value, and reading one of its attributes raises `ValueError`.
    """

    __content_type__: ClassVar[type[Content]]
    _content: Any = None
    _problem: str | None = None

    def _fill(self, convert: Callable[..., Content], *inputs: Any) -> None:
        try:
            self._content = convert(*inputs)
        except ValueError as error:
            self._problem = encodable(str(error))
        except Exception as error:
            self._problem = encodable(f"its input cannot be read ({type(error).__name__}: {error}).")

    @classmethod
    def _build(cls: type[_V], convert: Callable[..., Content], *inputs: Any) -> _V:
        value = cls.__new__(cls)
        Value._fill(value, convert, *inputs)
        return value

    # The codec and the converters use these two methods. Their dunder names keep them out of the public API.

    @classmethod
    def __from_content__(cls: type[_V], content: Content) -> _V:
        return cls._build(lambda: content)

    @classmethod
    def __from_data__(cls: type[_V], data: dict[str, Any]) -> _V:
        return cls.__from_content__(msgspec.convert(data, cls.__content_type__, builtin_types=(bytes,)))

    def __content__(self) -> Any:
        return self._checked()

    def _checked(self) -> Any:
        if self._problem is not None:
            raise ValueError(f"Bad {type(self).__name__}: {self._problem}")
        return self._content

    def _describe(self) -> str:
        return ""

    def __getstate__(self) -> dict[str, Any]:
        # Plain data with the journal's fields, so that a pickle names no private class.
        return vars(self) | {"_content": msgspec.to_builtins(self._content, builtin_types=(bytes,))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._content, dict):
            self._content = self.__from_data__(self._content).__content__()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Value):
            return NotImplemented
        return bool(self._problem == other._problem and self._content == other._content)

    def __hash__(self) -> int:
        return hash(repr(self._problem or type(self._content)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._problem or self._describe()}>"


def refuse_past(limit: int, count: int, what: str, fix: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than {limit:,} {what}. {fix}")


def distinct(names: list[str]) -> list[str]:
    """Number the repeats among `names`, since trackers use names as keys. ImageNet has two classes named "crane"."""
    taken = set(names)
    repeats: dict[str, int] = {}
    result = []
    for name in names:
        numbered = name
        if name in repeats:
            while numbered in taken:
                repeats[name] += 1
                numbered = f"{name} ({repeats[name]})"
            taken.add(numbered)
        repeats.setdefault(name, 1)
        result.append(numbered)
    return result
