"""Discovery, settings, and the mistakes that `start()` refuses."""

import json
import os
from pathlib import Path

import pluggy
import pytest
from cli_support import cli
from probe import Seen
from scripts import command, install, script

import trackhub
from trackhub import SetupError, hookimpl

OTHERS = """
import trackhub

class NeedsSdk:
    requires = ("absent_sdk",)

    @trackhub.hookimpl
    def on_scalars(self): ...

class NeedsNewSdk(NeedsSdk):
    requires = ("pluggy",)
    min_versions = {"pluggy": "99.1", "not-installed": "1"}

class Misspelt:
    @trackhub.hookimpl
    def on_scalar(self): ...

class Stopper:
    kind = "callback"

    @trackhub.hookimpl
    def on_train_batch_end(self, run):
        run.request_stop("by an installed callback")
"""


@pytest.fixture
def others(site, monkeypatch):
    (site / "others.py").write_text(OTHERS, encoding="utf-8")
    (site / "explodes.py").write_text("raise RuntimeError('bad build')", encoding="utf-8")
    points = {"needy": "others:NeedsSdk", "misspelt": "others:Misspelt", "stopper": "others:Stopper"}
    points["choosy"] = "others:NeedsNewSdk"
    install(site, "others", {**points, "explodes": "explodes:Plugin"}, extras=["needy"])


def test_discovery_uses_what_works_and_says_so(others):
    done = script("""
        for sdk in ("dvclive", "mlflow", "tensorboard", "wandb"):
            sys.modules[sdk] = None
        with trackhub.start() as run:
            run.step({"loss": 1.0})
    """)
    assert Seen().series("loss") == [(1, 1.0)]
    assert Seen().summary == {"stop_reason": "by an installed callback"}
    assert f"goes to probe ({Path('probe').absolute()}); its journal is in" in done.stderr
    assert "explodes is broken" in done.stderr and "Did you mean 'on_scalars'" in done.stderr
    assert "needy" not in done.stderr
    assert "choosy is outdated and left out" in done.stderr


def test_an_sdk_that_is_too_old_is_refused_with_both_versions(others):
    with pytest.raises(
        SetupError, match=f"pluggy {pluggy.__version__} is installed, and this tracker needs 99.1"
    ):
        trackhub.start(trackers=["choosy"])
    assert "SDK too old" in cli("plugins").out


def test_the_plugins_command_tells_ready_missing_and_broken(others):
    Path("absent_sdk").mkdir()  # As a tracker's output folder would be.
    listed = {each["name"]: each for each in json.loads(command("plugins", "--json").stdout)}
    states = {name: each["state"] for name, each in listed.items()}
    assert states == {
        "choosy": "outdated",
        **dict.fromkeys(["dvclive", "mlflow", "tensorboard", "wandb", "probe", "stopper"], "ready"),
        "needy": "missing",
        **dict.fromkeys(["trackio", "webhook"], "unset"),
        "explodes": "broken",
        "misspelt": "broken",
    }
    lines = {line.split()[0]: line for line in command("plugins").stdout.splitlines()}
    assert "broken" in lines["explodes"] and "bad build" in lines["explodes"]
    assert "SDK missing" in lines["needy"] and 'pip install ".[needy]"' in lines["needy"]


class MisspeltHook:
    @hookimpl
    def on_epoch_end(self): ...


class MisspeltArgument:
    @hookimpl
    def on_train_batch_end(self, metric): ...


