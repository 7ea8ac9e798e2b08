"""Installing the distribution outside the checkout, as users do."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import tensorboard_store
from packaging.version import Version
from scripts import python, write_script

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
TRACKERS = ["dvclive", "mlflow", "tensorboard", "wandb"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]


def manifest(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    subprocess.run("git init -q && git add -A && git commit -qm all", shell=True, cwd=folder, check=True)
    return folder


def build(source):
    python("-m", "pip", "wheel", "--no-deps", *OFFLINE, "--wheel-dir", "wheels", source)
    [wheel] = Path("wheels").iterdir()
    return wheel.absolute()


def environment_with(requirement):
    """Install into a new environment that borrows every package but trackhub, so as to need no network."""
    venv.create("env", symlinks=True)
    [packages] = Path("env").glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "trackhub" not in package.name:
            (packages / package.name).symlink_to(package)
    subprocess.run(["env/bin/python", "-m", "pip", "install", *OFFLINE, requirement], check=True)
    return Path("env/bin").absolute()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(clone, source):
    bin = environment_with(
        f"{build(clone)}[all]" if source == "wheel" else f"trackhub-ml[all] @ git+file://localhost{clone}"
    )
    listed = json.loads(subprocess.check_output([bin / "trackhub", "plugins", "--json"]))
    assert {each["name"]: each["state"] for each in listed} == dict.fromkeys(TRACKERS, "ready") | {
        "trackio": "unset",
        "webhook": "unset",
    }
    name = write_script("""
        assert trackhub.__file__.startswith(sys.prefix)
        assert os.path.exists(os.path.join(trackhub.__path__[0], "py.typed"))
        with trackhub.start("installed", trackers=["tensorboard"], strict=True) as run:
            run.step({"loss": 0.5})
    """)
    subprocess.run([bin / "python", name], check=True)
    [run] = tensorboard_store.stored_runs(Path.cwd())
    assert (run.series["loss"], run.status) == ([(1, 0.5)], "finished")
    subprocess.run([bin / "trackhub", "new-plugin", "acme"], check=True)
    assert Path("trackhub-acme/pyproject.toml").exists()


@pytest.mark.parametrize("tracker", [*TRACKERS, "trackio"])
def test_a_plugin_builds_alone_and_is_in_step_with_the_root(clone, tracker):
    root, own = manifest(ROOT), manifest(ROOT / "plugins" / tracker)
    extra = root["optional-dependencies"][tracker]
    assert sorted(each for each in own["dependencies"] if not each.startswith("trackhub-ml")) == sorted(extra)
    assert (set(extra) <= set(root["optional-dependencies"]["all"])) == (tracker != "trackio")
    for group in ("trackhub", "trackhub.sources"):
        assert own["entry-points"][group] == {tracker: root["entry-points"][group][tracker]}
    assert (own["version"], own["requires-python"]) == (root["version"], root["requires-python"])
    alone = shutil.copytree(clone / "plugins" / tracker, "alone")
    with zipfile.ZipFile(build(f"./{alone}")) as wheel:
        assert {f"trackhub_{tracker}/__init__.py", f"trackhub_{tracker}/py.typed"} <= set(wheel.namelist())


def test_the_webhook_builds_alone_and_needs_only_the_core(clone):
    root, own = manifest(ROOT), manifest(ROOT / "plugins/webhook")
    assert own["dependencies"] == ["trackhub-ml"]
    assert own["entry-points"] == {"trackhub": {"webhook": root["entry-points"]["trackhub"]["webhook"]}}
    assert (own["version"], own["requires-python"]) == (root["version"], root["requires-python"])
    with zipfile.ZipFile(build(f"./{shutil.copytree(clone / 'plugins/webhook', 'alone')}")) as wheel:
        assert "trackhub_webhook/py.typed" in wheel.namelist()


def versions(requirements, operator):
    pairs = (re.fullmatch(rf"([\w-]+){operator}([\d.]+)", each) for each in requirements)
    return {(pair[1], Version(pair[2])) for pair in pairs if pair}


def test_the_floors_are_the_same_in_the_extras_the_trackers_and_the_session_that_tests_them():
    extras = manifest(ROOT)["optional-dependencies"]
    floors = versions(extras["all"] + extras["trackio"], ">=")
    assert len(floors) == len(dict(floors)) == len(extras["all"] + extras["trackio"])
    files = (ROOT / "tests/floors").glob("*.txt")
    pins = versions((line for each in files for line in each.read_text(encoding="utf-8").split()), "==")
    assert pins - versions(manifest(ROOT)["dependencies"], ">=") == floors
    assert extras["mlflow-skinny"] == [each.replace("mlflow", "mlflow-skinny") for each in extras["mlflow"]]

    for tracker in [*TRACKERS, "trackio"]:
        least = entry_points(group="trackhub")[tracker].load().min_versions
        known = dict(versions([*extras[tracker], *extras["mlflow-skinny"]], ">="))
        assert (
            tracker in least
            and {name: Version(each) for name, each in least.items()}.items() <= known.items()
        )
