"""A signal handler runs in the middle of whatever the main thread was doing, a logging call included."""

from __future__ import annotations

import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator


def in_signal_handler() -> bool:
    """Python has no call for this. A handler is known by its code, or by having its caller's frame as an argument."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        names, rest, _, values = inspect.getargvalues(frame)
        arguments = [values.get(name) for name in names]
        if rest and isinstance(more := values.get(rest), tuple):
            arguments += more
        if frame.f_code in handlers or (frame.f_back and any(each is frame.f_back for each in arguments)):
            return True
    return False


@contextlib.contextmanager
def set_aside(lock: threading.RLock) -> Iterator[None]:
    """Release `lock` for the block, however often this thread holds it, so that it can wait for other threads."""
    holds = 0
    with contextlib.suppress(RuntimeError):
        while True:
            lock.release()
            holds += 1
    try:
        yield
    finally:
        for _ in range(holds):
            lock.acquire()
