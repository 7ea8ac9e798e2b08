"""Proof that the conformance suite passes sound trackers, and catches each planted bug."""

import subprocess
import sys
from pathlib import Path

import planted_trackers as planted
import pytest

from trackhub.testing import TrackerConformance
from trackhub.testing._harness import Harness

KILLED = "a_worker_is_killed_between_writes"
LATE = "an_old_attempt_is_synced_late"
AGAIN = "a_rewind_within_an_attempt_is_synced_again"
FAILURES = (pytest.fail.Exception, AssertionError)


class TestSoundTracker(TrackerConformance):
    tracker = planted.Sound
    worker_kills = 2


class TestImagesOnly(TrackerConformance):
    tracker = planted.ImagesOnly


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run_one_test(tracker, test, **attributes):
        name, *arguments = test.split()
        cls = getattr(planted, tracker)
        cls = type(tracker, (cls,), attributes) if attributes else cls
        harness = Harness(cls, {}, tmp_path / str(len(list(tmp_path.iterdir()))), monkeypatch)
        try:
            getattr(TrackerConformance(), f"test_{name}")(harness, *arguments)
        finally:
            harness.close()

    return run_one_test


@pytest.fixture
def passes(check):
    def without_a_skip(*arguments, **attributes):
        try:
            check(*arguments, **attributes)
        except pytest.skip.Exception as skip:
            pytest.fail(f"It was skipped: {skip}")

    return without_a_skip


@pytest.fixture
def fails(passes):
    def with_the_message(tracker, test, message, **attributes):
        with pytest.raises(FAILURES, match=f"(?s){message}") as failure:
            passes(tracker, test, **attributes)
        assert "It was skipped" not in str(failure.value)

    return with_the_message


@pytest.mark.parametrize(
    ("tracker", "test", "message"),
    [
        ("Repeats", "redelivery", "at step 3, .* at step 5 more often than logged.*row.id"),
        ("ForgetsTheBookmark", "redelivery", "more often than logged.*on_read_bookmark"),
        ("TrustsItsState", "redelivery_from_the_start", "1.0 at step 1.*more often than logged"),
        ("StartsAfresh", "reopening_mid_stream", "'loss' lacks 1.0 at step 1, 0.5 at step 2"),
        ("StartsAfresh", "rewind another-machine", "'loss' lacks 1.0 at step 1"),
        ("RewindsEachTime", AGAIN, "lacks 7.0 at step 3, 8.0 at step 4.*until the run was sent again"),
        ("KeepsRowsByIdAlone", AGAIN, "still has .* at step 5 from before.*until the run was sent again"),
        ("MergesNames", "awkward_names", "'recall@10' lacks 2.0 at step 1. No series has this name"),
        ("Escapes", "awkward_names", "led outside.*safe_name"),
        ("ChokesOnNan", "nan_and_extreme_values", "ChokesOnNan.on_scalars raised ValueError.*NaN"),
        ("DropsLateSteps", "steps_in_any_order", "'b' lacks 2.0 at step 1"),
        ("TakesOneRow", "a_backlog", r"'loss' lacks .* and \d+ more"),
        ("PlotsTheSummary", "a_training_loop", "'val/acc' has 0.9 at step 4, which was never logged"),
        ("ForgetsParams", "params", "'lr' is missing"),
        ("KeepsTheFirstVersion", "artifacts", "notes.txt.*newest version"),
        ("KeepsTheFirstVersion", "checkpoints", "'best'.*newest version"),
        ("RepeatsTheConsole", "a_failure_is_explained", "a line twice.*position"),
        ("DropsTheNote", "an_edit", "missing: note"),
        ("KeepsTheFirstAxes", "axes", r"'train/\*' is not as in the journal"),
        ("KeepsTheFirstTable", "a_growing_table", "different: tables"),
        ("RepeatsInputs", "inputs", "reports the inputs"),
        ("FetchesTheLast", "fetching", "newest version of .'net', 'best'"),
        ("PromotesAnew", "promoting", "twice gave 'MODEL v1' and 'MODEL v2'"),
        ("PromotesAnything", "promoting", "an artifact that the tracker lacks"),
        ("RefusesTooLate", "promoting", "After a refusal, a model's first version is 'MODEL v2'"),
        ("CannotBeRead", "params", "has no on_read_back"),
    ],
)
def test_a_broken_tracker_fails_with_a_message_that_helps(fails, tracker, test, message):
    fails(tracker, test, message)


