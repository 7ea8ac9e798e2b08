"""Snapshots and trackers' copies on a disk with little room."""

import os
import shutil
from pathlib import Path

import pytest
from cli_support import cli, install_trackers
from probe import Seen
from scripts import command, install, python, write_script
from small_disk import small_disk

import trackhub
from trackhub.plugin import NoRoom, copy, require_room

MB = 1_000_000


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 20 * MB) as folder:
        yield folder


@pytest.fixture
def copier(site):
    install(site, "copier", {"copier": "probe:Copier"})
    return {"copier": {"inline": True}}


def save(path, letter, size=2 * MB):
    Path(path).write_bytes(letter.encode() * size)
    return Path(path)


def used(disk):
    return shutil.disk_usage(disk).used


def test_a_script_that_logs_more_than_fits_can_still_save(disk, warnings):
    with trackhub.start(trackers=[], dir=disk / "journals") as run:
        for epoch, letter in enumerate("abcdefghijklmnop"):
            os.replace(save(disk / "draft.pt", letter), disk / "last.pt")
            run.log_artifact(disk / "last.pt")
            run.log({"loss": epoch}, step=epoch)
            assert shutil.disk_usage(disk).free >= 2 * MB
    assert len(trackhub.read(run.dir).series("loss")) == 16
    [warning] = warnings()
    assert "logged by reference" in warning


def test_a_reference_is_delivered_unless_it_has_changed(disk, site):
    save(disk / "filler", "x", 17 * MB)
    with trackhub.start(trackers=[], dir=disk / "journals") as run:
        run.log_artifact(save("steady.pt", "a"))
        run.log_artifact(save("overwritten.pt", "b"))
    os.utime(save("overwritten.pt", "c"), (0, 1))
    command("sync", run.dir, "--to", "probe", status=None)
    assert [each["name"] for each in Seen().of("artifact")] == ["steady.pt"]


def test_a_reference_does_not_displace_the_best_snapshot(disk, start):
    with start(dir=disk / "journals") as run:
        run.log_checkpoint(save("last.pt", "a"), score=1, mode="max", name="model")
        save(disk / "filler", "x", 15 * MB)
        run.log_checkpoint(save("last.pt", "b"), score=2, mode="max", name="model")
    assert {slot: text[0] for (_, slot), text in Seen().slots.items()} == {"best": "a", "last": "b"}
    assert [path.read_bytes()[:1] for path in run.dir.glob("files/*/*")] == [b"a"]


def test_a_tracker_without_room_leaves_files_out_and_goes_on(disk, copier, warnings):
    save(disk / "filler", "x", 17 * MB)
    with trackhub.start(trackers=copier) as run:
        Path("store").symlink_to(disk)
        for step, letter in enumerate("abc"):
            run.log_artifact(save(f"{letter}.pt", letter))
            run.log({"loss": 1.0}, step=step)
    assert len(Seen().series("loss")) == 3
    assert os.listdir(disk) == ["filler"]
    assert len([each for each in warnings() if "nearly full" in each]) == 1


def test_equal_snapshots_and_a_tracker_s_copies_stand_once(disk, copier):
    Path("store").symlink_to(disk)
    with trackhub.start(trackers=copier, dir=disk / "journals") as run:
        run.log_artifact(save("best.pt", "a"))
        run.log_artifact(save("last.pt", "a"))
        assert used(disk) < 3 * MB
        run.log_artifact(save("other.pt", "b"))
    assert [(disk / name).read_bytes()[:1] for name in ("best.pt", "last.pt", "other.pt")] == [
        b"a",
        b"a",
        b"b",
    ]
    assert not (disk / "best.pt").stat().st_mode & 0o222


@pytest.mark.parametrize("snapshot", [True, False])
def test_the_user_s_own_file_is_never_linked(copier, snapshot):
    with trackhub.start(trackers=copier) as run:
        run.log_artifact(own := save("model.pt", "a"), copy=snapshot)
    assert own.stat().st_nlink == 1
    save("model.pt", "b")
    assert Path("store/model.pt").read_bytes()[:1] == b"a"


def test_a_folder_that_does_not_fit_leaves_nothing(disk):
    Path("shards").mkdir()
    for number in range(4):
        save(f"shards/{number}", "a", 3 * MB)
    with pytest.raises(NoRoom):
        copy(Path("shards"), disk / "shards")
    assert os.listdir(disk) == []


def test_a_disk_that_tells_no_size_has_room(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (0, 0, 0))
    copy(save("model.pt", "a"), Path("copy.pt"))
    assert Path("copy.pt").stat().st_size == 2 * MB


def test_a_large_disk_keeps_a_gigabyte(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**12, 0, 1004 * MB))
    require_room(Path("not/there/yet"), 2 * MB)
    with pytest.raises(NoRoom):
        require_room(Path("not/there/yet"), 3 * MB)


def test_verify_does_not_vouch_for_a_shared_snapshot_that_was_written_into(tmp_path, monkeypatch):
    install_trackers(tmp_path / "site", monkeypatch)
    with trackhub.start(id="one", trackers={"store": {"inline": True}}) as run:
        run.log_artifact(save("model.pt", "a"))
    os.utime(save(next(run.dir.glob("files/*/model.pt")), "b"), (0, 1))
    assert "has changed since it was logged" in cli("verify", "one").out


def test_an_older_checkpoint_goes_only_once_the_new_one_is_on_the_disk(monkeypatch):
    snapshots_at_sync = {}
    with trackhub.start(trackers=[]) as run:
        run.log_checkpoint(save("last.pt", "a", 10))

        def note(fd):
            snapshots_at_sync[os.fstat(fd).st_ino] = len(list(run.dir.glob("files/*/last.pt")))

        monkeypatch.setattr(os, "fsync", note)
        run.log_checkpoint(save("last.pt", "b", 10))
    [newer] = run.dir.glob("files/*/last.pt")
    assert snapshots_at_sync[newer.stat().st_ino] == 2


@pytest.mark.slow
def test_four_real_trackers_leave_a_script_room_to_finish(disk):
    source = """
        with trackhub.start(id="run", trackers=["dvclive", "mlflow", "tensorboard", "wandb"]) as run:
            for epoch in range(10):
                with open("draft.pt", "wb") as file:
                    file.write(os.urandom(2_000_000))
                os.replace("draft.pt", "last.pt")
                run.log_artifact("last.pt")
                run.step({"loss": 1.0})
                run.wait()
        assert {each.state for each in run.wait().values()} == {"delivered"}
    """
    python(Path(write_script(source)).absolute(), cwd=disk, env=os.environ | {"WANDB_MODE": "offline"})
    assert shutil.disk_usage(disk).free > MB
