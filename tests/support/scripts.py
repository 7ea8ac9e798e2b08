"""Running trainers and the command as processes of their own."""

import contextlib
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil


def write_script(source, name="train.py"):
    Path(name).write_text("import os, sys, time, trackhub\n" + textwrap.dedent(source), encoding="utf-8")
    return name


def python(*arguments, status=0, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def script(source, *arguments, **options):
    return python(write_script(source), *arguments, **options)


def command(*arguments, **options):
    return python("-m", "trackhub", *arguments, **options)


@contextlib.contextmanager
def running(source, *arguments):
    """Start a script, and yield its process once it has printed a line."""
    process = subprocess.Popen(
        [sys.executable, write_script(source), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    with process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def have_ended(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(ValueError, FileNotFoundError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def install(site, name, entry_points, extras=()):
    """Make a distribution visible to anything that has `site` on its path."""
    info = Path(site) / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0",
        *(f"Provides-Extra: {each}" for each in extras),
    ]
    (info / "METADATA").write_text("\n".join(metadata) + "\n", encoding="utf-8")
    lines = [f"{key} = {value}" for key, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[trackhub]", *lines]), encoding="utf-8")
