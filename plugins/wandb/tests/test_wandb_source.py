"""`trackhub import` of W&B's run folders."""

import json
import math
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import wandb
from cli_support import cli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from importing import identity, imported, media, report, snapshot, times
from trackhub_wandb._format import records as _source_records
from trackhub_wandb._format import schema
from wandb.proto import wandb_internal_pb2 as pb
from wandb_stub import Stub
from wandb_support import pointing_at

import trackhub
from trackhub.sources import Damage

START = 1_600_000_000


def items(values):
    return [{"key": key, "value_json": json.dumps(value)} for key, value in values.items()]


def row(step, **values):
    return pb.Record(history={"item": items({"_step": step, "_timestamp": START + step + 0.5, **values})})


def framed(records):
    data, ends = b":W&B\xe1\xbe\x00", []
    for record in records:
        rest, is_first = record.SerializeToString(), True
        while rest or is_first:
            room = 32_768 - len(data) % 32_768 - 7
            if room < 0:
                data += bytes(room + 7)
                continue
            part, rest = rest[:room], rest[room:]
            kind = (2 if is_first else 3) if rest else (1 if is_first else 4)
            data += struct.pack("<IHB", zlib.crc32(bytes([kind]) + part), len(part), kind) + part
            is_first = False
        ends.append(len(data))
    return data, ends


def write(*records, id="a", start=START, top="src"):
    path = Path(top, f"offline-run-20200913_{start % 10**6:06}-{id}", f"run-{id}.wandb")
    (path.parent / "files").mkdir(parents=True, exist_ok=True)
    path.write_bytes(framed([pb.Record(run={"run_id": id, "start_time": {"seconds": start}}), *records])[0])
    return path


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "model.pt").write_bytes(b"weights")
    picture = np.zeros((2, 3, 3), "uint8")
    (folder / "tone.wav").write_bytes(trackhub.Audio(np.zeros(80), sample_rate=8000).data)
    (folder / "clip.gif").write_bytes(trackhub.Video(np.zeros((2, 3, 4, 4), "uint8")).data)
    stub = Stub()  # For a table, wandb 0.19.0 asks the server even when it is offline.
    request.addfinalizer(stub.stop)
    wandb.teardown()  # The SDK reads its variables once.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (pointing_at(stub) | {"WANDB_DATA_DIR": str(folder / "data")}).items():
            patch.setenv(name, value)
        arguments = {"project": "vision", "name": "first", "group": "g", "config": {"opt": {"lr": 0.1}}}
        with wandb.init(dir=str(folder), mode="offline", notes="Why", **arguments) as run:
            run.define_metric("val/*", step_metric="epoch")
            run.define_metric("loss", summary="min")
            for step in range(3):
                run.log(
                    {"loss": 1 / 2**step, "deep": {"x": step}, "_timestamp": START + step}, step=10 * step
                )
            run.log({"epoch": 7, "val/acc": 0.75, "phase": "last"}, step=30)
            rich = {
                "sample": wandb.Image(picture, caption="black"),
                "gallery": [wandb.Image(picture)],
                "weights": wandb.Histogram(np_histogram=([1, 2], [0, 1, 2])),
                "scores": wandb.Table(columns=["a"], data=[[1]]),
                "pictures": wandb.Table(columns=["a"], data=[[wandb.Image(picture, caption="cell")]]),
                "tone": wandb.Audio(str(folder / "tone.wav")),
                "clips": [wandb.Video(str(folder / "clip.gif"), caption="still")],
                "page": wandb.Html("<b>x</b>"),
            }
            run.log(rich, step=40)
            run.config.update({"late": True})
            run.tags = ("a",)
            run.summary["best"] = 0.5
            run.log_artifact(folder / "model.pt", name="net", type="model", aliases=["best"])
        wandb.teardown()
    return folder


def test_a_run_of_todays_sdk_is_read_whole_and_left_as_it_was(written):
    before = snapshot(written)
    [run] = imported(written)
    assert snapshot(written) == before
    assert (run.project, run.name, run.group, run.tags, run.status) == (
        "vision",
        "first",
        "g",
        ("a",),
        "finished",
    )
    assert run.params == {"opt": {"lr": 0.1}, "late": True}
    assert {name: run.series(name) for name in run.series_names} == {
        "loss": [(0, 1), (10, 0.5), (20, 0.25)],
        "deep/x": [(0, 0), (10, 1), (20, 2)],
        "epoch": [(30, 7)],
        "val/acc": [(7, 0.75)],
    }
    assert times(run, "loss") == [START, START + 1, START + 2]
    assert run.summary == {"loss/min": 0.25, "phase": "last", "best": 0.5}
    rich = {name: value for name, step, value in media(run) if step == 40}
    assert set(rich) == {"sample", "gallery/0", "weights", "scores", "pictures", "tone", "clips/0"}
    assert (rich["tone"].sample_rate, rich["clips/0"].caption) == (8000, "still")
    assert rich["pictures"].images[0, 0].caption == "cell"
    assert run.note == "Why"
    assert (rich["sample"].caption, rich["weights"].counts, rich["scores"].rows) == ("black", [1, 2], [[1]])
    files = {each.name: each for each in run.artifacts}
    assert {"page", "notes.md"} < set(files)
    assert (files["net"].type, tuple(files["net"].aliases)) == ("model", ("best",))
    assert (files["net"].path / "model.pt").read_bytes() == b"weights"
    [again] = report(written / "wandb")["runs"]
    assert again["outcome"] == "unchanged"
    assert again["left_out"]["artifacts whose files are not in the source"] == 1


