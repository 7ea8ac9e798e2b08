"""Exactly once: the hooks are called as a worker would call them, and cut off or repeated."""

import copy
import itertools
import json
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard_store import notes, read_run, values_in
from trackhub_tensorboard import TensorBoardTracker

from trackhub import Image, Text
from trackhub.plugin import Artifact, Media, RecordId, Row, digest


def info(started, state=None):
    return SimpleNamespace(
        id="job",
        project="p",
        name="n",
        group=None,
        tags=(),
        parent=None,
        edit_only=False,
        created=100.0,
        started=started,
        environment={},
        state=state or {},
        warn=print,
    )


def attempt(started, steps, status, rewind=None):
    """Return the attempt's start and its batches, each a list of calls. Its start doubles as every value."""
    positions = itertools.count()

    def stamp(step):
        position = next(positions)
        return {"id": RecordId(f"s{started}", position), "step": step, "time": started + 1.0 + position}

    weights = Path(f"{started}/w.pt")
    weights.parent.mkdir(exist_ok=True)
    weights.write_bytes(b"%d" % started)
    rows = [Row(**stamp(step), epoch=None, values={"a": started}) for step in steps]
    media = Media(**stamp(max(steps)), epoch=None, name="t", value=Text("t"))
    file = {"type": "model", "path": weights, "order": (float(started), 1)}
    best = Artifact(**stamp(0), **file, name="checkpoint", slot="best", aliases=["best"])
    model = Artifact(**stamp(0), **file, name="model", aliases=["live"])
    first = [
        lambda tracker, run: tracker.on_params({"lr": 0}),
        lambda tracker, run: tracker.on_params({"lr": started}),
        lambda tracker, run: rewind is None or tracker.on_rewind(run, rewind, started + 0.5, []),
        lambda tracker, run: tracker.on_scalars(rows[:2]),
    ]
    second = [
        lambda tracker, run: tracker.on_scalars(rows[2:]),
        lambda tracker, run: tracker.on_media(media),
        lambda tracker, run: tracker.on_artifact(run, best),
        lambda tracker, run: tracker.on_artifact(run, model),
        lambda tracker, run: tracker.on_summary({"score": -1}, started + 20.0),
        lambda tracker, run: tracker.on_summary({"score": started}, started + 21.0),
        lambda tracker, run: tracker.on_run_end(status, started + 50.0, False),
    ]
    return float(started), [first, second]


def deliver(root, started, batches, cursor=None):
    done, state = json.loads(cursor.read_bytes()) if cursor and cursor.exists() else (0, {})
    tracker, run = TensorBoardTracker(dir=root), info(started, copy.deepcopy(state))
    tracker.on_open(run)
    for number, calls in enumerate(batches[done:], done + 1):
        for call in calls:
            call(tracker, run)
        tracker.on_flush()
        if cursor:
            cursor.with_suffix(".new").write_bytes(json.dumps([number, run.state]).encode())
            cursor.with_suffix(".new").replace(cursor)
    tracker.on_close()


@pytest.fixture
def old():
    return attempt(100, [1, 2, 3, 4, 5], "killed")


@pytest.fixture
def new():
    return attempt(200, [3, 6, 4], "finished", rewind=2)


def assert_complete(root):
    folder = Path(root, "p/n@job")
    run = read_run(folder)
    assert run.series == {"a": [(1, 100), (2, 100), (3, 200), (4, 200), (6, 200)]}
    assert (run.status, run.params, run.summary) == ("finished", {"lr": 200}, {"score": 200})
    assert run.media == {"t": [6]}
    assert sorted(run.files["w.pt"]) == [b"100", b"200", b"200"]
    versions = json.loads((folder / "artifacts/model/versions.json").read_bytes())
    assert [each["attempt"] for each in versions if each["aliases"]] == [200]
    held = TensorBoardTracker(dir=root).on_read_back(info(200))
    assert (held.series, held.params, held.status) == (run.series, run.params, run.status)
    assert held.artifacts == dict.fromkeys(
        [("checkpoint", "best"), ("model", None)], digest(Path("200/w.pt"))
    )


def everything_in(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_starting_over_changes_nothing(old, new):
    deliver("runs", *old)
    deliver("runs", *new)
    assert_complete("runs")
    before = everything_in("runs")
    deliver("runs", *old)
    deliver("runs", *new)
    assert everything_in("runs") == before


def test_an_old_attempt_that_is_synced_late(old, new):
    deliver("runs", *new)
    deliver("runs", *old)
    assert_complete("runs")


def test_two_attempts_at_once(old, new):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: deliver("runs", *each), [old, new]))
    assert_complete("runs")


