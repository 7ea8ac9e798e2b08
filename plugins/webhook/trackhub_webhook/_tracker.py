"""The hooks: which events of a run are worth a message."""

from __future__ import annotations

import contextlib
import os
import time as clock
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from trackhub import hookimpl
from trackhub.plugin import Destination, Row, RunInfo, Status, TrackerRun, error_message
from trackhub_webhook._destination import URL_VARIABLE, checked_events, checked_stall, checked_url
from trackhub_webhook._format import Event
from trackhub_webhook._store import Outbox

_ENDINGS = {"finished": "finished", "failed": "failed", "killed": "was killed"}
_MOST_NAMES = 10
_RETRY_SECONDS_AFTER_THE_END = 600.0


class WebhookTracker:
    """Posts a message when a run fails, is killed, stalls, logs a NaN, alerts or finishes."""

    notifies = True
    discovered_by = URL_VARIABLE

    def __init__(
        self,
        *,
        url: str | None = None,
        stall: float | None = None,
        events: Iterable[str] | str | None = None,
        _attempt: str | None = None,
    ) -> None:
        """Only a live run's options have the token `_attempt`. Without it, as in a sync, nothing is posted."""
        self._given_url = url
        self._stall = checked_stall(stall)
        self._events = checked_events(events)
        self._attempt = _attempt
        self._outbox: Outbox | None = None
        self._ended_at: float | None = None

    @hookimpl
    def on_configure(self) -> Destination:
        url = checked_url(self._given_url)
        live = {"url": url, "stall": self._stall, "events": self._events, "_attempt": os.urandom(8).hex()}
        # Leave out the subdomain, since some services put the secret there.
        host = urlsplit(url).hostname or ""
        location = host if host.replace(".", "").isdigit() else ".".join(host.split(".")[-2:])
        return Destination(location=location, live_options=live)

    @hookimpl
    def on_open(self, run: TrackerRun) -> None:
        if run.state.get("attempt", "") != self._attempt:
            run.state.clear()
            run.state.update(attempt=self._attempt, step=0, nan=[], error="")
        self._state = run.state
        if self._attempt:
            self._outbox = Outbox(run, checked_url(self._given_url))

    @hookimpl
    def on_scalars(self, run: TrackerRun, rows: Sequence[Row]) -> None:
        known = set(self._state["nan"])
        for row in rows:
            new = [name for name, value in row.values.items() if value != value and name not in known]
            # A forked run begins with a copy of its parent's rows, whose NaNs are not news.
            if new and row.time >= run.started:
                known.update(new)
                self._state["nan"] += new
                more = f" and {len(new) - _MOST_NAMES:,} more" if new[_MOST_NAMES:] else ""
                names = ", ".join(new[:_MOST_NAMES]) + more
                self._note(str(row.id), "nan", "logged NaN", names, row.step, row.time)
        if not self._state.get("counts_steps"):
            self._state["step"] = rows[-1].step

    @hookimpl
    def on_train_batch_end(self, step: int) -> None:
        self._state["step"], self._state["counts_steps"] = step, True

    @hookimpl
    def on_alert(self, text: str, step: int, time: float) -> None:
        self._note(f"{time} {text}", "alert", "has an alert", text, step, time)

    @hookimpl
    def on_error(self, traceback: str) -> None:
        self._state["error"] = error_message(traceback)

    @hookimpl
    def on_silence(self, run: TrackerRun, seconds: float) -> None:
        now = clock.time()
        with contextlib.suppress(OSError):
            seconds = min(seconds, now - _children_heartbeat(run).stat().st_mtime)
        if seconds >= self._stall and not run.parent and now - seconds > self._state.get("stalled_at", 0):
            self._state["stalled_at"] = (
                now - seconds / 2
            )  # The middle of this silence, so that it is reported once.
            length = f"{seconds:,.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
            headline = f"has logged nothing for {length}, and has stalled"
            self._note(f"{now - seconds:.0f}", "stalled", headline, "", self._state["step"], now)
        if self._outbox:
            self._outbox.send()

    @hookimpl
    def on_run_end(self, run: TrackerRun, status: Status, time: float) -> None:
        self._ended_at = self._ended_at or clock.monotonic()
        is_news = self._state["error"] or not run.keeps_status
        # A child run is reported only if it fails, or a sweep would post a message for each of its trials.
        if is_news and (status == "failed" or not run.parent):
            self._note("", status, _ENDINGS[status], self._state["error"], self._state["step"], time)

    @hookimpl
    def on_flush(self, run: TrackerRun) -> bool:
        if not self._outbox:
            return True
        ancestor = run.parent
        while ancestor:
            with contextlib.suppress(OSError):
                _children_heartbeat(ancestor).touch()
            ancestor = ancestor.parent
        self._outbox.send()
        if self._ended_at is None or not self._outbox.waiting:
            return True
        return clock.monotonic() - self._ended_at > _RETRY_SECONDS_AFTER_THE_END

    def _note(self, key: str, event: str, headline: str, message: str, step: int, time: float) -> None:
        if self._outbox and event in self._events:
            key = f"{self._attempt} {event} {key}"
            self._outbox.add(
                Event(key=key, event=event, headline=headline, message=message, step=step, time=time)
            )


def _children_heartbeat(run: RunInfo) -> Path:
    """Return the file that child runs touch when they log. A parent that waits for its children has not stalled."""
    return run.dir / "trackers" / "webhook.children"
