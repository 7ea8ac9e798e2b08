"""What is recorded about the trainer, since an SDK in a worker would describe the worker."""

from __future__ import annotations

import getpass
import os
import shlex
import subprocess
import sys
from pathlib import Path

from trackhub._base.secrets import mask_arguments, mask_known
from trackhub._setup.home import launch_folder
from trackhub._values.params import text_of


def describe_trainer() -> dict[str, str]:
    program = sys.argv[0] if sys.argv else ""
    facts = {
        "command": shlex.join(map(mask_known, mask_arguments(sys.orig_argv))),
        "program": program,
        "cwd": os.getcwd(),
        "python": sys.version.split()[0],
        "host": os.uname().nodename,
        "user": _user(),
        "pid": str(os.getpid()),
    }
    git: dict[str, str] = next(filter(None, map(_git, work_trees())), {})
    return {key: text_of(value) for key, value in (facts | git).items()}


def work_trees() -> list[str]:
    """Where to look for the trainer's repository. A script can be started from outside it."""
    home = launch_folder()
    script = os.path.abspath(home / (sys.argv[0] if sys.argv else ""))
    is_users = os.path.isfile(script) and not script.startswith(sys.prefix + os.sep)
    return [str(home), *[os.path.dirname(script)] * is_users]


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have a number and no name.
        return str(os.getuid())


def _git(folder: str) -> dict[str, str]:
    above = (path := Path(folder).resolve(), *path.parents)
    if "GIT_DIR" not in os.environ and not any(os.path.exists(each / ".git") for each in above):
        return {}  # Starting git takes milliseconds.
    try:
        commit, branch = subprocess.run(
            ["git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=5,
            check=True,
        ).stdout.split()
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    return {"git_commit": text_of(commit), "git_branch": text_of(branch)}