@pytest.mark.parametrize(
    ("tracker", "test", "limit", "message"),
    [
        ("Rounds", "a_training_loop", "float32", 'declare the limit "float32"'),
        ("ClipsInfinity", "nan_and_extreme_values", "no-infinity", "lacks inf at step 2"),
        ("OnePerStep", "steps_in_any_order", "last-per-step", "lacks 1.0 at step 100"),
        ("IgnoresRewind", "rewind .trackhub", "no-rewind", 'on_rewind, or declare the limit "no-rewind"'),
        ("IgnoresTheBatchsRewind", "rewind .trackhub", "no-rewind", "Delete them at batch.rewind"),
        ("NeverKilled", "status killed", "no-killed", "The status is 'failed'"),
        ("LateStatusWins", LATE, "no-attempt-order", "The status is 'failed'.*no-attempt-order"),
        ("LateParamsWin", LATE, "no-attempt-order", "'lr' is 0.1, but 0.2"),
        ("LateSummaryWins", LATE, "no-attempt-order", "verdict: 'old', and the journal has 'new'"),
        ("LateCheckpointWins", LATE, "no-attempt-order", "'last'.*newest version"),
        ("LateRowsComeBack", LATE, "no-attempt-order", "still has .* at step 3"),
    ],
)
def test_a_limit_passes_only_when_declared(fails, passes, tracker, test, limit, message):
    fails(tracker, test, message)
    passes(tracker, test, limits=frozenset({limit}))


@pytest.mark.parametrize(
    ("tracker", "test", "message", "declaration"),
    [
        ("ADayOff", "times", r"\+86,400 seconds", {"limits": {"no-times"}}),
        ("StampsOnArrival", "times", r"\+3,6\d\d seconds", {"limits": {"no-times"}}),
        ("TellsNoTime", "times", "no latest_time", {"limits": {"no-times"}}),
        ("StoresNoStatus", "status finished", 'leave "status" out', {"kinds": {"scalars", "params"}}),
    ],
)
def test_what_is_not_stored_must_be_declared(fails, check, tracker, test, message, declaration):
    fails(tracker, test, message)
    with pytest.raises(pytest.skip.Exception, match="unchecked"):
        check(tracker, test, **declaration)


def test_a_tracker_is_held_to_the_kinds_that_it_declares(fails, passes):
    passes("ImagesOnly", "rich_values")
    fails("ImagesOnly", "rich_values", "missing: table.*ReadBack.kinds", kinds=None)
    fails("ImagesOnly", "rich_values", "missing: text", kinds={"image", "text"})


def test_data_and_bookmark_in_two_writes_are_caught_by_the_kill_alone(fails, passes):
    for test in ("redelivery", "redelivery_from_the_start", "reopening_mid_stream"):
        passes("BookmarkAfterThePoints", test)
    fails("BookmarkAfterThePoints", KILLED, "more often than logged.*killed between writes")


@pytest.mark.slow
def test_the_kill_finds_lost_points_too_and_passes_a_single_write(fails, passes):
    fails("BookmarkBeforeThePoints", KILLED, "'loss' lacks .*killed between writes")
    passes("SoundBatches", KILLED)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"limits": {"float-32"}}, "unknown limit 'float-32'"),
        ({"kinds": {"images"}}, "unknown kind 'images'"),
    ],
)
def test_a_misspelt_declaration_is_named(fails, declaration, message):
    fails("Sound", "a_training_loop", message, **declaration)


@pytest.mark.parametrize(
    ("tracker", "test", "attributes", "reason"),
    [
        ("CannotTell", "params", {}, "reports no params"),
        ("HasNoRegistry", "promoting", {}, "no registry"),
        ("Sound", KILLED, {"__doc__": "Made in a function."}, "not at the top level of a file"),
    ],
)
def test_what_the_suite_cannot_tell_is_unchecked(check, tracker, test, attributes, reason):
    with pytest.raises(pytest.skip.Exception, match=reason):
        check(tracker, test, **attributes)


def test_a_class_in_a_test_file_is_killed_and_the_session_ends_with_what_is_unchecked():
    Path("checks").mkdir()
    Path("checks/test_acme.py").write_text(
        f"""
import sys
sys.path.append({str(Path(planted.__file__).parent)!r})
from planted_trackers import SoundBatches
from trackhub.testing import TrackerConformance

class Acme(SoundBatches):
    limits = frozenset({{"no-rewind"}})

class TestAcme(TrackerConformance):
    tracker = Acme
    worker_kills = 1
""",
        encoding="utf-8",
    )
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", "--disable-plugin-autoload"]
    command += ["-k", "killed_between or axes or fetching"]
    *_, unchecked, counts = subprocess.check_output(command, text=True).splitlines()
    assert counts.startswith("2 passed, 1 skipped")
    assert unchecked == (
        "Not checked for Acme: axes, on_fetch, how rich values look, uploads in threads. "
        "Its declared limits: no-rewind."
    )
