"""What `verify`, `clean`, `fetch` and `promote` ask of a tracker, and how its worker answers."""

from __future__ import annotations

import os
from array import array
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base.messages import describe
from trackhub._contract.data import Artifact, ReadBack
from trackhub._contract.info import Identity, RunInfo
from trackhub._setup.discovery import Installed
from trackhub._setup.targets import Target
from trackhub._values.params import text_of


class Fetch(msgspec.Struct, tag=True):
    """Which file a tracker is to write, and where."""

    name: str
    slot: str | None
    path: bytes


class Promote(msgspec.Struct, tag=True):
    """The arguments of `on_promote`."""

    artifact: Artifact
    model: str
    alias: str | None


class Question(msgspec.Struct):
    folder: bytes
    target: Target
    identity: Identity
    state: dict[str, Any]
    task: Fetch | Promote | None = None
    """None asks to read the run back. After a fetch, the answer's `has_run` tells whether the file was there."""


class Answer(msgspec.Struct, kw_only=True):
    """A `ReadBack`, packed to be sent between processes."""

    error: str | None = None
    has_run: bool = True
    series: dict[str, tuple[bytes, bytes]] | None = None
    """Steps as 64-bit integers, and values as doubles."""
    params: dict[str, Any] | None = None
    status: str | None = None
    artifacts: list[tuple[str, str | None, str | None]] | None = None
    limits: frozenset[str] = frozenset()
    kinds: frozenset[str] | None = None
    summary: dict[str, Any] | None = None
    media: list[tuple[str, int]] | None = None
    versions: dict[str, list[str | None]] | None = None
    name: str | None = None
    tags: list[str] | None = None
    note: str | None = None
    error_text: str | None = None
    console: str | None = None
    packages: list[str] | None = None
    axes: dict[str, str] | None = None
    tables: dict[str, str] | None = None
    inputs: list[tuple[str, str | None]] | None = None
    promoted: str | None = None
    """What `on_promote` returned."""

    def part(self, part: str) -> Any:
        """Return a field by its name in `ReadBack`. Its `error` is `error_text` here, as `error` is a failed call."""
        return getattr(self, "error_text" if part == "error" else part)


def answer(question: bytes) -> bytes:
    """Answer an encoded `Question`. Both are MessagePack, since JSON holds neither NaN nor every path."""
    try:
        result = _answer(
            msgspec.msgpack.decode(question, type=Question, dec_hook=lambda kind, path: kind(path))
        )
        encoded = msgspec.msgpack.encode(result, enc_hook=str)
        msgspec.msgpack.decode(encoded, type=Answer)  # A plugin may have returned the wrong types.
    except (Exception, SystemExit) as error:
        return msgspec.msgpack.encode(Answer(error=text_of(describe(error))))
    return encoded


def _answer(question: Question) -> Answer:
    plugin = Installed().get(question.target.choice.plugin)
    plugin.preload()
    run = RunInfo(question.identity, Path(os.fsdecode(question.folder)), question.state, lambda _: None)
    hooks = plugin.build(question.target.options)
    if isinstance(task := question.task, Promote):
        return Answer(promoted=hooks.call("on_promote", run=run, **msgspec.structs.asdict(task)))
    if fetch := task:
        path = Path(os.fsdecode(fetch.path))
        return Answer(
            has_run=bool(hooks.call("on_fetch", run=run, name=fetch.name, slot=fetch.slot, path=path))
        )
    return packed(hooks.call("on_read_back", run=run))


def packed(held: ReadBack | None) -> Answer:
    if held is None:
        return Answer(has_run=False)
    answer = Answer(
        status=held.status,
        limits=frozenset(held.limits),
        kinds=None if held.kinds is None else frozenset(held.kinds),
        name=held.name,
        tags=None if held.tags is None else list(held.tags),
        note=held.note,
        error_text=held.error,
        console=held.console,
        packages=None if held.packages is None else list(held.packages),
        axes=None if held.axes is None else dict(held.axes),
        tables=None if held.tables is None else dict(held.tables),
        inputs=None if held.inputs is None else list(held.inputs),
    )
    if held.series is not None:
        answer.series = {
            name: (
                array("q", (step for step, _ in points)).tobytes(),
                array("d", (value for _, value in points)).tobytes(),
            )
            for name, points in held.series.items()
        }
    if held.params is not None:
        answer.params = dict(held.params)
    if held.artifacts is not None:
        answer.artifacts = [(name, slot, digest) for (name, slot), digest in held.artifacts.items()]
    if held.summary is not None:
        answer.summary = dict(held.summary)
    if held.media is not None:
        answer.media = [(name, int(step)) for name, step in held.media]
    if held.versions is not None:
        answer.versions = {name: list(digests) for name, digests in held.versions.items()}
    return answer
