"""What reaches the disk and the trackers when a power cut or a scheduler leaves little time."""

import contextlib
import os
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest
from probe import Seen
from scripts import descendants, eventually, install, running

import trackhub
from trackhub import hookimpl
from trackhub._reading.lookup import runs_in
from trackhub.plugin import write_atomically

BACKLOG = """
    run = trackhub.start(trackers=[sys.argv[2]])
    values = {f"m{number}": 0.5 for number in range(100)}
    for _ in range(20_000):
        run.step(values)
    print(flush=True)
    if sys.argv[1] == "finished":
        run.finish()
    time.sleep(600)
"""


@contextlib.contextmanager
def backlog(status, tracker):
    """Yield what sends SIGTERM to the whole job, as a scheduler does. Its SIGKILL follows the block."""
    with running(BACKLOG, status, tracker) as trainer:
        workers = descendants(trainer.pid)
        try:
            yield lambda: [each.send_signal(signal.SIGTERM) for each in (trainer, *workers)]
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()


def in_mlflow(query):
    with (
        contextlib.suppress(sqlite3.OperationalError),  # The worker may still be making the database.
        contextlib.closing(sqlite3.connect("file:mlflow.db?mode=ro", uri=True)) as database,
    ):
        return database.execute(query).fetchall()


@pytest.mark.slow
def test_at_sigterm_mlflow_gets_the_status_ahead_of_two_million_points():
    with backlog("killed", "mlflow") as terminate:
        eventually(lambda: in_mlflow("select status from runs") == [("RUNNING",)])
        terminate()
        eventually(lambda: in_mlflow("select status from runs") == [("KILLED",)])
        [(points,)] = eventually(lambda: in_mlflow("select count(*) from metrics"))
        assert points < 2_000_000


def test_finished_goes_ahead_of_the_points_only_at_sigterm(site):
    install(site, "laggard", {"laggard": "probe:Laggard"})
    with backlog("finished", "laggard") as terminate:
        eventually(lambda: not runs_in(Path(".trackhub"))[0].is_live())
        batches = len(eventually(lambda: Seen().of("rows")))
        eventually(lambda: len(Seen().of("rows")) > batches + 3)
        assert not Seen().of("early_status")
        terminate()
        assert [each["status"] for each in eventually(lambda: Seen().of("early_status"))] == ["finished"]
        assert sum(each["count"] for each in Seen().of("rows")) < 20_000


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
