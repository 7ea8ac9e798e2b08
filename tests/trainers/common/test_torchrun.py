"""Two gloo ranks under the real launcher."""

import json
import math
from pathlib import Path

import pytest
import tensorboard_store
import torch
from pages import run_page
from scripts import python, two_ranks, write_script

import trackhub
from trackhub.integrations import torch as helpers
from trackhub.integrations.torch import agreed_stop, mean_over_ranks

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_torchrun.py"
# Port 0 is any free one.
LAUNCH = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"

JOB = """
    import json, logging, numpy, torch, torch.distributed as dist
    from pathlib import Path
    from unittest import mock
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from trackhub.integrations.torch import agreed_stop, mean_over_ranks

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    logging.basicConfig(filename=f"warnings-{rank}.log")
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    seen = {"losses": []}

    def train_step(run):
        loss = model(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen["losses"].append(loss.item())
        run.step(mean_over_ranks({"loss": loss}))

    with trackhub.start(name="steps", trackers=["tensorboard"]) as run:
        for step in range(1, 100):
            train_step(run)
            if (rank, step) == (1, 3):
                run.request_stop("rank 1 is preempted")
            if step % 2 == 0 and agreed_stop(run):
                break
    with trackhub.start(name="epochs", trackers=[]) as run:
        for epoch in run.epochs(10):
            train_step(run)
            if (rank, epoch) == (1, 1):
                run.request_stop("plateau")

    values = {
        "half": torch.tensor([1.0 + rank], dtype=torch.bfloat16),
        "count": 2**40 + rank,
        "val": {"acc": numpy.float32(rank), "note": f"rank {rank}"},
        "sometimes": None if rank == 0 else 4.0,
        "never": None,
        "nan": float("nan") if rank else 1.0,
    }
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        seen["means"] = mean_over_ranks(dict(reversed(values.items())) if rank else values)
    seen["collectives"], seen["own"] = all_reduce.call_count, values["half"].item()
    seen["empty"] = mean_over_ranks({})
    seen["mismatch"] = mean_over_ranks({f"loss-{rank}": rank})
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    shares = {
        "sum": DTensor.from_local(torch.tensor(1.0 + rank), mesh, [Partial()]),
        "shard": DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Shard(0)]),
    }
    with trackhub.start(name="dtensors", trackers=[]) as run:
        run.step(shares | {"whole": shares["sum"].redistribute(mesh, [Replicate()])})
        run.step(mean_over_ranks({"sum": shares["sum"]}))
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
"""


