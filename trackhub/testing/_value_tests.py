"""The suite's tests of scalars, rich values, params, and what describes a run."""

import contextlib
import math
import sys
import time
import wave
from pathlib import Path

import pytest

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Image, Table, Text, Video
from trackhub._journal.records import Edit
from trackhub._run.controls import controls
from trackhub.plugin import Status
from trackhub.testing._harness import Harness, fail
from trackhub.testing._steps import train

# Each has one black pixel.
_GIF = bytes.fromhex("47494638396101000100800000000000ffffff2c00000000010001000002024401003b")
_PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b55"
    "0000000a49444154789c636000000002000148afa4710000000049454e44ae426082"
)


class ValueTests:
    def test_a_training_loop(self, _harness: Harness) -> None:
        with _harness.start() as run:
            for epoch in run.epochs(2):
                train(run, 2)
                run.log({"val/acc": epoch / 3})
            run.log_summary({"val/acc": 0.9, "verdict": "good"})
        _harness.check(run)

    def test_steps_in_any_order(self, _harness: Harness) -> None:
        with _harness.start() as run:
            for name, step, value in [
                ("a", 100, 1),
                ("b", 1, 2),
                ("a", 0, 3),
                ("a", 100, 4),
                ("b", 2**33, 5),
            ]:
                run.log({name: value}, step=step)
        _harness.check(run)

    def test_awkward_names(self, _harness: Harness) -> None:
        names = ["loss", "mem (MB)", "recall@10", "recall#10", "recall_10", "time", "time/load", "a/b", "a"]
        names += ["step", "_step", 'say "hi", twice', "two\nlines", "pérdida/损失", "=1+1", "Loss"]
        names += ["../escaped", "../../../escaped", "x" * 300, "x" * 301]
        with _harness.start() as run:
            run.step({name: float(index) for index, name in enumerate(names)})
        _harness.deliver(run)
        location = Path(_harness.location(run))
        own = location if location.is_absolute() else _harness.working_folder
        if outside := [path for path in _harness.folder.rglob("escaped*") if own not in path.parents]:
            fail(f"A metric's name led outside {own}, to {outside[0]}. Use safe_name or NameMap.")
        _harness.check(run)

    def test_nan_and_extreme_values(self, _harness: Harness) -> None:
        with _harness.start() as run:
            for value in (math.nan, math.inf, -math.inf, 0.0, 1e-30, 2**40, 0.1):
                run.step({"odd": value, "plain": 1.5})
        _harness.check(run)

    def test_times(self, _harness: Harness) -> None:
        """The points are an hour old when they arrive, as after an outage."""
        with _harness.start() as run:
            for step in (1, 2):
                controls(run).relay().log({"loss": 1.0}, step, time.time() - 3600)
        _harness.check_times(run)

    def test_axes(self, _harness: Harness) -> None:
        """An axis changes no step, and adds no point."""
        with _harness.start() as run:
            run.define_axis("*", "epoch")
            run.step({"train/loss": 2.0, "tokens@1": 100})
            run.define_axis("train/*", "tokens@1")
            run.step({"train/loss": 1.5})
            run.step({"train/loss": 1.0, "tokens@1": 300, "epoch": 0})
        _harness.check(run, "series", "axes")

    def test_rich_values(self, _harness: Harness) -> None:
        """Each kind is stored or declared absent, and none costs the scalars beside it."""
        values = {
            "image": Image(_png()),
            "histogram": Histogram([1, 2, 2], bins=2),
            "table": Table([["a", 1]], columns=["name", "count"]),
            "matrix": ConfusionMatrix([0, 1], [0, 0]),
            "curve": Curve([0, 1], [0, 1]),
            "text": Text("<b>plain</b>"),
        }
        with _harness.start() as run:
            run.step({"loss": 1.0, **values})
            train(run, 1)
        _harness.check(run, "series", "media")

    def test_rich_values_are_stored_once(self, _harness: Harness) -> None:
        _harness.faults.acknowledgements_lost = True
        with _harness.start() as run:
            for count in (1, 2):
                table = Table([["a", count]], columns=["name", "count"])
                run.step({"odd name@1": table, "note": Text(f"{count}"), "image": Image(_png())})
            _harness.crash(run)
        _harness.check(run, "media")

    def test_audio_and_video(self, _harness: Harness) -> None:
        """With `files=False` a tracker still gets both, and no artifact."""
        with wave.open("beep.wav", "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(range(200)))
        Path("clip.gif").write_bytes(_GIF)
        with _harness.start(options={"files": False}) as run:
            run.step({"loss": 1.0, "beep": Audio("beep.wav"), "clip": Video("clip.gif")})
            run.log_artifact("clip.gif")
        back = _harness.read_back(run)
        if back.artifacts:
            fail(f"With files=False, on_read_back reports the artifacts {list(back.artifacts)}.")
        _harness.check(run, "series", "media", back=back)

    def test_a_growing_table(self, _harness: Harness) -> None:
        """A rewind takes rows back, a column is added, and a delivery is repeated."""
        run = _harness.start()
        for count in range(4):
            checkpoint = run.state_dict()
            run.step({"odd name@1": Table([{"text": f"=1+{count}\n"}], append=True)})
        run.finish("killed")
        _harness.deliver(run)
        _harness.faults.acknowledgements_lost = True
        with _harness.start(id=run.id, resume=checkpoint) as run:
            run.step({"odd name@1": Table([{"text": "again", "reward": 1.0}], append=True)})
            _harness.crash(run)
        _harness.check(run, "tables", "media")

    def test_params(self, _harness: Harness) -> None:
        with _harness.start(config={"lr": 0.1, "model": {"depth": 3, "kind": "résnet"}, "amp": True}) as run:
            train(run, 1)
            run.log_params({"model": {"width": 64}, "amp": True})
        _harness.check(run, "params")

    def test_summary(self, _harness: Harness) -> None:
        with _harness.start() as run:
            run.step({"loss": 1.0})
            run.log_summary({"loss": 0.25, "test/acc": 0.1, "verdict": "bad"})
            run.log_summary({"test/acc": 0.9, "verdict": "good", "recall@10": 3})
        _harness.check(run, "summary")

    @pytest.mark.parametrize("status", ["finished", "failed", "killed"])
    def test_status(self, _harness: Harness, status: Status) -> None:
        run = _harness.start()
        train(run, 1)
        run.finish(status)
        _harness.check(run, "status")

    def test_a_failure_is_explained(self, _harness: Harness) -> None:
        """The traceback, the console and the packages, all delivered twice. None of them is an artifact."""
        _harness.needs("on_error", "on_console", "on_provenance")
        _harness.faults.acknowledgements_lost = True
        with contextlib.suppress(ArithmeticError), _harness.start(console=True) as run:
            sys.stdout.write("loading <données> & `more`\n")
            train(run, 1)
            sys.stderr.write("\r 10%\r100%")
            _harness.faults.crash_after_flush = True
            raise ArithmeticError("the loss is <nan>")
        back = _harness.read_back(run)
        if back.artifacts or back.media:
            fail("on_read_back reports an artifact or a rich value, and none was logged.")
        if (back.console or "").count("loading") > 1:
            fail("The console has a line twice. Tell lines that come again by `position`.")
        _harness.check(run, "error", "console", "packages", back=back)

    def test_an_edit(self, _harness: Harness) -> None:
        """The second edit leaves the note. Neither changes the status or the points."""
        _harness.needs("on_edit")
        run = _harness.start(name="before", tags=["kept", "dropped"])
        train(run, 2)
        run.finish("failed")
        _harness.edit(run, Edit("between", ("kept", "dropped"), "It <diverged>.\nSee `lr`."))
        _harness.edit(run, Edit("after", ("kept", "added")))
        _harness.check(run, "name", "tags", "note", "status", "series")


def _png() -> Path:
    path = Path("pixel.png")
    path.write_bytes(_PNG)
    return path