@pytest.mark.slow
def test_it_arrives_in_the_other_trackers(written):
    # The other tests run beside old releases of wandb too, where these trackers are not installed.
    import all_stores
    from mlflow_support import new_database

    new_database(Path.cwd())
    [run] = imported(written, "--to", "mlflow", "--to", "dvclive", "--to", "tensorboard")
    for tracker in ("mlflow", "dvclive", "tensorboard"):
        [stored] = all_stores.STORES[tracker].stored_runs(Path.cwd())
        assert {name: stored.series[name] for name in run.series_names} == {
            name: run.series(name) for name in run.series_names
        }
        assert (float(stored.params["opt/lr"]), stored.media["sample"]) == (0.1, [40])
        assert tracker == "tensorboard" or b"weights" in stored.files["model.pt"]
    assert cli("verify", run.id).status == 0


def test_the_schema_has_the_sdks_numbers_and_types():
    def compare(ours, theirs):
        for field in ours.fields:
            if own := theirs.fields_by_name.get(field.name):
                yield field.full_name, (field.number, field.type) == (own.number, own.type)
                if field.message_type:
                    yield from compare(field.message_type, own.message_type)

    compared = dict(compare(schema.Record.DESCRIPTOR, pb.Record.DESCRIPTOR))
    assert [name for name, is_equal in compared.items() if not is_equal] == []
    assert {"HistoryItem.value_json", "Member.local_path", "Time.nanos"} < set(compared)


def test_a_run_of_wandb_0_12():
    zipfile.ZipFile(Path(__file__).parent / "fixtures/importing/wandb-0.12.21.zip").extractall("src")
    [run] = imported("src")
    assert (run.project, run.name, run.tags, run.status) == ("vision", "first", ("a",), "failed")
    assert (run.params, run.summary) == ({"opt": {"lr": 0.1}}, {"best": 0.25})
    assert run.series("val/acc") == [(0, 0), (10, 0.25), (20, 0.5)]
    assert math.isnan(run.series("bad")[0][1])
    assert sorted((name, step) for name, step, _ in media(run)) == [("sample", 20), ("weights", 20)]
    assert identity(run).environment["host"] == "example"


def test_what_trackhub_wrote_is_passed_over():
    run = trackhub.start(trackers=["wandb"])
    run.log({"loss": 1})
    run.finish()
    write(row(0, loss=1), top="wandb")
    found = report("wandb")
    assert (len(found["runs"]), found["left_out"]["runs that trackhub wrote"]) == (1, 1)


def test_a_run_that_grew_moved_and_was_resumed_offline_adds_only_what_is_new():
    write(row(0, loss=3))
    assert imported("src")[0].status == "killed"
    shutil.move("src", "moved")
    write(row(0, loss=3), row(1, loss=2), top="moved")
    write(row(0, loss=1), pb.Record(exit={}), start=START + 100, top="moved")
    assert [each["added"] for each in report("moved")["runs"]] == [{"scalars": 1}] * 2
    [run] = imported("moved")
    assert (run.series("loss"), run.status) == ([(0, 3), (1, 2), (2, 1)], "finished")


@pytest.mark.parametrize(
    ("column", "steps"),
    [([100, 200, 300], [100, 200, 300]), ([5, 6, 5], [0, 1, 2]), ([1, 1.5, 2], [0, 1, 2])],
)
def test_a_step_column_of_the_users_own(column, steps):
    write(*(row(index, loss=index, global_step=step) for index, step in enumerate(column)), row(3, other=1))
    [run] = imported("src")
    assert (run.series("loss"), run.series("other")) == (list(zip(steps, range(3), strict=True)), [(3, 1)])


