"""The tests that every tracker plugin should pass."""

import contextlib
import math
import sys
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pytest

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Run, Table, Text, Video
from trackhub._base.public import public
from trackhub._journal.records import Edit
from trackhub.plugin import Status, digest
from trackhub.testing._bench import Bench

# One black pixel.
_GIF = bytes.fromhex("47494638396101000100800000000000ffffff2c00000000010001000002024401003b")


@public("trackhub.testing")
class TrackerConformance:
    """Subclass it under a name that begins with `Test`, and set `tracker`.

    Each test logs a run, inline and in a folder of its own, and compares `on_read_back` with what was logged.
    """

    tracker: ClassVar[type | str]
    """The tracker's class, installed or not, or the name of its entry point."""

    @pytest.fixture
    def tracker_options(self) -> dict[str, Any]:
        """Override this fixture to give the tracker options."""
        return {}

    @pytest.fixture
    def _bench(
        self, tracker_options: dict[str, Any], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> Iterator[Bench]:
        if not isinstance(getattr(self, "tracker", None), (type, str)):
            pytest.fail(f"Set {type(self).__name__}.tracker to your tracker's class.", False)
        bench = Bench(self.tracker, tracker_options, tmp_path, monkeypatch)
        yield bench
        bench.close()

    def test_a_training_loop(self, _bench: Bench) -> None:
        with _bench.start() as run:
            for epoch in run.epochs(2):
                _train(run, 2)
                run.log({"val/acc": epoch / 3})
            run.log_summary({"val/acc": 0.9, "verdict": "good"})
        _bench.check(run)

    def test_steps_in_any_order(self, _bench: Bench) -> None:
        with _bench.start() as run:
            for name, step, value in [
                ("a", 100, 1),
                ("b", 1, 2),
                ("a", 0, 3),
                ("a", 100, 4),
                ("b", 2**33, 5),
            ]:
                run.log({name: value}, step=step)
        _bench.check(run)

    def test_awkward_names(self, _bench: Bench) -> None:
        names = ["loss", "mem (MB)", "recall@10", "recall#10", "recall_10", "time", "time/load", "a/b", "a"]
        names += ["step", "_step", 'say "hi", twice', "two\nlines", "pérdida/损失", "=1+1", "Loss"]
        names += ["../escaped", "../../../escaped", "x" * 300, "x" * 301]
        with _bench.start() as run:
            run.step({name: float(index) for index, name in enumerate(names)})
        _bench.deliver(run)
        location = Path(_bench.location(run))
        own = location if location.is_absolute() else _bench.working_folder
        if outside := [path for path in _bench.folder.rglob("escaped*") if own not in path.parents]:
            pytest.fail(
                f"A metric's name led outside {own}, to {outside[0]}. Use safe_name or NameMap.", False
            )
        _bench.check(run)

    def test_nan_and_extreme_values(self, _bench: Bench) -> None:
        with _bench.start() as run:
            for value in (math.nan, math.inf, -math.inf, 0.0, 1e-30, 2**40, 0.1):
                run.step({"odd": value, "plain": 1.5})
        _bench.check(run)

    def test_rich_values_disturb_nothing(self, _bench: Bench) -> None:
        """They must neither raise nor cost the scalars beside them."""
        values = {
            "histogram": Histogram([1, 2, 2], bins=2),
            "table": Table([["a", 1]], columns=["name", "count"]),
            "matrix": ConfusionMatrix([0, 1], [0, 0]),
            "curve": Curve([0, 1], [0, 1]),
            "text": Text("<b>plain</b>"),
        }
        with _bench.start() as run:
            run.step({"loss": 1.0, **values})
            _train(run, 1)
        _bench.check(run)

    def test_rich_values_are_stored_once(self, _bench: Bench) -> None:
        _bench.faults.acknowledgements_lost = True
        with _bench.start() as run:
            for count in (1, 2):
                run.step(
                    {"odd name@1": Table([["a", count]], columns=["name", "count"]), "note": Text(f"{count}")}
                )
            _bench.crash(run)
        _bench.check(run, "media")

    def test_a_growing_table(self, _bench: Bench) -> None:
        """A rewind takes rows back, a column is added, and a delivery is repeated."""
        run = _bench.start()
        for count in range(4):
            checkpoint = run.state_dict()
            run.step({"odd name@1": Table([{"text": f"=1+{count}\n"}], append=True)})
        run.finish("killed")
        _bench.deliver(run)
        _bench.faults.acknowledgements_lost = True
        with _bench.start(id=run.id, resume=checkpoint) as run:
            run.step({"odd name@1": Table([{"text": "again", "reward": 1.0}], append=True)})
            _bench.crash(run)
        _bench.check(run, "tables", "media")

    def test_axes(self, _bench: Bench) -> None:
        """An axis changes no step, and adds no point."""
        with _bench.start() as run:
            run.define_axis("*", "epoch")
            run.step({"train/loss": 2.0, "tokens@1": 100})
            run.define_axis("train/*", "tokens@1")
            run.step({"train/loss": 1.5})
            run.step({"train/loss": 1.0, "tokens@1": 300, "epoch": 0})
        _bench.check(run, "series", "axes")

    def test_summary(self, _bench: Bench) -> None:
        with _bench.start() as run:
            run.step({"loss": 1.0})
            run.log_summary({"loss": 0.25, "test/acc": 0.1, "verdict": "bad"})
            run.log_summary({"test/acc": 0.9, "verdict": "good", "recall@10": 3})
        _bench.check(run, "summary")

    def test_older_versions(self, _bench: Bench) -> None:
        with _bench.start() as run:
            for type in ("model", "file"):
                for text, aliases in [("first", ["baseline"]), ("second", []), ("third", [])]:
                    run.log_artifact(_file(f"{type}.bin", text), type=type, aliases=aliases)
        _bench.check(run, "versions")

    def test_params(self, _bench: Bench) -> None:
        with _bench.start(config={"lr": 0.1, "model": {"depth": 3, "kind": "résnet"}, "amp": True}) as run:
            _train(run, 1)
            run.log_params({"model": {"width": 64}, "amp": True})
        _bench.check(run, "params")

    @pytest.mark.parametrize("status", ["finished", "failed", "killed"])
    def test_status(self, _bench: Bench, status: Status) -> None:
        run = _bench.start()
        _train(run, 1)
        run.finish(status)
        _bench.check(run, "status")

    def test_two_runs_at_once(self, _bench: Bench) -> None:
        with _bench.start(name="twin") as first, _bench.start(name="twin") as second:
            for step in range(2):
                first.step({"loss": step})
                second.step({"loss": step + 10})
        _bench.check(first)
        _bench.check(second)

    def test_a_backlog(self, _bench: Bench) -> None:
        """The rows arrive in batches, as they do in a worker."""
        _bench.faults.unreachable = True
        run = _bench.start()
        _train(run, 1200)
        _bench.faults.unreachable = False
        run.finish()
        _bench.check(run)

    def test_reopening_mid_stream(self, _bench: Bench) -> None:
        """A new instance must carry on with the same run, from `run.state`."""
        with _bench.start() as run:
            _train(run, 3)
            _bench.deliver(run)
            _bench.crash(run)
            _train(run, 3)
        _bench.check(run)

    def test_redelivery(self, _bench: Bench) -> None:
        """Rows that were stored but not acknowledged come again."""
        with _bench.start() as run:
            _train(run, 2)
            _bench.deliver(run)
            _bench.faults.acknowledgements_lost = True
            _train(run, 3)
            _bench.crash(run)
            _train(run, 2)
        _bench.check(run)

    def test_redelivery_from_the_start(self, _bench: Bench) -> None:
        """Everything comes again, and `run.state` is empty."""
        _bench.faults.acknowledgements_lost = True
        with _bench.start(config={"lr": 0.1}) as run:
            _train(run, 3)
            _bench.crash(run)
            _train(run, 2)
        _bench.check(run)

    @pytest.mark.parametrize("journals", [".trackhub", "another-machine"])
    def test_rewind(self, _bench: Bench, journals: str) -> None:
        """A resume continues the same run, also without the old journal and so with an empty `run.state`."""
        run = _bench.start()
        _train(run, 2)
        checkpoint = run.state_dict()
        _train(run, 3)
        run.finish("killed")
        _bench.deliver(run)
        with _bench.start(id=run.id, resume=checkpoint, journals=journals) as run:
            run.step({"loss": 7.0})
            run.step({"loss": 8.0})
        _bench.check(run)

    def test_artifacts(self, _bench: Bench) -> None:
        """Files and folders, a second version, and all of them delivered twice."""
        _bench.faults.acknowledgements_lost = True
        with _bench.start() as run:
            run.log_artifact(_file("notes.txt", "first"))
            run.log_artifact(_file("notes.txt", "second"))
            run.log_artifact(_file("export/inner/weights.bin", "weights").parents[1], type="model")
            run.log_artifact(_file("odd.txt", "odd"), name="../epoch=1 step=5")
            _bench.crash(run)
        _bench.check(run, "artifacts")

    def test_checkpoints(self, _bench: Bench) -> None:
        with _bench.start() as run:
            for loss in (3, 1, 2):
                run.step({"loss": loss})
                run.log_checkpoint(_file("last.pt", f"weights {loss}"), metric="loss", mode="min")
        _bench.check(run, "artifacts")

    def test_audio_and_video(self, _bench: Bench) -> None:
        """A tracker may pass over both. With `files=False` it still gets them, and no artifact."""
        with wave.open("beep.wav", "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(range(200)))
        Path("clip.gif").write_bytes(_GIF)
        with _bench.start(options={"files": False}) as run:
            run.step({"loss": 1.0, "beep": Audio("beep.wav"), "clip": Video("clip.gif")})
            run.log_artifact("clip.gif")
        back = _bench.held(run)
        if back.artifacts:
            pytest.fail(
                f"With files=False, on_read_back reports the artifacts {list(back.artifacts)}.", False
            )
        _bench.check(run, "series", "media" if back.media else "series")

    def test_a_failure_is_explained(self, _bench: Bench) -> None:
        """The traceback, the console and the packages, all delivered twice. None of them is an artifact."""
        _bench.needs("on_error", "on_console", "on_provenance")
        _bench.faults.acknowledgements_lost = True
        with contextlib.suppress(ArithmeticError), _bench.start(console=True) as run:
            sys.stdout.write("loading <données> & `more`\n")
            _train(run, 1)
            sys.stderr.write("\r 10%\r100%")
            _bench.faults.crash_after_flush = True
            raise ArithmeticError("the loss is <nan>")
        back = _bench.held(run)
        if back.artifacts or back.media:
            pytest.fail("on_read_back reports an artifact or a rich value, and none was logged.", False)
        if (back.console or "").count("loading") > 1:
            pytest.fail("The console has a line twice. Tell lines that come again by `position`.", False)
        _bench.check(run, "error", "console", "packages")

    def test_an_edit(self, _bench: Bench) -> None:
        """The second edit leaves the note. Neither changes the status or the points."""
        _bench.needs("on_edit")
        run = _bench.start(name="before", tags=["kept", "dropped"])
        _train(run, 2)
        run.finish("failed")
        _bench.edit(run, Edit("between", ("kept", "dropped"), "It <diverged>.\nSee `lr`."))
        _bench.edit(run, Edit("after", ("kept", "added")))
        _bench.check(run, "name", "tags", "note", "status", "series")

    def test_inputs(self, _bench: Bench) -> None:
        """A file, a folder and a URI, all delivered twice. None of them is an artifact."""
        _bench.needs("on_input")
        _bench.faults.acknowledgements_lost = True
        with _bench.start() as run:
            run.use_artifact(file := _file("data/train.csv", "1,2"))
            run.use_artifact(file.parent, name="odd <name>/é")
            run.use_artifact("s3://bucket/base", type="model")
            _bench.crash(run)
        back = _bench.held(run)
        logged = [("base", None), ("odd <name>/é", digest(file.parent)), ("train.csv", digest(file))]
        if back.inputs is not None and sorted(back.inputs, key=lambda each: each[0]) != logged:
            pytest.fail(f"on_read_back reports the inputs {back.inputs}, and the run has {logged}.", False)
        if back.artifacts or back.media:
            pytest.fail("on_read_back reports an artifact or a rich value, and none was logged.", False)

    def test_fetching(self, _bench: Bench) -> None:
        _bench.needs("on_fetch")
        with _bench.start() as run:
            for loss in (1, 2):
                run.step({"loss": loss})
                run.log_checkpoint(_file("last.pt", f"weights {loss}"), score=loss, mode="min", name="net")
                folder = _file("export/inner/weights.bin", f"export {loss}").parents[1]
                run.log_artifact(folder, name="../odd export", type="model")
        _bench.deliver(run)
        wanted = {("net", "best"): _file("best.pt", "weights 1"), ("../odd export", None): folder}
        for (name, slot), original in wanted.items():
            path = Path(f"fetched-{slot}").absolute()
            if not _bench.ask(run, "on_fetch", name=name, slot=slot, path=path) or not path.exists():
                pytest.fail(f"on_fetch did not write {(name, slot)} to its path and return True.", False)
            if digest(path) != digest(original):
                pytest.fail(f"on_fetch did not write the newest version of {(name, slot)}.", False)
        if _bench.ask(run, "on_fetch", name="never logged", slot=None, path=Path("nothing").absolute()):
            pytest.fail("on_fetch returned True for a name that was never logged.", False)


def _train(run: Run, steps: int) -> None:
    for _ in range(steps):
        run.step({"loss": 1 / (run.global_step + 1)})


def _file(name: str, text: str) -> Path:
    path = Path("outputs", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
