"""Running trainers and the command as processes of their own."""

import contextlib
import os
import socket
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


def side_by_side(arguments, environments, statuses=None):
    """Run Python once with each set of added variables, all at the same time. By default, expect success."""
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=os.environ | each) for each in environments
    ]
    try:
        assert [process.wait() for process in processes] == (statuses or [0] * len(processes))
    finally:
        for process in processes:
            process.kill()


def two_ranks(source, statuses=None):
    """Run a script as both ranks of a process group, without the cost of a launcher."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    side_by_side(
        [write_script(source)], [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"], statuses
    )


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
