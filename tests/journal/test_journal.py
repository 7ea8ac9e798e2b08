"""The journal under damage, a full disk and other versions."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
from cli_support import cli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from probe import Seen
from scripts import command, script

import trackhub
from trackhub._journal import frames
from trackhub._run.opening import open_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
quick = settings(
    max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def read(data):
    Path("segment").write_bytes(data)
    damage = []
    entries = frames.read(Path("segment"), 0, len(data), damage.append)
    return [(record, start, end) for record, _, start, end in entries], damage


@pytest.fixture
def segment():
    with trackhub.start(id="run", trackers=[]) as run:
        for step in range(1, 21):
            run.step({"loss": float(step)})
    return run.dir / "journal/0001.journal"


@quick
@given(st.data())
def test_a_journal_cut_at_any_byte_reads_as_a_prefix(segment, data):
    whole = segment.read_bytes()
    cut = data.draw(st.integers(0, len(whole)))
    assert read(whole[:cut]) == ([entry for entry in read(whole)[0] if entry[2] <= cut], [])


@quick
@given(st.data())
def test_a_flipped_bit_costs_one_record_and_is_reported(segment, data):
    damaged = bytearray(segment.read_bytes())
    entries, _ = read(damaged)
    position = data.draw(st.integers(0, entries[-1][1] - 1))
    damaged[position] ^= 1 << data.draw(st.integers(0, 7))
    found, damage = read(damaged)
    assert found == [entry for entry in entries if not entry[1] <= position < entry[2]]
    assert len(damage) == 1


def test_sync_delivers_around_damage_and_a_torn_tail(site, segment):
    data = bytearray(segment.read_bytes())
    entries, _ = read(data)
    data[20] ^= 1
    data[entries[6][1] + 15] ^= 1
    segment.write_bytes(data[:-5])
    assert command("sync", "run", "--to", "probe").stderr.count("is damaged") == 2
    assert [step for step, _ in Seen().series("loss")] == [1, 2, 3, 4, *range(6, 21)]
    assert Seen().statuses == ["killed"]
    assert command("sync").stdout == "Nothing is pending.\n"


def test_a_newer_format_is_refused_and_left_untouched(site, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(open_run, "FORMAT", 3)
        trackhub.start(id="future", trackers=[]).finish()
    journal = Path(".trackhub/future/journal")
    before = {path: path.read_bytes() for path in journal.glob("*.journal")}
    assert "Upgrade trackhub" in command("sync", "future", "--to", "probe", status=1).stderr
    with pytest.raises(trackhub.SetupError, match="journal format 3"):
        trackhub.start(id="future", trackers=[])
    assert {path: path.read_bytes() for path in journal.glob("*.journal")} == before


FULL_DISK = """
    import resource, signal
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with open("big.bin", "wb") as file:
        file.write(bytes(1_000_000))
    with trackhub.start(id="run", trackers=[]) as run:
        while b"send_diff" not in (journal := (run.dir / "journal/0001.journal").read_bytes()):
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(journal) + 2000, resource.RLIM_INFINITY))
        for _ in range(200):
            run.step({"loss": 1.0})
        run.log_checkpoint("big.bin")
        run.flush()
        if sys.argv[1] == "freed":
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""


def test_a_disk_that_is_full_for_a_while_loses_no_point(site):
    done = script(FULL_DISK, "freed")
    assert done.stderr.count("Cannot write to") == 1
    assert "big.bin is not copied" in done.stderr
    assert list(Path(".trackhub/run").glob("files/*")) == []
    command("sync", "run", "--to", "probe")
    assert (len(Seen().series("loss")), Seen().statuses) == (200, ["finished"])
    assert Seen().slots == {("checkpoint", "last"): "\0" * 1_000_000}


