"""Running a script below `trackhub run`, and reading what was captured."""

import sys
import tempfile
import textwrap
from pathlib import Path

from cli_support import cli
from scripts import command

import trackhub

# Why an import cannot give what capture gave.
TOY = "the toy SDK writes no files"
KILLED = "what the SDK had only buffered is in no file"
DISABLED = "a disabled W&B run writes no files"
SEVERAL = "an import makes a run of each tracker's files"
ADAPTER = "the framework's adapter logs more than its loggers, and counts steps from 1"


def write_plain_script(source, name="train.py"):
    """Unlike other tests' scripts, it does not import trackhub."""
    Path(name).write_text(textwrap.dedent(source), encoding="utf-8")
    return name


def captured(source, *flags, to="none", arguments=(), differs=None, **options):
    """Also checks that an import of the script's own logs gives the same, unless `differs` says why it cannot."""
    targets = ["--to", to] if to else []
    script = write_plain_script(source)
    done = command("run", *targets, *flags, "--", sys.executable, script, *arguments, **options)
    if not differs:
        assert_import_agrees()
    return done


def journals(root=".trackhub"):
    runs = [trackhub.read(path.parent) for path in Path(root).glob("*/journal")]
    return sorted(runs, key=lambda run: run.created)


def only_journal():
    (run,) = journals()
    return run


def last_line(done):
    return done.stderr.splitlines()[-1].removeprefix("trackhub: ")


def assert_import_agrees(source="."):
    """Import what the captured scripts have written themselves, and expect the same runs, names, steps and values."""
    with tempfile.TemporaryDirectory() as folder:
        outcome = cli("import", str(source), "--dir", folder)
        imported, captured = _contents(journals(folder)), _contents(journals())
    assert imported == captured, f"Imported: {imported}\nCaptured: {captured}\n{outcome.err}"


def _contents(runs):
    """Values are text, so that NaN equals NaN, and have the precision of an event file."""
    contents = [
        (
            run.name,
            {
                name: [(step, f"{value:.6g}") for step, value in run.series(name)]
                for name in sorted(run.series_names)
            },
        )
        for run in runs
    ]
    return sorted((each for each in contents if each[1]), key=repr)
