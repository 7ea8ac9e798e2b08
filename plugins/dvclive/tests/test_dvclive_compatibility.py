"""What an earlier release stored, and a DVCLive that lacks an internal."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from dvclive.live import Live
from dvclive_helpers import contents, start, train, warnings
from dvclive_store import stored_run
from fixed_attempts import FIRST, SECOND, THIRD, deliver
from trackhub_dvclive import DVCLiveTracker
from trackhub_dvclive._store import ledger

FIXTURE = Path(__file__).parent / "fixtures/format-1"


@pytest.mark.parametrize("again", [[], [FIRST, SECOND]])
def test_a_run_of_format_1_goes_on_and_nothing_is_stored_twice(again):
    shutil.copytree(FIXTURE / "store", "dvclive")
    before = contents("dvclive")
    state = {} if again else json.loads((FIXTURE / "state.json").read_bytes())
    for attempt in again:
        deliver(DVCLiveTracker(), state, **attempt)
    assert contents("dvclive") == before
    deliver(DVCLiveTracker(), state, **THIRD)

    run = stored_run("dvclive")
    assert run.series["loss"] == [(1, 1000), (2, 1000), (3, 2000), (4, 2000), (5, 3000)]
    assert (run.status, run.media, len(run.series)) == ("finished", {"note": [1, 3, 5]}, 2)
    assert run.files == {"weights.pt": [b"3000", b"3000"]}


def test_a_ledger_with_appended_commits_is_read_up_to_the_torn_one():
    held = ledger.read(FIXTURE.with_name("format-1-appended"))

    assert [(each["name"], each["aliases"]) for each in held["artifacts"]] == [("a", ["best"]), ("b", [])]
    assert held["series"]["loss"]["latest"] == [1, 0.5]


def rename(monkeypatch, name):
    """Rename one of `Live`'s methods or attributes, along with each use of it in the class."""
    for key, function in list(vars(Live).items()):
        if code := getattr(function, "__code__", None):
            names = tuple(f"{each}_renamed" if each == name else each for each in code.co_names)
            monkeypatch.setattr(function, "__code__", code.replace(co_names=names))
        if key == name:
            monkeypatch.setattr(Live, f"{name}_renamed", function, raising=False)
            monkeypatch.delattr(Live, name)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("_init_cleanup", None),
        ("_dump_params", None),
        ("_init_dvc", "dvc init"),
        ("_init_test", "DVCLIVE_TEST"),
        ("_init_resume", "metrics.json"),
        ("_init_studio", "Studio"),
        ("_studio_events_to_skip", "Studio"),
        ("_plots", "plots"),
        ("_metrics", "series"),
        ("_images", "images"),
    ],
)
def test_without_an_internal_nothing_is_deleted_and_a_loss_is_named(name, loss, monkeypatch, caplog):
    earlier = train(2)
    rename(monkeypatch, name)
    with start(id=earlier.id, config={"lr": 1}) as run:
        run.native("dvclive").make_summary()
        run.step({"loss": 3})

    stored = stored_run("dvclive")
    assert (stored.series, stored.params) == ({"loss": [(1, 1), (2, 0.5), (3, 3)]}, {"lr": 1})
    named = [
        f"dvclive {version('dvclive')} has no Live.{name}," in each and loss in each
        for each in warnings(caplog)
    ]
    assert named == ([True] if loss else [])
