import errno
import math
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import pytest
from cli_support import flip_a_byte, segment, start, write, write_newer_run

import trackhub
from trackhub._journal import frames
from trackhub._journal.folder import RunFolder
from trackhub._reading import outline, outline_cache, series


def train(run, steps, value=1.0):
    for _ in range(steps):
        run.step({"loss": value})


@pytest.fixture
def bytes_read(monkeypatch):
    """Counts the journal's bytes that are decoded, other than its head."""
    read, counted = frames.read, []

    def counting(*arguments):
        for record, name, begin, end in read(*arguments):
            if record.kind != "start":
                counted.append(end - begin)
            yield record, name, begin, end

    monkeypatch.setattr(frames, "read", counting)
    return counted


def test_a_run_is_found_by_id_name_and_folder():
    with start(
        name="first", group="g", tags=["a"], config={"opt": {"lr": 1, "b": 2}}, dir="elsewhere"
    ) as run:
        run.log_params({"opt": {"lr": 3}})
        run.log_summary({"acc": 0.5, "note": "good"})
    for found in (
        trackhub.read("one", dir="elsewhere"),
        trackhub.read("first", dir="elsewhere"),
        trackhub.read(run.dir),
    ):
        assert (found.id, found.project, found.name, found.group) == ("one", "demo", "first", "g")
        assert (found.tags, found.created, found.dir) == (("a",), run.created, run.dir)
        assert found.params == {"opt": {"lr": 3, "b": 2}}
        assert found.summary == {"acc": 0.5, "note": "good"}
        assert found.series_names == ()


def test_what_cannot_be_read_says_why():
    for id in ("a", "b"):
        with start(id, name="twin") as run:
            train(run, 1)
    write_newer_run("new")
    for reference, words in [("twin", "2 runs are called"), ("twim", "no run"), ("new", "Upgrade trackhub")]:
        with pytest.raises(trackhub.SetupError, match=words):
            trackhub.read(reference)
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        trackhub.read("a").series("los")


def test_status_follows_the_last_attempt():
    with pytest.raises(ZeroDivisionError), start():
        assert trackhub.read("one").status == "running"
        raise ZeroDivisionError
    assert trackhub.read("one").status == "failed"
    with start():
        assert trackhub.read("one").status == "running"
    assert trackhub.read("one").status == "finished"
    script = "import os, trackhub; trackhub.start(id='one', trackers=[]).step({'x': 1}); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (trackhub.read("one").status, trackhub.read("one").series("x")) == ("killed", [(1, 1)])


def test_series_are_ordered_by_step_and_keep_their_values():
    with start() as run:
        for step, value in [(5, 2**53 + 1), (1, math.inf), (5, 0.5), (3, math.nan)]:
            run.log({"x": value}, step=step)
    assert repr(trackhub.read("one").series("x")) == f"[(1, inf), (3, nan), (5, {2**53 + 1}), (5, 0.5)]"


def test_rewinds_remove_the_points_that_they_put_out_of_date():
    with start() as run:
        train(run, 2)
        early = run.state_dict()
        train(run, 2)
        late = run.state_dict()
        run.step({"loss": 1.0, "abandoned": 1})
    with start(resume=late) as run:
        train(run, 2, 2.0)
    assert [value for _, value in trackhub.read("one").series("loss")] == [1, 1, 1, 1, 2, 2]
    with start(resume=early) as run:
        train(run, 1, 3.0)
    assert trackhub.read("one").series("loss") == [(1, 1), (2, 1), (3, 3)]
    assert trackhub.read("one").series_names == ("loss",)


def test_a_reading_stays_as_it_was_while_the_run_goes_on():
    with start() as run:
        train(run, 1)
        before = trackhub.read("one")
        train(run, 1)
    assert (before.status, before.series("loss")) == ("running", [(1, 1.0)])


def test_artifacts_have_the_logged_bytes_and_an_alias_has_one_version():
    with start() as run:
        for text, score in [("a", 2), ("b", 1), ("c", 3)]:
            run.log_checkpoint(write("last.pt", text), score=score, mode="min", name="ckpt")
        run.log_artifact(write("m", "old"), aliases=["prod", "first"])
        run.log_artifact(write("m", "new"), aliases=["prod"])
        while_live = trackhub.read("one")
    for recorded in (while_live, trackhub.read("one")):
        assert {(each.name, each.aliases, each.path.read_bytes()) for each in recorded.artifacts} == {
            ("ckpt", ("best",), b"b"),
            ("ckpt", ("last",), b"c"),
            ("m", ("first",), b"old"),
            ("m", ("prod",), b"new"),
        }


def test_a_moved_run_points_at_no_file_outside_it():
    with start() as run:
        run.log_artifact(write("mine.txt", "x"), copy=False)
    assert trackhub.read("one").artifacts[0].path == Path("mine.txt").absolute()
    moved = Path(shutil.copytree(run.dir, "moved")).absolute()
    assert trackhub.read(moved).artifacts[0].path.is_relative_to(moved)


def test_dataframe_has_a_row_per_step():
    with start() as run:
        run.log({"a": 1.0}, step=2)
        run.log({"a": 2.0, "b": 5.0}, step=1)
        run.log({"a": 3.0}, step=2)
    frame = trackhub.read("one").dataframe()
    assert (frame.index.name, list(frame.index), list(frame["a"])) == ("step", [1, 2], [2.0, 3.0])
    assert frame["b"].isna().tolist() == [False, True]
    assert list(trackhub.read("one").dataframe("b").columns) == ["b"]
    start("empty").finish()
    assert trackhub.read("empty").dataframe().empty


