"""Starting a command so that every Python process that it starts is captured."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from trackhub._base.messages import say
from trackhub._capture import watch
from trackhub._capture.sources import installed_sources
from trackhub._capture.tally import new_notes_folder, say_last_line

_PYTHON = re.compile(rb"(python|pypy)[\d.]*")
_SKIPS_SITECUSTOMIZE = re.compile(r"-[BbdOPqsuv]*[EIS]")
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1


def launch(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Run the command. A Python replaces this process and prints the last line itself; anything else is waited for."""
    notes = new_notes_folder()
    modules = [module for source in installed_sources() for module in source.modules]
    path = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environ = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(path)}
    environ[watch.VARIABLE] = watch.plan(modules, notes)
    try:
        if _is_python(command):
            os.execvpe(command[0], list(command), environ)
        status = _wait_for(command, environ)
    except FileNotFoundError:
        say(f"{command[0]}: command not found")
        sys.exit(127)
    except OSError as error:
        hint = " Put its interpreter first, as in: python train.py" * command[0].endswith(".py")
        say(f"{command[0]} cannot be run ({error.strerror}).{hint}")
        sys.exit(126)
    say_last_line(notes)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _is_python(command: Sequence[str]) -> bool:
    if _PYTHON.fullmatch(os.fsencode(os.path.basename(command[0]))):
        return not any(map(_SKIPS_SITECUSTOMIZE.match, command[1:2]))
    with contextlib.suppress(OSError), open(shutil.which(command[0]) or "", "rb") as file:
        first_line = file.readline(1000).strip()
        return first_line.startswith(b"#!") and bool(_PYTHON.fullmatch(re.split(rb"[/ ]", first_line)[-1]))
    return False


def _wait_for(command: Sequence[str], environ: Mapping[str, str]) -> int:
    process = subprocess.Popen(command, env=environ, close_fds=False, preexec_fn=_die_with_parent)

    def pass_on(number: int, _: object) -> None:
        # A signal that was typed at the terminal, such as Ctrl-C, has reached the command already.
        if number not in _FROM_THE_TERMINAL or not _has_the_terminal():
            process.send_signal(number)

    for number in (*_PASSED_ON, *_FROM_THE_TERMINAL):
        signal.signal(number, pass_on)
    return process.wait()


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _has_the_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
