"""What format 1 pickled, which every later release must load and work with.

Each adapter was made with `"project", trackers=[], config={"seed": 7}, plugins=[Limit(steps=1000)]`, and
pickled before (`-fresh`) and after (`-trained`) a short training. A `-users-run` holds the open run "users".
A name such as "2/keras-trained" is in `pickles-2`: a later format, whose folder has a README.
"""

import io
import pickle
import pickletools
import re
import shutil
from pathlib import Path

import trackhub

FIXTURES = Path(__file__).parents[1] / "fixtures"
PICKLES = FIXTURES / "format-1/pickles"
_MADE_IN = "/tmp/trackhub-fixture"


def pickled(name):
    path = FIXTURES / f"pickles-{name}" if "/" in name else PICKLES / name
    return path.with_suffix(".pickle").read_bytes()


def names_in(data):
    """Return what a pickle of protocol 4 imports from trackhub, as "module:name", without loading it."""
    memo, pushed, found = [], [], set()
    for operation, argument, _ in pickletools.genops(io.BytesIO(data)):
        if operation.name == "STACK_GLOBAL" and pushed[-2].split(".")[0] == "trackhub":
            found.add(f"{pushed[-2]}:{pushed[-1]}")
        if operation.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif operation.name != "FRAME":
            pushed.append(memo[argument] if operation.name.endswith("BINGET") else argument)
    return found


def public_copy(value):
    """Return a copy through a pickle, which must name nothing private."""
    data = pickle.dumps(value, protocol=4)
    assert not {name for name in names_in(data) if "._" in name or ":_" in name}
    return pickle.loads(data)


def load(name):
    """Unpickle a fixture as if it had been made in the current folder."""
    data, parts = pickled(name), []
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [len(data)]
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        if isinstance(argument, str) and re.fullmatch(r"trackhub-\w+\.json", argument):
            argument = f"{_MADE_IN}/{argument}"  # Lightning's temporary file, which no two tests may share.
        if isinstance(argument, str) and Path(_MADE_IN).name in argument:
            # A Path is pickled in parts, of which an absolute one replaces those before it.
            text = argument.replace(_MADE_IN if "/" in argument else argument, str(Path.cwd())).encode()
            parts.append(pickle.BINUNICODE + len(text).to_bytes(4, "little") + text)
        elif operation.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            parts.append(data[start:end])
    return pickle.loads(b"".join(parts))


def restore_journals():
    """Put back the folders of the runs that the core's fixtures refer to."""
    shutil.copytree(PICKLES / "journals", ".trackhub")


def users_run():
    """Stand in for the process that owns the run "users"."""
    return trackhub.start("project", id="users", trackers=[])


def finished_steps(name, adapter, series, *, seed=7):
    """Check the run that a loaded adapter has finished, and return the steps of one series.

    Only a trained adapter's pickle names its run, and that one must be continued.
    Pass `seed` for a framework that logs its own over the config's.
    """
    recorded = trackhub.read(adapter.run.id)
    assert (recorded.status, recorded.project, recorded.params["seed"]) == ("finished", "project", seed)
    assert (recorded.id.encode() in pickled(name)) == name.endswith("-trained")
    assert type(public_copy(adapter)) is type(adapter)
    return [step for step, _ in recorded.series(series)]
