"""What reaches the disk and the trackers when a power cut or a scheduler leaves little time."""

import os
import signal
from pathlib import Path

import pytest
from probe import Seen
from scripts import descendants, eventually, install, running

import trackhub
from trackhub import hookimpl
from trackhub._reading.lookup import runs_in
from trackhub.plugin import write_atomically

BACKLOG = """
    run = trackhub.start(trackers=["laggard"])
    values = {f"m{number}": 0.5 for number in range(100)}
    for _ in range(20_000):
        run.step(values)
    print(flush=True)
    if sys.argv[1] == "finished":
        run.finish()
    time.sleep(600)
"""


@pytest.mark.parametrize("status", ["killed", "finished"])
def test_at_a_scheduler_s_sigterm_the_status_goes_ahead_of_two_million_points(site, status):
    install(site, "laggard", {"laggard": "probe:Laggard"})
    with running(BACKLOG, status) as trainer:
        workers = descendants(trainer.pid)
        try:
            if status == "finished":
                eventually(lambda: not runs_in(Path(".trackhub"))[0].is_live())
                batches = len(eventually(lambda: Seen().of("rows")))
                eventually(lambda: len(Seen().of("rows")) > batches + 3)
                assert not Seen().of("early_status")
            for process in (trainer, *workers):
                process.send_signal(signal.SIGTERM)
            assert [each["status"] for each in eventually(lambda: Seen().of("early_status"))] == [status]
            assert sum(each["count"] for each in Seen().of("rows")) < 20_000
        finally:
            for worker in workers:
                worker.kill()


@pytest.fixture
def synced(monkeypatch):
    """What each file held when it was synced, and what `ledger` held then."""
    seen = []
    ledger = Path("ledger")
    ledger.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((os.fstat(fd).st_size, ledger.read_bytes())))
    return seen


def test_new_content_is_on_the_disk_before_it_replaces_the_old(synced):
    write_atomically(Path("ledger"), b"newer")
    assert synced == [(5, b"old")]


class Ledger:
    @hookimpl
    def on_flush(self):
        write_atomically(Path("ledger"), b"newer")


def test_a_logging_call_never_waits_for_the_disk(site, synced):
    install(site, "ledger", {"ledger": f"{__name__}:Ledger"})
    with trackhub.start(trackers={"ledger": {"inline": True}}) as run:
        synced.clear()
        run.step({"loss": 1})
        assert Path("ledger").read_bytes() == b"newer"
        assert synced == []
    assert (5, b"newer") in synced