def test_damage_is_reported_and_the_rest_is_read(caplog):
    with start() as run:
        train(run, 500)
    flip_a_byte()
    for _ in ("from the journal", "from the cache"):
        caplog.clear()
        assert len(trackhub.read("one").series("loss")) == 499
        assert "is damaged" in caplog.text


def test_only_what_is_new_is_read_again(bytes_read):
    with start(config={"a": math.inf}) as run:
        train(run, 500)
        run.log_checkpoint(write("last.pt", "a"))
        trackhub.read("one")
        bytes_read.clear()
        assert trackhub.read("one").params == {"a": math.inf}
        assert not bytes_read
        size = segment().stat().st_size
        train(run, 10, 2.0)
        run.log_checkpoint(write("last.pt", "b"))
    recorded = trackhub.read("one")
    assert sum(bytes_read) == segment().stat().st_size - size
    assert (recorded.status, len(recorded.series("loss"))) == ("finished", 510)
    assert [each.path.read_bytes() for each in recorded.artifacts] == [b"b"]


def test_a_cache_is_never_believed_over_the_journal():
    with start() as run:
        train(run, 500)
        state = run.state_dict()
        run.step({"abandoned": 1})
    assert trackhub.read("one").series_names == ("loss", "abandoned")
    cache = run.dir / outline_cache.CACHE
    cache.write_bytes(cache.read_bytes().replace(b"abandoned", b"abandoneD"))
    assert trackhub.read("one").series_names == ("loss", "abandoned")
    with start(resume=state) as resumed:
        resumed.step()
        resumed.finish("failed")
    assert (trackhub.read("one").status, trackhub.read("one").series_names) == ("failed", ("loss",))
    segment().with_name("0002.journal").unlink()
    assert trackhub.read("one").status == "finished"
    os.truncate(segment(), 9000)
    assert trackhub.read("one").status == "killed"


def test_a_read_only_folder_can_be_read(monkeypatch):
    with start() as run:
        train(run, 500)

    # Permissions would not stop root.
    def refuse_writing(path, mode="r", *more, open=Path.open, **keywords):
        if "w" in mode:
            raise OSError(errno.EROFS, "Read-only file system")
        return open(path, mode, *more, **keywords)

    monkeypatch.setattr(Path, "open", refuse_writing)
    assert len(trackhub.read("one").series("loss")) == 500
    assert [path.name for path in run.dir.iterdir()] == ["journal"]


def test_the_journal_is_streamed(monkeypatch):
    monkeypatch.setattr(series, "_CHUNK_VALUES", 2000)
    with start() as run:
        for step in range(8000):
            run.step({f"{'long' * 20}/{number}": step / 2 for number in range(5)})
    tracemalloc.start()
    trackhub.read("one")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < segment().stat().st_size / 2


@pytest.mark.parametrize("seed", range(3))
def test_a_sketch_is_small_and_true_however_its_points_arrive(seed):
    chance = random.Random(seed)
    steps = list(range(10**9, 10**9 + 20_000))
    if seed:
        chance.shuffle(steps)
    sketch = series.Sketch()
    while steps:
        count = chance.randint(1, 2000)
        part, steps = steps[:count], steps[count:]
        sketch.add(part, [-2.0 * step for step in part])
    end = 10**9 + 19_999
    assert (sketch.count, sketch.last, sketch.lowest) == (20_000, (end, -2.0 * end), (end, -2.0 * end))
    assert 100 < len(sketch.curve()) < 300
    assert all(value == pytest.approx(-2 * step, abs=0.01) for step, value in sketch.curve())


def test_help_imports_nothing_heavy():
    script = (
        "import sys\nfrom trackhub._cli import main\ntry: main()\n"
        "finally: print({'rich', 'pandas', 'numpy', 'trackhub._reading.outline'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True)
    assert "verify" in out.stdout
    assert out.stdout.endswith("set()\n")


def test_media_are_those_that_no_rewind_has_put_out_of_date():
    with start() as run:
        run.step({"note": trackhub.Text("kept")})
        state = run.state_dict()
        run.step({"note": trackhub.Text("abandoned" * 1000)})
    assert len(trackhub.read("one").media) == 2
    with start(resume=state) as run:
        run.step({"note": trackhub.Text("again")})
    found = [(each.name, each.step, each.value.text) for each in trackhub.read("one").media]
    assert found == [("note", 1, "kept"), ("note", 2, "again")]


def test_the_error_stands_until_the_run_goes_on():
    with pytest.raises(KeyError), start() as run:
        train(run, 500)
        raise KeyError("label")
    assert trackhub.read("one").error.rstrip().endswith("KeyError: 'label'")
    with start() as run:
        run.log_artifact(write("report", "x"))
    assert "KeyError" in trackhub.read("one").error
    with start() as run:
        train(run, 1)
        assert trackhub.read("one").error is None
        run.finish("failed")
    assert trackhub.read("one").error is None


def test_a_cache_from_an_earlier_release_is_rebuilt(monkeypatch):
    with start() as run:
        train(run, 500)
        run.log({"note": trackhub.Text("x")})
    folder = RunFolder(run.dir)
    earlier = msgspec.structs.replace(outline.outline_of(folder), media=[])
    with monkeypatch.context() as patch:
        patch.setattr(outline_cache, "_FORMAT", 2)
        outline_cache.store(folder, earlier)
    assert len(trackhub.read("one").media) == 1