def die_at_file_operation(number):
    operations = itertools.count()

    def hook(event, _):
        if event.startswith(("open", "os.rename", "os.truncate", "os.remove")) and next(operations) == number:
            os._exit(9)

    sys.addaudithook(hook)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_death_at_any_file_operation(old, new):
    deliver("whole", *old)
    shutil.copytree("whole", "before")
    deliver("whole", *new)
    history = notes(Path("whole/p/n@job"), "params")
    for number in itertools.count():
        root, cursor = shutil.copytree("before", f"runs-{number}"), Path(f"cursor-{number}")
        if not (pid := os.fork()):
            try:
                die_at_file_operation(number)
                deliver(root, *new, cursor)
            finally:
                os._exit(1 if sys.exc_info()[0] else 0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, 9)
        deliver(root, *new, cursor)
        assert_complete(root)
        assert notes(Path(root, "p/n@job"), "params") == history
        if code == 0:
            break
    assert number > 30


def test_a_torn_tail_hides_nothing_that_follows(old, new):
    deliver("runs", *old)
    [events] = Path("runs").rglob("*tfevents*")
    events.write_bytes(events.read_bytes() + b"\x40\0\0\0\0\0\0\0torn")
    deliver("runs", *new)
    assert_complete("runs")


def test_a_folder_that_is_deleted_during_training_can_be_filled_again(old):
    started, (first, second) = old
    deliver("runs", started, [first, [lambda *_: shutil.rmtree("runs")], second])
    assert read_run(Path("runs/p/n@job")).series["a"] == [(3, 100), (4, 100), (5, 100)]
    deliver("runs", *old)
    assert read_run(Path("runs/p/n@job")).series["a"] == [(step, 100) for step in range(1, 6)]


def test_event_files_without_their_ledger_are_left_alone(old, new):
    deliver("runs", *old)
    Path("runs/p/n@job/trackhub.json").unlink()
    [events] = Path("runs").rglob("*tfevents*")
    before = events.read_bytes()
    deliver("runs", *new)
    assert events.read_bytes() == before


def test_points_have_their_original_times(old):
    deliver("runs", *old)
    times = [event.wall_time for event, value in values_in(Path("runs/p/n@job")) if value.tag == "a"]
    assert times == [101, 102, 103, 104, 105]


def test_reading_back_shows_events_that_a_kill_kept_out_of_the_ledger(old):
    deliver("runs", *old)
    whole = TensorBoardTracker().on_read_back(info(old[0])).series
    [path] = Path("runs").rglob("trackhub.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"size": 0}), encoding="utf-8")
    assert whole["a"] and TensorBoardTracker().on_read_back(info(old[0])).series == whole


def test_reading_back_an_unknown_run_creates_nothing():
    assert TensorBoardTracker().on_read_back(info(1)) is None
    assert not Path("runs").exists()


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_appends_rewinds_and_late_steps(seed, monkeypatch):
    # As in a long run, most of the file is then copied without being parsed.
    monkeypatch.setattr("trackhub_tensorboard._store.event_file._MARK_EVERY_BYTES", 150)
    chance, clock, expected = random.Random(seed), 0, []
    tracker = TensorBoardTracker()
    tracker.on_open(info(100))
    for number in range(120):
        action = chance.random()
        if action < 0.06:
            clock = max(0, clock - chance.randrange(8))
            tracker.on_rewind(None, clock, 101.0 + number, [])
            expected = [point for point in expected if point[1] <= clock]
        else:
            clock += 1
            name, step = chance.choice("ab"), clock if action > 0.15 else chance.randrange(clock + 5)
            row = Row(
                id=RecordId("s", number), step=step, epoch=None, time=101 + number, values={name: number}
            )
            tracker.on_scalars([row])
            expected.append((name, step, number))
        if chance.random() < 0.7:
            tracker.on_flush()
    tracker.on_flush()
    tracker.on_close()
    series = read_run(Path("runs/p/n@job")).series
    assert [(name, *point) for name in "ab" for point in series[name]] == sorted(expected)


def test_the_checksum_of_a_large_record_satisfies_tensorboard():
    image = Image(np.random.default_rng(0).integers(0, 256, (1450, 1451), dtype=np.uint8))
    media = Media(id=RecordId("s", 0), step=1, epoch=None, time=101, name="i", value=image)
    deliver("runs", 100, [[lambda tracker, _: tracker.on_media(media)]])
    [stored] = [value.image for _, value in values_in(Path("runs/p/n@job")) if value.tag == "i"]
    assert stored.encoded_image_string == image.data
