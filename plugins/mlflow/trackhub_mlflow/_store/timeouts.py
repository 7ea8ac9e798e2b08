"""How long a worker's requests may take. In the training process, MLflow's variables are left alone."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_SECONDS = 25
_SLOW_BYTES_PER_SECOND = 1_000_000
_lock = threading.Lock()
_allowances: list[int] = []
"""The usual timeout, and that of each transfer under way. Empty if trackhub leaves MLflow's variable alone."""


def shorten() -> None:
    """MLflow's own retries block for minutes, and trackhub retries anyway."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    if _TIMEOUT not in os.environ:
        _allowances.append(_SECONDS)
        os.environ[_TIMEOUT] = str(_SECONDS)


@contextlib.contextmanager
def patience_for(size: int) -> Iterator[None]:
    """Allow a transfer more time: a server answers only when it has passed the file on to its own storage.

    MLflow has one timeout for the process, so the requests beside the transfer get as long.
    """
    if not _allowances:
        yield
        return
    seconds = _SECONDS + size // _SLOW_BYTES_PER_SECOND
    with _lock:
        _allowances.append(seconds)
        os.environ[_TIMEOUT] = str(max(_allowances))
    try:
        yield
    finally:
        with _lock:
            _allowances.remove(seconds)
            os.environ[_TIMEOUT] = str(max(_allowances))