def torchrun(program, **options):
    return python("-m", "torch.distributed.run", *LAUNCH.split(), program, **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The job's folder, and what each rank saw."""
    folder = tmp_path_factory.mktemp("job")
    torchrun(write_script(JOB, folder / "train.py"), cwd=folder)
    return folder, [json.loads((folder / f"seen-{rank}.json").read_bytes()) for rank in (0, 1)]


def test_two_ranks_give_one_run_of_their_mean(job):
    folder, (first, second) = job
    (run,) = tensorboard_store.stored_runs(folder)
    assert first["losses"] != second["losses"]
    means = [(one + other) / 2 for one, other in zip(first["losses"], second["losses"], strict=True)]
    assert run.series["loss"] == [(step, pytest.approx(mean)) for step, mean in enumerate(means[:4], 1)]
    assert len(list(folder.glob(".trackhub/*/journal/*.journal"))) == 3


def test_a_stop_on_rank_1_ends_both_ranks(job):
    folder, ranks = job
    steps, epochs = (trackhub.read(name, dir=folder / ".trackhub") for name in ("steps", "epochs"))
    assert (steps.status, steps.summary["stop_reason"]) == ("finished", "rank 1 is preempted")
    assert (len(epochs.series("loss")), epochs.summary["stop_reason"]) == (2, "plateau")
    assert [len(seen["losses"]) for seen in ranks] == [6, 6]


@pytest.mark.parametrize("rank", [0, 1])
def test_any_numbers_in_any_order_take_one_collective(job, rank):
    seen = job[1][rank]
    means = dict(seen["means"])
    assert math.isnan(means.pop("nan"))
    assert means == {
        "half": 1.5,
        "count": 2**40 + 0.5,
        "val": {"acc": 0.5, "note": f"rank {rank}"},
        "sometimes": 4.0,
        "never": None,
    }
    assert (seen["collectives"], seen["own"], seen["empty"]) == (1, 1.0 + rank, {})


@pytest.mark.parametrize("rank", [0, 1])
def test_other_names_on_another_rank_are_not_mixed(job, rank):
    folder, ranks = job
    assert ranks[rank]["mismatch"] == {f"loss-{rank}": rank}
    warning, *_ = (folder / f"warnings-{rank}.log").read_text(encoding="utf-8").splitlines()
    assert "other names" in warning


def test_a_ranks_share_of_a_dtensor_is_not_taken_for_its_value(job):
    folder, _ = job
    run = trackhub.read("dtensors", dir=folder / ".trackhub")
    assert {name: run.series(name) for name in run.series_names} == {"whole": [(1, 3.0)], "sum": [(2, 3.0)]}
    _, *warnings = (folder / "warnings-0.log").read_text(encoding="utf-8").splitlines()
    assert ["full_tensor()" in each for each in warnings] == [True, True]


def test_a_rank_that_is_killed_costs_rank_0_only_its_values():
    """Without torchrun, rank 0 has the store, which must last although the group is destroyed."""
    two_ranks(
        """
        import logging, signal, torch.distributed as dist
        from trackhub.integrations.torch import Mean

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        logging.basicConfig(filename=f"warnings-{rank}.log")
        with trackhub.start(name="job", trackers=[], timeout=10) as run:
            run.step({"loss": Mean(rank), "odd": Mean(rank, weight=-1)})
            dist.barrier()
            dist.destroy_process_group()
            while rank and not trackhub.read("job").series_names:
                time.sleep(0.1)
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            run.step({"loss": Mean(rank)})
        """,
        [0, -9],
    )
    run = trackhub.read("job")
    assert (run.status, run.series("loss")) == ("finished", [(1, 0.5), (2, 0)])
    weight, missing = Path("warnings-0.log").read_text(encoding="utf-8").splitlines()
    assert "'odd' is left out" in weight
    assert "without rank 1" in missing


def test_a_rank_outlives_rank_0_and_its_store():
    two_ranks(
        """
        import psutil, signal, torch.distributed as dist
        from trackhub.integrations.torch import Mean

        dist.init_process_group("gloo")
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if not dist.get_rank():
            os.kill(os.getpid(), signal.SIGKILL)
        while psutil.pid_exists(pids[0]):
            time.sleep(0.1)
        with trackhub.start(trackers=[]) as run:
            run.step({"loss": Mean(1.0)})
        """,
        [-9, 0],
    )


def test_outside_a_group_nothing_changes():
    loss = torch.ones(())
    assert mean_over_ranks({"loss": loss})["loss"] is loss
    with trackhub.start(disabled=True) as run:
        assert not agreed_stop(run)
        run.request_stop()
        assert agreed_stop(run)


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_the_collective_is_on_a_device_that_the_backend_has(backends, device, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    assert helpers._collective_device([torch.ones(())]) == torch.device(device)


def test_the_example(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    torchrun(EXAMPLE)
    (run,) = tensorboard_store.stored_runs(Path.cwd())
    losses = run.series["train/loss"]
    assert [step for step, _ in losses] == list(range(1, 41)) and losses[-1][1] < losses[0][1]
    assert (run.status, run.params) == ("finished", {"ranks": 2})


def test_the_pages_code_runs(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    run = run_page("torchrun.md", loader=[1.0, 0.5], train_on=torch.tensor)["run"]
    assert trackhub.read(run.id).series("train/loss") == [(1, 1.0), (2, 0.5)]
