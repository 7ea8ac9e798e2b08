"""The run-file code, against a file that the SDK wrote."""

import shutil
from pathlib import Path

import pytest
import wandb
from trackhub_wandb._format import run_file
from wandb_store import BLOCK, read_records


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with wandb.init(dir=tmp_path_factory.mktemp("sdk"), mode="offline", settings={"silent": True}) as run:
        for size in [*range(60, 200), *range(16_250, 16_350), 3 * BLOCK]:
            run.log({"text": "x" * size})
    return Path(run.settings.sync_file)


@pytest.fixture
def file(written):
    return Path(shutil.copy(written, "run.wandb"))


def test_any_record_can_be_blanked_in_place(file):
    entries = list(run_file.entries(file))
    assert [entry.record for entry in entries] == list(read_records(file))
    for entry in entries:
        if entry.record.HasField("history"):
            run_file.blank(file, entry.start, entry.size)
    after = list(read_records(file))
    assert [record.ByteSize() for record in after] == [entry.size for entry in entries]
    assert not any(record.HasField("history") for record in after)
    assert after[-1] == entries[-1].record


@pytest.mark.parametrize("cut", [3, 1000, BLOCK - 3, BLOCK, BLOCK + 3, 5 * BLOCK + 7])
def test_a_cut_file_reads_as_a_prefix_and_can_be_followed(file, cut):
    whole, data = list(run_file.entries(file)), file.read_bytes()
    file.write_bytes(data[:cut])
    prefix = list(run_file.entries(file))
    assert prefix == [entry for entry in whole if entry.end <= cut]
    file.write_bytes(data)
    assert prefix + list(run_file.entries(file, prefix[-1].end if prefix else 0)) == whole


def test_damage_costs_one_block(file):
    whole, data = list(run_file.entries(file)), bytearray(file.read_bytes())
    data[BLOCK + 2] ^= 1
    file.write_bytes(data)
    assert list(run_file.entries(file)) == [
        each for each in whole if each.end <= BLOCK or each.start >= 2 * BLOCK
    ]
