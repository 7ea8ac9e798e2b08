"""What describes a run as a whole: its row on the HParams page, and its notes on the Text page."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from trackhub import Table
from trackhub.plugin import Input, Status, TrackerRun, as_markdown, flatten, merge, write_atomically
from trackhub_tensorboard._format.framing import framed
from trackhub_tensorboard._store import documents
from trackhub_tensorboard._store.event_file import version_event
from trackhub_tensorboard._store.ledger import Ledger
from trackhub_tensorboard._store.media import paragraph, text_value

# "~" sorts last, so the page opens on the curves and not on the summary's single dots.
RESERVED = ("_run/", "~summary/", "_hparams_/")

# TensorBoard keeps a run's first hparams and first status, and reads files in the order of their names.
# So later values go into a file whose name sorts first.
_CORRECTIONS = "events.out.tfevents.0.trackhub-hparams"
# Every copy of the console stays in the event file, so copies get rarer as the attempt gets older.
_CONSOLE_PAUSE_SHARE, _LONGEST_CONSOLE_PAUSE_SECONDS = 0.1, 600
_STATUSES = {
    "running": api_pb2.STATUS_RUNNING,
    "finished": api_pb2.STATUS_SUCCESS,
    "failed": api_pb2.STATUS_FAILURE,
    "killed": api_pb2.STATUS_FAILURE,
}


class Overview:
    def __init__(self, ledger: Ledger, run: TrackerRun, *, is_late: bool) -> None:
        self._is_late = is_late
        self._ledger = ledger
        self._run = run
        self._events: list[Any] = []
        self._changed = False
        self._files: dict[str, bytes] = {}
        # An edit belongs to the attempt before it.
        self._only_edits = run.edit_only
        known = [
            each
            for each in ledger.attempts
            if each["started"] == run.started or (self._only_edits and each["started"] < run.started)
        ]
        self._attempt = known[-1] if known else self._new_attempt()

    def begin(self) -> None:
        """Let the hparams be written. They wait for training, since a running server reads them only once."""
        if not self._attempt["begun"]:
            self._attempt["begun"] = self._changed = True

    def params(self, params: Mapping[str, Any], number: int) -> None:
        before = {name: _spelled(value) for name, value in flatten(self._ledger.params).items()}
        self._attempt["params"] = merge(self._attempt["params"], params)
        self._changed = True
        if number > self._attempt["params_calls"]:
            self._attempt["params_calls"] = number
            given = {name: _spelled(value) for name, value in flatten(params).items()}
            news = {name: text for name, text in given.items() if before.get(name) != text}
            self._note("params", "param", news, self._run.started)

    def summary(self, summary: Mapping[str, float | str], number: int, time: float) -> None:
        before, numbers = self._ledger.summary, self._attempt.setdefault("summary_calls", {})
        for name, value in summary.items():
            if number >= numbers.get(name, 0):
                self._attempt["summary"][name], numbers[name] = [value, time], number
        now = self._ledger.summary
        self._show_summary(
            {name: now[name] for name in now if repr(before.get(name)) != repr(now[name])}, time
        )

    def edit(self, name: str, tags: Sequence[str], note: str | None, number: int, time: float) -> None:
        order = [self._run.started, number]
        if order > self._attempt.get("edited", []):
            self._attempt.update(name=name, tags=list(tags), edited=order)
            if note is not None:
                self._attempt["note"] = note
            self._changed = True
            self._describe(time)

    def input(self, input: Input) -> None:
        rows = self._ledger.inputs
        if not any(row[:2] == [input.name, input.digest] for row in rows):
            rows.append([input.name, input.digest, input.type, input.uri])
        page = as_markdown(Table(rows, columns=["name", "digest", "type", "uri"]))
        self._show("inputs", page, self._run.started, {})

    def error(self, traceback: str, time: float) -> None:
        self._show("error", paragraph(traceback), time, documents.TEXTS.for_error(traceback))

    def provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        files = documents.TEXTS.for_provenance(packages, diff)
        self._show("provenance", documents.provenance_page(packages, dirty, diff), self._run.started, files)

    def console(self, text: str, since: float, time: float) -> None:
        [(file, data)] = documents.TEXTS.for_console(self._run, text, since).items()
        self._files[file] = data
        if time > self._attempt.get("console", {}).get("time", -math.inf):
            due = self._attempt.get("console", {}).get("due", -math.inf)
            self._attempt["console"] = {"time": time, "due": due, "page": documents.console_page(text, file)}
            if time >= due:
                pause = min((time - self._run.started) * _CONSOLE_PAUSE_SHARE, _LONGEST_CONSOLE_PAUSE_SECONDS)
                self._attempt["console"]["due"] = time + pause
                self._show_console()

    def _show_console(self) -> None:
        console = self._attempt.get("console", {})
        if page := console.pop("page", None):
            self._show("console", page, console["time"], {})

    def _show(self, topic: str, markdown: str, time: float, files: Mapping[str, bytes]) -> None:
        """Write a text and its files, unless a newer attempt has its own."""
        shown = self._attempt.setdefault("shown", {})
        before = shown.get(topic)
        shown[topic] = hashlib.sha256(markdown.encode(errors="replace")).hexdigest()[:16]
        if [each for each in self._ledger.attempts if topic in each.get("shown", ())][-1] is self._attempt:
            self._files.update(files)
            if shown[topic] != before:
                self._text(topic, markdown, time)

    def restate(self) -> None:
        """Write again what the ledger knows, after the event file has lost a part."""
        ledger, time = self._ledger, self._run.started
        ledger.announced, self._changed = {}, True
        for attempt in ledger.attempts:
            attempt["shown"] = dict.fromkeys(attempt.get("shown", ()), "")
            attempt.pop("console", None)
        self._show_summary(ledger.summary, time)
        self._note(
            "params", "param", {name: _spelled(each) for name, each in flatten(ledger.params).items()}, time
        )
        self._describe(time)

    def end(self, status: Status, time: float) -> None:
        self.begin()
        self._show_console()
        if self._attempt["status"] != status and not (self._only_edits and self._attempt["ended"]):
            self._attempt.update(status=status, ended=time)
            self._changed = True
            if not self._is_late:
                self._describe(time)

    def finish(self, folder: Path) -> list[Any]:
        """Return the events to append, and correct the hparams and status that the event file holds."""
        ledger = self._ledger
        documents.write(folder, self._files)
        if not self._changed or not any(attempt["begun"] for attempt in ledger.attempts):
            return self._events
        hparams = self._hparams()
        fingerprint = hashlib.sha256(json.dumps(hparams, sort_keys=True).encode()).hexdigest()
        current = {"hparams": (fingerprint, self._start_event(hparams))}
        if ledger.status != "running" or "status" in ledger.announced:
            current["status"] = (f"{ledger.status} {ledger.attempts[-1]['ended']}", self._end_event())
        for key, (mark, event) in current.items():
            if key not in ledger.announced:
                ledger.announced[key] = mark
                self._events.append(event)
        corrections = folder / _CORRECTIONS
        if corrections.exists() or any(ledger.announced[key] != mark for key, (mark, _) in current.items()):
            events = [version_event(self._run.created), *(event for _, event in current.values())]
            write_atomically(corrections, framed(events))
        return self._events

    def _show_summary(self, news: Mapping[str, float | str], time: float) -> None:
        if news:
            self._note("summary", "name", self._ledger.summary, time)
        # The HParams page shows scalars only. At one fixed step, a new value takes the place of the old.
        event = Event(wall_time=time, step=0)
        for name, value in news.items():
            if not isinstance(value, str):
                event.summary.value.add(tag=f"~summary/{name}", simple_value=float(value))
        if event.summary.value:
            self._events.append(event)

    def _new_attempt(self) -> dict[str, Any]:
        run = self._run
        self._attempt = {
            "started": run.started,
            "ended": None,
            "begun": False,
            "status": "running",
            "name": run.name,
            "group": run.group,
            "tags": list(run.tags),
            "environment": dict(run.environment),
            "params": {},
            "params_calls": 0,
            "summary": {},
        }
        self._ledger.attempts = sorted(
            [*self._ledger.attempts, self._attempt], key=lambda each: each["started"]
        )
        self._changed = True
        if not self._is_late:
            self._describe(run.started)
        return self._attempt

    def _describe(self, time: float) -> None:
        run, newest = self._run, self._ledger.attempts[-1]
        facts = {
            "status": self._ledger.status,
            "name": newest.get("name", run.name),
            "note": self._ledger.note,
            "id": run.id,
            "project": run.project,
            "group": run.group,
            "tags": ", ".join(newest["tags"]),
            "parent": run.parent and run.parent.id,
            **newest["environment"],
        }
        self._note("info", "run", {name: value for name, value in facts.items() if value}, time)

    def _note(self, topic: str, heading: str, facts: Mapping[str, Any], time: float) -> None:
        if facts:
            self._text(topic, as_markdown(Table(list(facts.items()), columns=[heading, "value"])), time)

    def _text(self, topic: str, markdown: str, time: float) -> None:
        """Notes are numbered in place of a step, since the fast loader shows one value per step."""
        self._ledger.notes += 1
        event = Event(wall_time=time, step=self._ledger.notes)
        event.summary.value.append(text_value(markdown, f"_run/{topic}"))
        self._events.append(event)

    def _hparams(self) -> dict[str, bool | float | str]:
        labels = {}
        for attempt in self._ledger.attempts:
            given = {"_run/group": attempt["group"], "_run/tags": ", ".join(attempt["tags"])}
            labels.update({name: text for name, text in given.items() if text})
            if "edited" in attempt and not attempt["tags"]:
                labels.pop("_run/tags", None)
        return {name: _hparam(value) for name, value in {**labels, **flatten(self._ledger.params)}.items()}

    def _start_event(self, hparams: Mapping[str, bool | float | str]) -> Any:
        info = plugin_data_pb2.SessionStartInfo(start_time_secs=self._run.created)
        for name, value in hparams.items():
            if isinstance(value, bool):
                info.hparams[name].bool_value = value
            elif isinstance(value, str):
                info.hparams[name].string_value = value
            else:
                info.hparams[name].number_value = value
        return self._hparams_event("_hparams_/session_start_info", session_start_info=info)

    def _end_event(self) -> Any:
        ended = self._ledger.attempts[-1]["ended"]
        info = plugin_data_pb2.SessionEndInfo(status=_STATUSES[self._ledger.status], end_time_secs=ended)
        return self._hparams_event("_hparams_/session_end_info", session_end_info=info)

    def _hparams_event(self, tag: str, **content: Any) -> Any:
        event = Event(wall_time=self._run.created, step=0)
        # TensorBoard's helper for this imports NumPy, which would double the worker's memory.
        data = plugin_data_pb2.HParamsPluginData(**content).SerializeToString()
        event.summary.value.add(
            tag=tag,
            metadata={"plugin_data": {"plugin_name": "hparams", "content": data}},
            tensor={"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}},
        )
        return event


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def _hparam(value: Any) -> bool | float | str:
    if (isinstance(value, int) and abs(value) <= 2**53) or (
        isinstance(value, float) and math.isfinite(value)
    ):
        return value
    return _spelled(value)
