import os
from pathlib import Path

import numpy as np
import pytest
from cli_support import cli, files_in, start, write
from scripts import script

import trackhub
from trackhub._maintenance.leftovers import draft_folder


def fetched(*arguments):
    """Into a new folder."""
    outcome = cli("fetch", "one", *arguments, "--out", f"out/{os.urandom(4).hex()}")
    assert outcome.status == 0, outcome.err
    return Path(outcome.out.strip()).read_text(encoding="utf-8")


def train(**arguments):
    with start(**arguments) as run:
        for weights, accuracy in (("first", 0.8), ("best!", 0.9), ("third", 0.7)):
            run.step({"acc": accuracy})
            run.log_checkpoint(write("work/last.pt", weights), metric="acc", mode="max", name="ckpt", keep=2)
            run.log_artifact(write("work/notes.txt", weights), aliases=[weights[0]])
        write("work/model/inner/weights", "folder")
        run.log_artifact("work/model", type="model")


def test_each_way_to_name_a_file():
    train()
    assert fetched() == fetched("ckpt") == fetched("ckpt:best") == fetched("notes.txt:2") == "best!"
    assert fetched("last") == fetched("ckpt:last") == fetched("notes.txt") == "third"
    assert fetched("ckpt:top-2") == fetched("notes.txt:f") == "first"
    assert cli("fetch", "one", "model").status == 0
    assert files_in("model") == {Path("model/inner/weights"): b"folder"}
    assert cli("fetch", "one", "notes.text").is_refusal("Did you mean 'notes.txt'?")
    assert cli("fetch", "one", "ckpt:worst").is_refusal("Its newest are: best, top-2, last")


def test_the_default_is_the_best_checkpoint_then_the_model_then_the_last_and_never_a_guess():
    with start() as run:
        run.log_artifact(write("notes", "x"))
        assert cli("fetch", "one").is_refusal(
            "no checkpoint or model. Name what to fetch. Choose from: notes"
        )
        run.log_checkpoint(write("a", "last"))
        assert fetched() == "last"
        run.log_artifact(write("a", "model"), type="model")
        assert fetched() == "model"
        run.log_checkpoint(write("a", "low"), score=1, mode="min")
        assert fetched() == "low"
        run.log_checkpoint(write("a", "high"), score=1, mode="max")
    assert cli("fetch", "one").is_refusal("Name one: checkpoint-min:best, checkpoint-max:best")


def test_nothing_is_overwritten():
    train()
    assert cli("fetch", "one").out == f"{Path('last.pt').absolute()}\n"
    assert "is there already" in cli("fetch", "one").err
    assert cli("fetch", "one", "last").is_refusal("choose another folder with --out")
    assert Path("last.pt").read_text(encoding="utf-8") == "best!"
    Path("notes.txt").symlink_to("elsewhere")
    assert cli("fetch", "one", "notes.txt").is_refusal("exists")
    assert cli("fetch", "one", "--out", "last.pt").is_refusal("is not a folder")
    assert {path.name for path in Path().iterdir()} == {".trackhub", "work", "last.pt", "notes.txt"}


def test_after_clean_it_comes_from_the_first_tracker_that_has_the_very_bytes(keeper):
    train(trackers={"keeper": {}, "second": {"plugin": "keeper", "dir": "second"}})
    cli("clean")
    assert not files_in(".trackhub/one/files")
    assert "out of keeper" in cli("fetch", "one", "model").err
    assert files_in("model") == {Path("model/inner/weights"): b"folder"}
    write("store/ckpt.best/content", "wrong")
    assert fetched() == "best!"
    write("second/down", "")
    outcome = cli("fetch", "one", "--out", "none")
    assert (outcome.status, outcome.out, list(Path("none").iterdir())) == (1, "", [])
    assert "cleaned; keeper: its digest is" in outcome.err and "second: ConnectionError" in outcome.err
    assert "only the newest version" in cli("fetch", "one", "notes.txt:f").err


def test_without_a_digest_it_says_what_was_checked(keeper):
    train(trackers=["keeper", "scalars-only"])
    cli("clean", "--force")
    assert "only its size is checked" in cli("fetch", "one").err
    assert Path("last.pt").read_text(encoding="utf-8") == "best!"
    write("store/notes.txt.None/content", "too long")
    outcome = cli("fetch", "one", "notes.txt")
    assert (outcome.status, Path("notes.txt").exists()) == (1, False)
    assert "8 bytes, and not 5" in outcome.err and "no on_fetch hook" in outcome.err


def test_a_file_that_was_only_pointed_at_is_not_taken_once_it_has_changed():
    with start() as run:
        run.log_artifact(write("big.bin", "old"), copy=False)
    assert fetched("big.bin") == "old"
    write("big.bin", "newer")
    outcome = cli("fetch", "one", "big.bin", "--out", "again")
    assert outcome.status == 1 and "has changed since it was logged" in outcome.err


def test_rich_values_become_files():
    images = [trackhub.Image(np.full((2, 2), shade, np.uint8)) for shade in (0, 255)]
    sound = trackhub.Audio(np.zeros(80), sample_rate=8000)
    with start() as run:
        for text in ("early", "late"):
            run.step({"text": trackhub.Text(text), "val/gallery": images, "sound": sound})
        run.log({"table": trackhub.Table([["=1+1", images[1]]], columns=["a", "b"])})
    assert (fetched("text"), fetched("text:1")) == ("late", "early")
    for name in ("val/gallery", "sound", "table"):
        assert cli("fetch", "one", name, "--out", "got").status == 0
    assert {path.name: data for path, data in files_in("got").items()} == {
        "val_gallery_0-2.png": images[0].data,
        "val_gallery_1-2.png": images[1].data,
        "sound-2.wav": sound.data,
        "table-2.csv": b"a,b\r\n'=1+1,[image]\r\n",
        "table-2-row0-column1.png": images[1].data,
    }


@pytest.mark.parametrize("name", ["../../up", "/abs/olute", "..", "n" * 300])
def test_no_name_leads_out_of_the_folder(name):
    with start() as run:
        run.log({name: trackhub.Text("value")})
        run.log_artifact(write("work/file", "file"), name=f"{name}/f")
    for wanted in (name, f"{name}/f"):
        assert Path(cli("fetch", "one", wanted, "--out", "a/b").out.strip()).parent == Path("a/b").absolute()
    assert sorted(files_in("a").values()) == [b"file", b"value"]


def test_the_next_fetch_removes_what_a_killed_one_left_and_spares_one_under_way():
    train()
    killed = """
        from trackhub._cli import main
        from trackhub._maintenance import fetching
        fetching._move_into_place = lambda *_: os.kill(os.getpid(), 9)
        main()
    """
    script(killed, "fetch", "one", "--out", "out", status=-9)
    assert list(Path("out").rglob("last.pt"))
    with draft_folder(Path("out")) as under_way:
        assert cli("fetch", "one", "notes.txt", "--out", "out").status == 0
        assert under_way.exists()
    assert os.listdir("out") == ["notes.txt"]
