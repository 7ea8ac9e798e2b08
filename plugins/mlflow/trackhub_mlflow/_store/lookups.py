"""What MLflow looks up for each request, though it cannot change within a worker."""

from __future__ import annotations

import contextlib
import functools
from urllib.parse import urljoin

import requests


@functools.cache
def remember() -> None:
    _look_for_databricks_once()
    _look_for_proxies_once()


def _look_for_databricks_once() -> None:
    """MLflow does it for each request, by imports that fail and take nearly as long as the request."""
    with contextlib.suppress(AttributeError, ImportError):
        from mlflow.tracking.request_header.databricks_request_header_provider import (
            DatabricksRequestHeaderProvider as Provider,
        )

        Provider.in_context = functools.cache(Provider.in_context)  # type: ignore[method-assign]


def _look_for_proxies_once() -> None:
    """`requests` goes through all variables four times for each request, though its answer depends on the host."""
    sessions = vars(requests.sessions)
    for_host = functools.lru_cache(sessions["get_environ_proxies"])
    sessions["get_environ_proxies"] = lambda url, no_proxy=None: for_host(urljoin(url, "/"), no_proxy)
