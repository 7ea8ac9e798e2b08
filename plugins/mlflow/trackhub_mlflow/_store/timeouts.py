"""How long a worker's requests may take. In the training process, MLflow's settings are left alone."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator

from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT

_SECONDS = 25
_SLOW_BYTES_PER_SECOND = 1_000_000
_timeout = contextvars.ContextVar("timeout", default=_SECONDS)


def shorten() -> None:
    """MLflow's own retries block for minutes, and trackhub retries anyway."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    if MLFLOW_HTTP_REQUEST_TIMEOUT.name not in os.environ:
        # Not through the variable, since an upload needs longer than the requests in the threads beside it.
        vars(MLFLOW_HTTP_REQUEST_TIMEOUT)["get"] = _timeout.get


@contextlib.contextmanager
def patience_for(size: int) -> Iterator[None]:
    """Allow a transfer more time: a server answers only when it has passed the file on to its own storage."""
    token = _timeout.set(_SECONDS + size // _SLOW_BYTES_PER_SECOND)
    try:
        yield
    finally:
        _timeout.reset(token)
