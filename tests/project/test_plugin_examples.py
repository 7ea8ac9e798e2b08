"""What a plugin's author meets: `trackhub new-plugin`, the examples and the guide."""

import csv
import inspect
import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from pages import blocks_of
from scripts import command, python

import trackhub
from trackhub import hookspecs, plugin, testing
from trackhub._cli import main

ROOT = Path(__file__).parents[2]
CONTRACT = (ROOT / "docs/reference/plugin-contract.md").read_text(encoding="utf-8")


def in_process(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["trackhub", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, *capsys.readouterr()


def install(package, site, monkeypatch):
    options = [
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-compile",
        "--disable-pip-version-check",
    ]
    python("-m", "pip", "install", *options, "--target", site, package)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.syspath_prepend(site)


def test_a_new_plugin_installs_is_discovered_and_passes_its_tests(tmp_path, monkeypatch, capsys):
    status, out, _ = in_process(monkeypatch, capsys, "new-plugin", "Acme_labs")
    assert status == 0 and "cd trackhub-acme-labs" in out
    package = tmp_path / "trackhub-acme-labs"
    install(package, tmp_path / "site", monkeypatch)
    shutil.rmtree(package / "trackhub_acme_labs")

    listed = {each["name"]: each for each in json.loads(command("plugins", "--json").stdout)}
    assert (listed["acme_labs"]["state"], listed["acme_labs"]["package"]) == ("ready", "trackhub-acme-labs")
    report = python("-m", "pytest", "-q", "--basetemp", tmp_path / "inner", cwd=package).stdout
    assert re.search(r"^\d\d passed, \d+ skipped in", report, re.MULTILINE), report


def test_the_guides_tracker_is_the_one_that_new_plugin_writes_and_tests(monkeypatch, capsys):
    in_process(monkeypatch, capsys, "new-plugin", "sqlite")
    written = Path("trackhub-sqlite/trackhub_sqlite/__init__.py").read_text(encoding="utf-8")
    (shown,) = [block for block in blocks_of(ROOT / "docs/plugins.md") if "class SqliteTracker" in block]
    assert re.sub(r'""".*"""\n\n| +requires = .*\n\n', "", written) == shown


@pytest.mark.parametrize(
    "name", ["", "3d", "../up", "my tracker", "a--b", "é", "a\n", "x" * 99, "ml", "none", "mlflow"]
)
def test_a_bad_name_gets_one_line(name, monkeypatch, capsys):
    status, out, err = in_process(monkeypatch, capsys, "new-plugin", name)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert "cannot name a plugin" in err or "already installed" in err
    assert not os.listdir()


def test_an_existing_folder_is_left_alone(monkeypatch, capsys):
    Path("trackhub-acme").mkdir()
    status, _, err = in_process(monkeypatch, capsys, "new-plugin", "trackhub-acme")
    assert (status, err) == (
        2,
        "trackhub: trackhub-acme already exists. Move it away, or choose another name.\n",
    )
    assert not os.listdir("trackhub-acme")


def test_the_csv_tracker_installs_passes_its_tests_and_mends_a_torn_line(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "examples/csv_tracker", tmp_path / "package")
    install(package, tmp_path / "site", monkeypatch)
    report = python("-m", "pytest", "-q", "--basetemp", tmp_path / "inner", cwd=package).stdout
    assert re.search(r"^\d\d passed, \d+ skipped", report, re.MULTILINE), report

    path = Path("csv-runs/job/scalars.csv")
    for options in ({}, {"inline": True}):
        with trackhub.start(trackers={"csv": options}, id="job") as run:
            run.step({"loss": 0.5})
        path.write_bytes(path.read_bytes() + b"9,1.0,loss,9\r\n9,1.0,lo")
    lines = list(csv.reader(path.read_text(encoding="utf-8").splitlines()))
    assert [[line[0], *line[2:]] for line in lines[1:-2]] == [["1", "loss", "0.5"], ["2", "loss", "0.5"]]


def test_the_custom_callback(capsys):
    guard = runpy.run_path(str(ROOT / "examples/custom_callback.py"), run_name="__main__")["DivergenceGuard"]
    assert capsys.readouterr().out == "Stopped at step 51.\n"
    with trackhub.start(trackers=[], plugins=[guard("loss")]) as run:
        run.step({"loss": 1.0})
    with trackhub.start(trackers=[], plugins=[guard("loss")], resume=run.state_dict()) as resumed:
        resumed.step({"loss": 4.0})
    assert resumed.stop_requested


def test_the_contract_has_every_hook_with_its_arguments():
    hooks = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("on_")}
    signatures = {f"{name}({', '.join(inspect.signature(hook).parameters)})" for name, hook in hooks.items()}
    assert set(re.findall(r"^\| `(on_.+?)` \| \w", CONTRACT, re.MULTILINE)) == signatures


def test_the_contract_names_everything_that_is_public_for_plugins():
    public = plugin.__all__ + testing.__all__
    assert [name for name in public if not re.search(rf"`{name}\b", CONTRACT)] == []