def test_a_disk_that_stays_full_keeps_training_alive_and_counts_the_loss(site):
    done = script(FULL_DISK, "full")
    command("sync", "run", "--to", "probe")
    kept = len(Seen().series("loss"))
    assert 0 < kept < 200
    assert f"{200 - kept + 2} records could not be written" in done.stderr
    assert (trackhub.read("run").status, Seen().statuses) == ("finished", ["finished"])
    loss = f"{200 - kept + 2} records lost"
    assert loss in cli("runs").err
    assert cli("runs", "--json").json[0]["lost"] == {"records": 200 - kept + 2, "files": 0}
    verdict = cli("verify", "run")
    assert verdict.status == 1 and "journal: differs" in verdict.out and loss in verdict.out


@pytest.mark.parametrize("is_offered", [True, False], ids=["local disk", "network share"])
def test_on_macos_a_flush_asks_the_drive_to_write(monkeypatch, is_offered):
    calls = []

    def control(fd, request):
        calls.append(request)
        if not is_offered:
            raise OSError(errno.ENOTSUP, "not supported")

    with trackhub.start(trackers=[]) as run, monkeypatch.context() as macos:
        macos.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        macos.setattr(fcntl, "fcntl", control)
        macos.setattr(os, "fsync", lambda fd: calls.append("fsync"))
        run.flush()
        assert calls == ([51] if is_offered else [51, "fsync"])


@pytest.mark.parametrize(
    ("format", "forks_losses", "bases_status"),
    [(1, [(3, 9)], "finished"), (2, [(1, 3), (2, 2), (3, 9)], "failed")],
)
def test_stored_forks_and_rewinds_keep_their_meaning(format, forks_losses, bases_status):
    """Both were written by `tests/fixtures/forks/make.py`. In format 1, its last score took the run over."""
    shutil.copytree(FIXTURES / f"forks/format-{format}", ".trackhub")
    base, fork = trackhub.read("base"), trackhub.read("fork")
    assert (fork.forked_from, fork.series("loss")) == (("base", 2), forks_losses)
    assert (base.series("loss"), base.status) == ([(1, 3), (2, 2), (3, 5)], bases_status)
    assert base.summary["best/loss"] == {1: 1, 2: 2}[format]


def test_format_1_still_opens_whole(start):
    """The fixture was written by the first release. Never write it again: add one for each new format."""
    shutil.copytree(FIXTURES / "format-1/run", ".trackhub/format-1")
    command("sync", "format-1", "--to", "probe")
    seen = Seen()
    opened = seen.of("open")[0]
    assert [opened[key] for key in ("project", "name", "group", "tags")] == [
        "fixtures",
        "first",
        "formats",
        ["v1"],
    ]
    assert seen.series("loss") == [(1, 4.0), (2, 3.0), (3, 2.0), (4, 1.0), (3, 2.5), (4, 1.5)]
    assert (seen.series("guest"), seen.series("epoch")) == ([(4, 7)], [(2, 0), (4, 1)])
    assert [each["params"] for each in seen.of("params")] == [{"optimizer": {"lr": 0.1}}, {"epochs": 2}]
    kinds = ["Image", "Histogram", "Table", "ConfusionMatrix", "Curve", "Text"]
    assert [each["kind"] for each in seen.of("media")] == kinds
    assert seen.slots == {
        ("notes", None): "a note",
        ("checkpoint-loss-min", "best"): "step 4",
        ("checkpoint-loss-min", "top-2"): "step 2",
        ("checkpoint-loss-min", "last"): "step 4",
    }
    assert seen.summary == {"best/loss": 1.5, "best_step/loss": 4, "verdict": "good"}
    assert seen.statuses == ["killed", "finished"]

    class Counter:
        @trackhub.hookimpl
        def on_train_start(self, run):
            run.extras.update(run.state)

    state = json.loads((FIXTURES / "format-1/state.json").read_text(encoding="utf-8"))
    with start(resume=state, plugins=[Counter()], trackers=[], dir="empty") as run:
        assert (run.id, run.name, run.global_step, list(run.epochs(3))) == ("format-1", "first", 2, [1, 2])
        run.log_checkpoint(__file__, metric="loss", mode="min", score=9.0)
        assert run.state_dict()["checkpoints"][0]["top"][0]["score"] == 3.0
    assert run.extras == {"steps": 2}
