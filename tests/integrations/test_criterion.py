"""The criterion and the state file that adapters share."""

import json
import pickle
from pathlib import Path

import pytest

import trackhub
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.pickling import PicklesPlainly


class Adapter(PicklesPlainly):
    pass


class Place(state_file.Saved):
    epochs: int


def test_a_criterion_is_checked_before_training():
    with pytest.raises(trackhub.SetupError, match="which is better"):
        Criterion.checked("loss", None)


def test_a_checkpoint_without_a_score_is_only_the_last(warnings):
    criterion, file = Criterion.checked("loss", "min"), Path("weights")
    file.write_bytes(b"0")
    with trackhub.start("p", trackers=[]) as run:
        run.step({"lose": 0})
        criterion.warn_if_missing(run)
        criterion.promise(run)(file)
        run.step({"loss": 3})
        criterion.warn_if_missing(run)
        criterion.promise(run)(file)
        for values in ({"loss": 2}, {"loss": "low"}, {}):
            run.step({"loss": 1})
            criterion.promise(run, values)(file)
    summary = trackhub.read(run.dir).summary
    assert (summary["best/loss"], summary["best_step/loss"]) == (2, 3)
    [warning] = warnings()
    assert "Did you mean 'lose'?" in warning


def test_a_pickle_with_separate_attributes_gets_its_criterion():
    adapter = Adapter()
    adapter._metric, adapter._mode = "loss", "min"
    assert pickle.loads(pickle.dumps(adapter))._criterion == ("loss", "min", 1)


def test_a_state_file_is_read_whole_or_not_at_all(warnings):
    bucket = {}
    with trackhub.start("p", trackers=[]) as run:
        place = Place(run.state_dict(), epochs=2)
        state_file.write(run, "s3://b/state", place, put=bucket.__setitem__)
    assert state_file.read_as(Place, "s3://b/state", get=bucket.get) == place
    assert state_file.read_as(Place, "missing") is None and not warnings()
    for damaged in ({"trackhub": place.trackhub}, {"trackhub": {"format": 1}, "epochs": 2}):
        Path("state").write_text(json.dumps(damaged), encoding="utf-8")
        assert state_file.read_as(Place, "state") is None
    assert len(warnings()) == 2
