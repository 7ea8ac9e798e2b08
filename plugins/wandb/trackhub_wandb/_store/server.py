"""Requests to a W&B server that the SDK has no call for, or none that shows the rate limit's headers."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from trackhub.plugin import AccessDenied, in_worker
from trackhub_wandb._destination import api_key
from trackhub_wandb._store import limits

_LONGEST_WAIT = 60.0

# By server, and by whether it is a query or a mutation. The limit is the user's, so all runs share it.
_quota_returns_at: dict[tuple[str, str], float] = {}


class QueryRefused(ConnectionError):
    """The server is there, but does not answer this query."""


class Server:
    """Each request reads the credentials anew, and is tried once."""

    def __init__(self, base_url: str) -> None:
        self.base_url = base_url

    def ask(self, query: str, variables: Mapping[str, Any], *, patient: bool = True) -> Any:
        """With `patient`, a worker waits for the rate limit to be lifted. Otherwise that is a failure."""
        quota = self.base_url, query.split()[0]
        for _ in range(2):
            if (wait := _quota_returns_at.get(quota, 0) - time.monotonic()) > 0:
                if not (patient and in_worker() and wait <= _LONGEST_WAIT):
                    break
                time.sleep(wait)
            answer = self._send("POST", "/graphql", json={"query": query, "variables": variables})
            if answer.status_code == 429 or _number(answer, "RateLimit-Remaining", 1) <= 0:
                reset = _number(answer, "RateLimit-Reset", _number(answer, "Retry-After", limits.ASK_EVERY))
                _quota_returns_at[quota] = time.monotonic() + reset
            if answer.status_code != 429:
                return self._data(answer)
        raise ConnectionError(f"The rate limit of {self.base_url} is reached.")

    def put(self, url: str, data: bytes, headers: Mapping[str, str]) -> None:
        self._check(self._send("PUT", url, data=data, headers=headers, timeout=6 * limits.REQUEST_TIMEOUT))

    def download(self, url: str, path: Path) -> None:
        with self._send("GET", url, stream=True) as answer, path.open("wb") as file:
            self._check(answer)
            file.writelines(answer.iter_content(1 << 20))

    def _send(self, method: str, url: str, timeout: float | None = None, **more: Any) -> requests.Response:
        url = self.base_url + url if url.startswith("/") else url
        is_own = urlsplit(url)[:2] == urlsplit(self.base_url)[:2]
        if is_own:
            extra = os.environ.get("WANDB_X_EXTRA_HTTP_HEADERS") or os.environ.get(
                "WANDB__EXTRA_HTTP_HEADERS"
            )
            more["headers"] = json.loads(extra or "{}") | dict(more.get("headers", {}))
        try:
            return requests.request(
                method,
                url,
                auth=self._log_in if is_own else None,
                timeout=timeout or limits.REQUEST_TIMEOUT,
                verify=os.environ.get("WANDB_INSECURE_DISABLE_SSL", "").lower() not in ("1", "true"),
                **more,
            )
        except requests.RequestException as error:
            # The error's own text would quote a signed URL.
            raise ConnectionError(
                f"{urlsplit(url).netloc} does not answer ({type(error).__name__})."
            ) from None

    def _log_in(self, request: Any) -> Any:
        if key := api_key(self.base_url):
            return requests.auth.HTTPBasicAuth("api", key)(request)
        identity = Path(os.environ["WANDB_IDENTITY_TOKEN_FILE"]).read_text("utf-8").strip()
        token = _access_token(self.base_url, identity, period=int(time.time() // 600))
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    def _check(self, answer: requests.Response) -> None:
        if answer.status_code == 401:
            raise denied(self.base_url)
        if not answer.ok:
            kind = QueryRefused if answer.status_code < 500 else ConnectionError
            raise kind(f"{self.base_url} answers {answer.status_code}: {answer.text:.200}")

    def _data(self, answer: requests.Response) -> Any:
        self._check(answer)
        try:
            body = answer.json()
        except ValueError:
            body = {}
        if body.get("errors") or not body.get("data"):
            raise QueryRefused(f"{self.base_url} does not answer a query: {answer.text:.200}")
        return body["data"]


def denied(base_url: str) -> AccessDenied:
    return AccessDenied(
        f"{base_url} refuses your credentials. Renew WANDB_API_KEY, or run `wandb login --relogin`."
    )


@functools.lru_cache(maxsize=4)
def _access_token(base_url: str, identity: str, period: int) -> str:
    """An access token lasts an hour, so each `period` gets a new one."""
    form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": identity}
    answer = requests.post(f"{base_url}/oidc/token", data=form, timeout=limits.REQUEST_TIMEOUT)
    if answer.status_code in (400, 401, 403):
        raise denied(base_url)
    answer.raise_for_status()
    return str(answer.json()["access_token"])


def _number(answer: requests.Response, header: str, default: float) -> float:
    try:
        return float(answer.headers[header])
    except (KeyError, ValueError):
        return default
