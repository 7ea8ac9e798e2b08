import subprocess
import sys

import trackhub
from trackhub import hookspecs
from trackhub.testing import Call, Recorder


def test_the_recorder_keeps_calls_in_order():
    recorder = Recorder()
    with trackhub.start(trackers=[], plugins=[recorder]) as run:
        run.log({"loss": 0.5}, step=3)
        run.step({"loss": 0.25, "acc": 1})
    assert recorder.series("loss") == [(3, 0.5), (1, 0.25)]
    assert recorder.series("other") == []
    assert Call("on_train_batch_end", {"step": 1, "metrics": {"loss": 0.25, "acc": 1}}) in recorder.calls
    assert recorder.hooks[:3] == ["on_open", "on_pretrain_routine_start", "on_scalars"]
    assert recorder.hooks[-4:] == ["on_train_end", "on_run_end", "on_flush", "on_close"]


def test_the_recorder_has_every_hook_that_a_callback_gets():
    lacking = {name for name in vars(hookspecs) if name.startswith("on_") and not hasattr(Recorder, name)}
    assert lacking == {
        "on_batch",
        "on_read_bookmark",
        "on_configure",
        "on_console",
        "on_deferred",
        "on_early_status",
        "on_fetch",
        "on_promote",
        "on_provenance",
        "on_read_back",
        "on_silence",
        "on_table",
    }


def test_the_recorder_and_the_callbacks_import_nothing_heavy():
    code = "import sys, trackhub.testing, trackhub.callbacks; print({'pytest', 'rich', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
