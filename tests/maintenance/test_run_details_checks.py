"""What `verify` and `clean` make of the console, the traceback, the packages and edits."""

import contextlib
from pathlib import Path

import pytest
from cli_support import cli, start, tampering, write
from scripts import install

pytestmark = pytest.mark.usefixtures("sending_the_console")


@pytest.fixture(autouse=True)
def _stores(site):
    install(site, "stores", {"full": "aftermath:FullStore", "released": "cli_trackers:Store"})


def record_a_failure(trackers):
    with contextlib.suppress(ArithmeticError), start(trackers=trackers) as run:
        print("first\nlast")
        run.step({"loss": 1.0})
        raise ArithmeticError("nan")


def test_verify_compares_each_part_and_clean_keeps_what_is_lacking():
    record_a_failure(["full"])
    assert cli("edit", "one", "--name", "new", "--tag", "good", "--note", "why").status == 0
    outcome = cli("verify", "one", "--strict")
    assert outcome.status == 0 and "name, tags, note, error, console, packages)" in outcome.out
    with tampering() as held:
        held["more"] |= {"name": "old", "tags": ["good", "odd"], "note": "", "error": ""}
        held["more"] |= {"console": "first\n", "packages": held["more"]["packages"][1:]}
    findings = cli("verify", "one", "--json").json[0]["trackers"]["full"]["findings"]
    assert {each["part"]: each["kind"] for each in findings} == {
        **dict.fromkeys(["name", "tags", "console", "packages"], "different"),
        **dict.fromkeys(["note", "error"], "missing"),
    }
    assert "note or traceback or console or packages" in cli("clean", "--older-than", "0d").out
    assert Path(".trackhub/one/journal").exists()


def test_a_plugin_without_the_new_hooks_still_matches_and_lets_the_run_go():
    record_a_failure(["released"])
    assert cli("edit", "one", "--name", "new").status == 0
    assert cli("verify", "one", "--strict").status == 0
    assert cli("clean", "--older-than", "0d").status == 0
    assert not Path(".trackhub/one").exists()


def test_a_tracker_without_files_matches_and_is_no_reason_to_free_them():
    with start(trackers={"released": {"files": False}}) as run:
        run.log_artifact(write("model.pt", "weights"))
    assert cli("verify", "one", "--strict").status == 0
    assert "not found in any tracker" in cli("clean").out
    assert list(Path(".trackhub/one/files").rglob("model.pt"))
