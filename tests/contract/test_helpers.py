"""What trackers share for artifacts' versions and for a run's texts."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from trackhub.plugin import Artifact, RecordId, TextFiles, error_message, rank_version


def model(order):
    return Artifact(
        id=RecordId("a", 1),
        step=1,
        time=1.0,
        name="m",
        type="model",
        path=Path(),
        aliases=["a", "b"],
        order=order,
    )


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([], (True, ["a", "b"])),
        ([([5.0, 1], ["a"]), ([4.0, 9], ["b"])], (True, ["a", "b"])),
        ([([5.0, 2], ["a", "b"])], (True, ["a", "b"])),
        ([([5.0, 3], ["a"])], (False, ["b"])),
        ([([6.0, 0], [])], (False, ["a", "b"])),
    ],
    ids=["first", "after older ones", "again", "after a newer one", "from a late attempt"],
)
def test_a_version_takes_only_the_aliases_that_no_newer_one_has(stored, expected):
    assert rank_version(model((5.0, 2)), stored) == expected


def test_texts_come_back_from_their_files():
    texts, run = TextFiles(), SimpleNamespace(created=1.0)
    files = {
        **texts.for_console(run, "elsewhere\n", 2.0),
        **texts.for_console(run, "first \udcff\n", 1.0),
        **texts.for_error("Boom"),
        **texts.for_provenance(["a==1", "b==2"], None),
    }
    assert texts.read_back(files, files.get) == {
        "console": "first \\udcff\nelsewhere\n",
        "error": "Boom",
        "packages": ["a==1", "b==2"],
    }


def test_the_last_attempts_folder_counts():
    files = {"logs/2/error.txt": b"new", "logs/1/error.txt": b"old", "logs/my-error.txt": b"other"}
    assert TextFiles().read_back(files, files.get) == {"console": "", "error": "new", "packages": []}


PLAIN = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    f()\nValueError: no\nreally\n'
GROUP = """  + Exception Group Traceback (most recent call last):
  |   File "a.py", line 1, in f
  | ExceptionGroup: some (1 sub-exception)
  +-+---------------- 1 ----------------
    | Traceback (most recent call last):
    |   File "a.py", line 2, in g
    |     g()
    | ValueError: no
    | really
    +------------------------------------
"""


@pytest.mark.parametrize("traceback", [PLAIN, GROUP, "ValueError: no\nreally"])
def test_the_error_message_is_what_follows_the_last_frame(traceback):
    assert error_message(traceback) == "ValueError: no\nreally"
