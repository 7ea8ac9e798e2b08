"""Calling `on_read_back`, `on_fetch` and `on_promote`. In a worker, since an SDK may hang, print or exit."""

from __future__ import annotations

import contextlib
import time

import msgspec

from trackhub._workers.process import Context, WorkerProcess, reserve_standard_streams
from trackhub._workers.protocol import Ask, Reply
from trackhub._workers.questions import Answer, Question


class Readers(contextlib.AbstractContextManager["Readers"]):
    """One worker per plugin, kept from run to run, since an SDK takes seconds to import."""

    def __init__(self, timeout: float) -> None:
        reserve_standard_streams()
        self._timeout = timeout
        self._workers: dict[str, WorkerProcess] = {}
        self._silent: set[tuple[str, str]] = set()

    def ask(self, question: Question) -> Answer:
        plugin, location = question.target.choice.plugin, question.target.location
        late = Answer(error=f"it did not answer within {self._timeout:g} s (see --timeout)")
        if (plugin, location) in self._silent:
            return late
        if plugin not in self._workers:
            # The worker's own deadline matters only if this process is killed.
            self._workers[plugin] = WorkerProcess(plugin, Context.current(), deadline=self._timeout + 10)
        worker, deadline = self._workers[plugin], time.monotonic() + self._timeout
        worker.send(Ask(msgspec.msgpack.encode(question, enc_hook=str)))
        status = None
        while status is None and time.monotonic() < deadline:
            worker.wait_for_pipes(0.1)
            status = worker.exit_status()
            for message in worker.exchange():
                if isinstance(message, Reply):
                    return msgspec.msgpack.decode(message.answer, type=Answer)
        self._workers.pop(plugin).kill()
        if status is not None:
            return Answer(error=f"the process that read it ended with status {status}")
        self._silent.add((plugin, location))
        return late

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for worker in self._workers.values():
            worker.dismiss()
        for worker in self._workers.values():
            worker.kill(patience=0 if kind else 5)
