"""An adapter's defences against changes in its framework: a range of versions, checks of internals, and a guard."""

from __future__ import annotations

import functools
import importlib.metadata
import operator
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import Any, TypeVar, cast

from trackhub._base.blame import is_for_trainer
from trackhub._base.messages import WarnOnce, describe
from trackhub.integrations._shared.tracking import Tracking

_Hook = TypeVar("_Hook", bound=Callable[..., Any])
_warn = WarnOnce()


class Framework:
    """A constant of an adapter's module. The supported releases are those from `oldest` on and below `below`.

    The version is `module.__version__`, or without a module that of the installed `package`.
    """

    def __init__(self, package: str, module: ModuleType | None = None, *, oldest: str, below: str) -> None:
        self._package, self._module = package, module
        self._oldest, self._below = oldest, below

    def __str__(self) -> str:
        return f"{self._package} {self.version}"

    @property
    def version(self) -> str:
        return str(self._module.__version__) if self._module else importlib.metadata.version(self._package)

    def check_version(self) -> None:
        if not _numbers(self._oldest) <= _numbers(self.version) < _numbers(self._below):
            _warn(
                f"{self} is not supported, so check what a short training and a resume log. "
                f"Supported: {self._package}>={self._oldest},<{self._below}."
            )

    # Internals

    def has(self, owner: object, *names: str, lost: str) -> bool:
        """Whether `owner` has these attributes, which may be dotted. If not, warn; `lost` says what the user loses."""
        for name in names:
            try:
                operator.attrgetter(name)(owner)
            except AttributeError:
                self.lacks(f"{getattr(owner, '__name__', owner.__class__.__name__)}.{name}", lost=lost)
                return False
        return True

    def caller(self, function: str, *variables: str, lost: str) -> dict[str, Any] | None:
        """Return these variables of the nearest caller of this name. If there is none, warn as `has()` does."""
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        while frame:
            if frame.f_code.co_name == function and all(name in frame.f_locals for name in variables):
                return {name: frame.f_locals[name] for name in variables}
            frame = frame.f_back
        self.lacks(f"{function}({', '.join(variables)})", lost=lost)
        return None

    def lacks(self, internal: str, *, lost: str) -> None:
        _warn(f"The adapter relies on {internal}, which it cannot find in {self}, so {lost}.")

    # The adapter's own faults

    def guarded(self, hook: _Hook) -> _Hook:
        """Decorate a method of an object that has a `_tracking`. A fault in it warns, and it returns None."""

        @functools.wraps(hook)
        def guarded_hook(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return hook(self_, *args, **kwargs)
            except Exception as error:
                if not self.excuses(error, self_._tracking, "some of the training is not logged"):  # noqa: SLF001
                    raise
                return None

        return cast(_Hook, guarded_hook)

    def guard(self, tracking: Tracking, *, lost: str) -> _Guard:
        """Guard one part of a hook in a `with`, so that the parts after it still run."""
        return _Guard(self, tracking, lost)

    def excuses(self, error: BaseException, tracking: Tracking, lost: str) -> bool:
        """Whether training goes on after `error`. If so, warn once for the line that raised it."""
        if is_for_trainer(error) or tracking.is_strict:
            return False
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        _warn(
            f"The adapter failed on {self} ({describe(error)}), so {lost}. "
            "Training goes on; strict=True raises this instead.",
            key=(frame.f_code, line),
        )
        return True


class _Guard:
    def __init__(self, framework: Framework, tracking: Tracking, lost: str) -> None:
        self._framework, self._tracking, self._lost = framework, tracking, lost

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        return error is not None and self._framework.excuses(error, self._tracking, self._lost)


def _numbers(version: str) -> tuple[int, ...]:
    """A pre-release or a local build counts as its release."""
    return tuple(int(each) for each in re.findall(r"\d+", re.split(r"[^\d.]", version)[0]))