class Unmarked:
    def on_train_start(self): ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trackers": ["mlfow"]}, "Did you mean 'mlflow'"),
        ({"trackers": {"probe": {"ot": "x"}}}, "no option 'ot'. Did you mean 'out'"),
        ({"trackers": {"probe": {"token": object()}}}, '"inline": True'),
        ({"trackers": {"probe": {"out": "a-file/below"}}}, "not a folder. Choose another out"),
        ({"trackers": {"../up": {"plugin": "probe"}}}, "cannot name a tracker"),
        ({"trackers": ["needy"]}, 'absent_sdk is not installed.*pip install "\\.\\[needy\\]"'),
        ({"trackers": ["explodes"]}, "bad build"),
        ({"trackers": [Unmarked()]}, "objects go in plugins="),
        ({"plugins": [MisspeltHook()]}, "Did you mean 'on_fit_epoch_end'"),
        ({"plugins": [MisspeltArgument()]}, "Did you mean 'metrics'"),
        ({"plugins": [Unmarked()]}, "@trackhub.hookimpl"),
        ({"plugins": [MisspeltHook]}, r"Write MisspeltHook\(\)"),
        ({"dir": "a-file/below"}, "not a folder.*dir="),
        ({"dir": "/proc/trackhub"}, "Cannot write.*dir="),
        ({"id": "../up"}, "letters, digits"),
        ({"timeout": "soon"}, "number of seconds"),
        ({"resume": "abc123"}, "use id="),
        ({"resume": {"format": 1}}, "not a whole trackhub state"),
        ({"resume": {"format": 2}}, "Upgrade trackhub"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_raises_at_start_with_the_fix_and_leaves_no_run(others, arguments, message):
    Path("a-file").touch()
    with pytest.raises(SetupError, match=message):
        trackhub.start("project", **{"trackers": [], **arguments})
    assert list(Path().glob(".trackhub/*/")) in ([], [Path(".trackhub/.gitignore")])


def test_arguments_beat_variables_and_variables_beat_the_file(site, monkeypatch, tmp_path):
    settings = """
        [tool.trackhub]
        project = "from-file"
        group = "from-file"
        name = "from-file"
        dir = "journals"
        [tool.trackhub.trackers]
        probe = { out = "elsewhere", inline = true }
        mlflow = {}
    """
    # As Notepad saves it.
    Path("pyproject.toml").write_bytes(settings.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("src").mkdir()
    monkeypatch.chdir("src")
    for name, value in {
        "TRACKERS": " Probe, ",
        "GROUP": "from-variable",
        "NAME": "unused",
        "TAGS": "a, b",
    }.items():
        monkeypatch.setenv(f"TRACKHUB_{name}", value)
    with trackhub.start(name="from-argument") as run:
        assert list(run.wait()) == ["probe"]
    opened = Seen(out="elsewhere").of("open")[0]
    assert [opened[key] for key in ("project", "group", "name")] == [
        "from-file",
        "from-variable",
        "from-argument",
    ]
    assert (opened["tags"], opened["pid"], run.dir.parent) == (["a", "b"], os.getpid(), tmp_path / "journals")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.trackhub]\ntracker = []", "Did you mean 'trackers'"),
        ("[tool.trackhub]\nstrict = 'very'", "strict in .*pyproject.toml must be true or false"),
        ("[tool.trackhub\n", "not valid TOML"),
    ],
)
def test_a_malformed_file_is_named(text, message):
    Path("pyproject.toml").write_text(text, encoding="utf-8")
    with pytest.raises(SetupError, match=message):
        trackhub.start(trackers=[])


def test_a_broken_file_that_is_not_about_trackhub_is_ignored(monkeypatch):
    Path("pyproject.toml").write_text("[tool.other", encoding="utf-8")
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    assert trackhub.start().finish() == {}


def test_one_plugin_can_serve_two_destinations(site):
    with trackhub.start(trackers={"probe": {}, "team": {"plugin": "probe", "out": Path("team")}}) as run:
        run.step({"loss": 1.0})
    assert Seen().series("loss") == Seen(out="team").series("loss") == [(1, 1.0)]


def test_paths_are_resolved_at_start(site, monkeypatch, tmp_path):
    with trackhub.start(trackers=["probe"]) as run:
        Path("sub").mkdir()
        monkeypatch.chdir("sub")
        run.step({"loss": 1.0})
        child = run.child("late")
        child.step({"loss": 2.0})
    assert list(Path().iterdir()) == []
    assert Seen(child.id, tmp_path / "probe").series("loss") == [(1, 2.0)]


def test_the_users_own_folder_gets_no_gitignore():
    Path("notes.txt").touch()
    trackhub.start(trackers=[], dir=".").finish()
    assert not Path(".gitignore").exists()


def test_text_that_the_terminal_cannot_show_does_not_raise(site, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    done = script("""
        with trackhub.start("größe", name="損失\\x1b[2J", trackers=["probe"]) as run:
            run.step({"損失": 1.0, "größe": None})
            sys.stderr.close()
            run.step({"other": None})
    """)
    assert "\x1b" not in done.stderr and "\\x1b[2J" in done.stderr
    assert Seen().series("損失") == [(1, 1.0)]


def test_importing_trackhub_imports_nothing_heavy():
    heavy = ["dvclive", "mlflow", "numpy", "pandas", "PIL", "rich", "tensorboard", "torch", "typer", "wandb"]
    assert (
        script(
            f"from trackhub import *; print([name for name in {heavy} if name in sys.modules])"
        ).stdout.strip()
        == "[]"
    )
