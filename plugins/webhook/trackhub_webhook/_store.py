"""Posting a run's events, in order and once each."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import time
from typing import Any
from urllib.parse import unquote, urlsplit

from trackhub.plugin import TrackerRun
from trackhub_webhook._format import Event, payload

ANSWER_SECONDS = 10.0
_LONGEST_PAUSE = 60.0
_MOST_WAITING_ALERTS = 20


class Outbox:
    """The events that wait to be posted. They are kept in `run.state`, so an outage never holds up the cursor."""

    def __init__(self, run: TrackerRun, url: str) -> None:
        self.waiting: list[Event] = run.state.setdefault("waiting", [])
        self._run = run
        self._warn = functools.cache(run.warn)  # Each warning is shown once, however long an outage lasts.
        self._url = url
        # A receipt is written right after each post. `run.state` is saved only later, and a killed worker loses it.
        self._receipts = run.dir / "trackers" / "webhook.posted"
        self._posted: set[str] = set()
        with contextlib.suppress(OSError):
            self._posted = set(self._receipts.read_text(encoding="ascii", errors="replace").split())
        self._pause = self._next_try = 0.0

    def add(self, event: Event) -> None:
        if self._receipt(event) in self._posted or any(each["key"] == event["key"] for each in self.waiting):
            return
        repeating = ("alert", "nan")
        if event["event"] in repeating and len(self.waiting) >= _MOST_WAITING_ALERTS:
            self._warn("Alerts come faster than they can be posted, so some are only in the journal.")
        else:
            self.waiting.append(event)

    def send(self) -> None:
        """Post the events that are due. Start no post after `ANSWER_SECONDS`, since the worker has other runs too."""
        until = time.monotonic() + ANSWER_SECONDS
        while self.waiting and self._next_try <= time.monotonic() < until:
            receipt = self._receipt(self.waiting[0])
            if receipt not in self._posted:
                if not self._post(payload(self._run, self.waiting[0])):
                    return
                self._posted.add(receipt)
                with contextlib.suppress(OSError), self._receipts.open("a", encoding="ascii") as file:
                    file.write(f"{receipt}\n")
            del self.waiting[0]
            self._pause = 0.0

    def _receipt(self, event: Event) -> str:
        return hashlib.sha256(f"{event['key']} {self._url}".encode(errors="replace")).hexdigest()[:16]

    def _post(self, body: dict[str, Any]) -> bool:
        """Post one event, and return False if it must be tried again. No warning may quote the URL."""
        # Imported late, since the training process imports this module too and never posts.
        from http.client import HTTPException
        from urllib.error import HTTPError, URLError

        try:
            _post_json(self._url, body)
        except HTTPError as error:
            error.close()
            if error.code in (408, 429) or error.code >= 500:
                return self._try_later(f"HTTP {error.code}", error.headers.get("Retry-After", ""))
            self._warn(f"The server refuses messages (HTTP {error.code}). Check the URL.")
        except TimeoutError:  # The request was sent in full, so a retry would probably post it twice.
            self._warn(f"The server did not answer in {ANSWER_SECONDS:g} s, so a message may be missing.")
        except (OSError, HTTPException, ValueError) as error:
            return self._try_later(type(error.reason if isinstance(error, URLError) else error).__name__)
        return True

    def _try_later(self, cause: str, asked: str = "") -> bool:
        self._pause = min(max(2 * self._pause, int(asked) if asked.isdecimal() else 1), _LONGEST_PAUSE)
        self._next_try = time.monotonic() + self._pause
        self._warn(f"A message cannot be posted ({cause}). It is tried again.")
        return False


def _post_json(url: str, body: dict[str, Any]) -> None:
    from urllib import request

    class NoRedirects(request.HTTPRedirectHandler):
        """Refuses redirects. urllib would follow one with a GET without the message, and report a success."""

        def redirect_request(self, *_: Any, **__: Any) -> None:
            return None

    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "trackhub"}
    if user:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
    post = request.Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
    request.build_opener(NoRedirects).open(post, timeout=ANSWER_SECONDS).close()
