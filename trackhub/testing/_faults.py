"""A subclass of the tracker under test that records its exceptions, and injects the faults of real delivery."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import Any

from trackhub import hookimpl
from trackhub.plugin import RecordRejected, RunRefused

_Wrapper = Callable[[Any], Generator[None, Any, Any]]
_OUTSIDE_DELIVERY = {"on_configure", "on_read_back", "on_fetch", "on_promote"}


class InjectedFault(Exception):
    """Makes the core close the tracker, open a new instance, and repeat what was not acknowledged."""


@dataclass
class Faults:
    unreachable: bool = False
    """`on_open` fails, so that a backlog builds up."""
    acknowledgements_lost: bool = False
    """`on_flush` runs, and the core is told that it returned False."""
    crash_after_flush: bool = False
    """The next `on_flush` runs, and then raises."""
    errors_to_retry: int = 0
    """After this many exceptions of the tracker's own, the next ends the delivery."""
    raised: tuple[str, Exception] | None = None
    """The hook and the exception that ended the delivery."""


def with_faults(tracker: type, hooks: Collection[str], faults: Faults) -> type:
    """Return a subclass that wraps the tracker's `hooks`. Wrapping others would change how rows are batched."""
    wrappers = {
        f"_around_{name}": hookimpl(specname=name, wrapper=True)(_wrapper(name, faults))
        for name in {*hooks, "on_open", "on_flush"} - _OUTSIDE_DELIVERY
    }
    return type(tracker.__name__, (tracker,), wrappers)


def _wrapper(hook: str, faults: Faults) -> _Wrapper:
    def around(self: Any) -> Generator[None, Any, Any]:
        if hook == "on_open" and faults.unreachable:
            self._was_unreachable = True
            raise InjectedFault("the tracker is unreachable")
        if hook == "on_close" and getattr(self, "_was_unreachable", False):
            raise InjectedFault("the tracker was never opened")
        try:
            results = yield
        except RecordRejected:
            raise
        except Exception as error:
            if faults.errors_to_retry:
                faults.errors_to_retry -= 1
                raise
            faults.raised = faults.raised or (hook, error)
            # Any other exception would be retried until the timeout.
            raise RunRefused(f"{hook} raised {error!r}") from error
        if hook == "on_flush" and False not in results:
            if faults.crash_after_flush:
                faults.crash_after_flush = faults.acknowledgements_lost = False
                raise InjectedFault("a crash between the flush and its acknowledgement")
            if faults.acknowledgements_lost:
                return [False]
        return results

    return around
