"""The folder that a run belongs to. It is the current one, unless a launcher has put the script elsewhere."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def launch_folder() -> Path:
    """Where the user started the script. Hydra can run each job in an output folder of its own."""
    here = Path.cwd()
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    # A job whose output folder already has journals keeps using them.
    if not (hydra and hydra.initialized()) or (here / ".trackhub").is_dir():
        return here
    runtime = hydra.get().runtime
    is_in_output = Path(getattr(runtime, "output_dir", here)).resolve() == here
    return Path(runtime.cwd) if is_in_output and os.path.isdir(runtime.cwd) else here


@contextlib.contextmanager
def in_launch_folder() -> Iterator[None]:
    """Change to the launch folder, so that trackers resolve paths from it. Keep it brief: other threads see it too."""
    here, home = Path.cwd(), launch_folder()
    if home == here:
        yield
        return
    os.chdir(home)
    try:
        yield
    finally:
        os.chdir(here)


def outside_scratch_copy(path: Path) -> Path:
    """Map a path in a throw-away copy of a project to the project itself.

    Some tools run an experiment in such a copy, and delete it afterwards. A copy is recognised by its place: below
    `.<tool>/tmp` in the folder that the variable `<TOOL>_ROOT` names.
    """
    for scratch in path.parents:
        own, project = scratch.parent.name, scratch.parent.parent
        named = scratch.name == "tmp" and own[:1] == "." and os.environ.get(f"{own[1:].upper()}_ROOT")
        if named and Path(named).resolve() == project.resolve():
            for copy in (path, *path.parents):
                if copy.is_relative_to(scratch) and (copy / own).is_dir():
                    return project / path.relative_to(copy)
    return path