def test_files_beside_the_run_file_and_paths_that_lead_out():
    Path("outside.json").write_text('{"columns": ["a"], "data": [[1]]}', encoding="utf-8")
    table = {"_type": "table-file", "path": "media\\t.json"}
    files = write(row(0, loss=1, near=table, far={**table, "path": "../../../outside.json"})).parent / "files"
    (files / "media").mkdir()
    shutil.copy("outside.json", files / "media/t.json")
    (files / "config.yaml").write_text("wandb_version: 1\nlr: {value: 0.1}\n", encoding="utf-8")
    (files / "events.out.tfevents.1.host").touch()
    (files / "link").symlink_to(Path("outside.json").absolute())
    [found] = report("src", status=1)["runs"]
    assert found["left_out"] == {"copies of event files": 1, "links that lead out of the source": 1}
    assert len(found["damage"]) == 1 and "'far'" in found["damage"][0]
    run = trackhub.read(found["id"])
    assert ([name for name, *_ in media(run)], run.params, list(run.artifacts)) == (["near"], {"lr": 0.1}, [])


@pytest.mark.parametrize("place", ["records", "output.log", "logs/output_1.log"])
def test_the_console_and_the_packages_are_no_artifacts_and_secrets_are_masked(place):
    text = "epoch 1\nconnecting to https://user:hunter2secret@host/db\n"
    files = write(row(0, loss=1), pb.Record(output_raw={"line": text})).parent / "files"
    if place != "records":
        (files / place).parent.mkdir(exist_ok=True)
        (files / place).write_text(text, encoding="utf-8")
    (files / "requirements.txt").write_text("torch==2.1\n", encoding="utf-8")
    [run] = imported("src", "--to", "tensorboard")
    assert (run.console.count("epoch 1\nconnecting"), list(run.artifacts)) == (1, [])
    kept = b"".join(
        path.read_bytes() for path in Path().rglob("*") if path.is_file() and "src" not in path.parts
    )
    assert b"hunter2secret" not in kept and b"torch==2.1" in kept


def test_empty_files_and_values_past_the_limits_cost_only_themselves(monkeypatch):
    monkeypatch.setattr(_source_records, "MOST_BYTES", 200_000)
    deep = row(1, loss=2)
    deep.history.item.add(key="deep", value_json="[" * 100_000)
    deep.history.item.add(nested_key=["k"] * 51, value_json="1")
    write(row(0, text="x" * 200_001), deep)
    write(id="b").write_bytes(b"")
    first, second = report("src", status=1)["runs"]
    assert trackhub.read(first["id"]).series("loss") == [(1, 2)]
    assert len(first["damage"]) == 3 and "larger than" in first["damage"][0]
    assert second["damage"][0].endswith("run-b.wandb is empty.")


RECORDS = [row(step, loss=step, text="x" * (40_000 if step == 3 else step)) for step in range(8)]
DATA, ENDS = framed(RECORDS)
NEAR_AN_END = st.builds(lambda end, back: end - back, st.sampled_from([*ENDS, 32_790]), st.integers(1, 60))
SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def read(data):
    Path("run.wandb").write_bytes(data)
    found = list(_source_records.records(Path("run.wandb")))
    sound = [pb.Record.FromString(each.SerializeToString()) for each in found if not isinstance(each, Damage)]
    return sound, len(sound) < len(found)


@SEEDED
@given(st.integers(0, len(DATA)) | NEAR_AN_END | st.sampled_from(ENDS))
def test_a_cut_costs_only_the_records_after_it(size):
    whole = [record for record, end in zip(RECORDS, ENDS, strict=True) if end <= size]
    assert read(DATA[:size]) == (whole, size not in ENDS)


@SEEDED
@given(st.integers(7, len(DATA) - 1) | NEAR_AN_END, st.integers(1, 255))
def test_an_altered_byte_costs_only_its_record(at, bits):
    data = bytearray(DATA)
    data[at] ^= bits
    hit = next(index for index, end in enumerate(ENDS) if at < end)
    assert read(data) == (RECORDS[:hit] + RECORDS[hit + 1 :], True)


def test_a_growing_file_is_followed_from_the_end_of_any_record():
    path = Path("run.wandb")
    path.write_bytes(DATA)
    whole = list(_source_records.entries(path))
    assert [entry.end for entry in whole] == ENDS
    for count, end in enumerate(ENDS, 1):
        assert list(_source_records.entries(path, end)) == whole[count:]


def test_a_used_artifact_is_an_input_once():
    write(row(0, loss=1), pb.Record(use_artifact={"id": "7", "type": "model", "name": "base:v3"}))
    for _ in range(2):
        cli("import", "src")
    (run,) = trackhub.runs()
    assert [(each.name, each.type, each.uri) for each in run.inputs] == [
        ("base:v3", "model", "wandb:base:v3")
    ]
    assert len(list(run.dir.glob("journal/*.journal"))) == 1
