"""Two nodes' torchrun agents on loopback, each in a folder of its own. One launch holds many runs."""

import os
import socket
import subprocess
import sys

import pytest
import tensorboard_store
from scripts import eventually, write_script

import trackhub

JOB = """
    import logging, math, signal, torch, torch.distributed as dist
    from pathlib import Path
    from trackhub.callbacks import SystemMetrics
    from trackhub.integrations.torch import Max, Mean, Min, Sum

    rank = int(os.environ["RANK"])
    logging.basicConfig(filename=f"warnings-{rank}.log")

    class Reader:
        @trackhub.hookimpl
        def on_fit_epoch_end(self, run, metrics):
            run.log_summary({"seen": metrics.get("val/loss", -1)})

    with trackhub.start(name="values", trackers={"tensorboard": {"inline": True}}, plugins=[SystemMetrics()]) as run:
        dist.init_process_group("gloo")
        if rank == 2:
            dist.recv(torch.zeros(1), 0)  # Rank 0 must get through all of its steps without this one.
        for step in range(1, 4):
            value = torch.tensor(float(step + rank), requires_grad=True)
            run.step({
                "mean": Mean(value), "weighted": Mean(rank, weight=torch.tensor(rank + 1)), "own": rank,
                "more": {"sum": Sum(2**53 + rank), "max": Max(value), "min": Min(value)},
                "empty": Mean(math.nan if rank else 7.0, weight=0 if rank else 4),
                **({"last_stage": Mean(step)} if rank == 2 else {}),
            })
        run.log({"earlier": Sum(1), "vector": Sum([1, rank])}, step=1)
        if rank == 0:
            dist.send(torch.zeros(1), 2)

    if rank == 0:
        trackhub.start(name="prepare", trackers=[]).finish()

    with trackhub.start(name="read" if rank == 0 else f"other-{rank}", trackers=[], plugins=[Reader()]) as run:
        for epoch in run.epochs(1):
            run.step()
            run.log({"val/acc": Mean(rank)})
            Path("weights").touch()
            run.log_checkpoint("weights", metric="val/acc", mode="max")
            run.log({"val/loss": Mean(2 * rank)})

    with trackhub.start(name="hung", trackers=[], timeout=3) as run:
        run.step({"loss": Mean(rank)})
        if rank == 2:
            dist.recv(torch.zeros(1), 0)
        run.step({"loss": Mean(rank)})
    if rank == 0:
        dist.send(torch.zeros(1), 2)
    dist.barrier()

    if rank < 2:
        with trackhub.start(name="absent", trackers=[], timeout=3) as run:
            run.step({"loss": Mean(rank)})
    dist.barrier()

    run = trackhub.start(name="crash", trackers=["tensorboard"])
    run.step({"loss": 1.0})
    dist.barrier()
    if rank == 2:
        print("loading shard 17")
        raise ValueError("shard 17 is damaged")
    signal.pause()  # As in a collective that never returns.
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The first node has ranks 0 and 1, and the second has rank 2."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders, agents = [tmp_path_factory.mktemp("node") for _ in range(2)], []
    for node, folder in enumerate(folders):
        flags = f"--nnodes 2 --node-rank {node} --nproc-per-node {2 - node}"
        flags += f" --master-addr 127.0.0.1 --master-port {port}"
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *flags.split(),
            write_script(JOB, folder / "job.py"),
        ]
        with (folder / "output").open("w", encoding="utf-8") as output:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            agents.append(
                subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
            )
    try:
        agents[1].wait(300)
        assert "shard 17 is damaged" in (folders[1] / "output").read_text(encoding="utf-8")
    finally:
        for agent in agents:
            agent.terminate()  # The agent passes SIGTERM on to its ranks.
            agent.wait()
    return folders


def read(nodes, name):
    return trackhub.read(name, dir=nodes[0] / ".trackhub")


def stored(nodes, name):
    return next(run for run in tensorboard_store.stored_runs(nodes[0]) if run.name == name)


def warnings_about(nodes, text):
    return [
        line
        for line in (nodes[0] / "warnings-0.log").read_text(encoding="utf-8").splitlines()
        if text in line
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mean", [2, 3, 4]),
        ("weighted", [8 / 6] * 3),
        ("own", [0] * 3),
        ("more/sum", [3 * 2**53 + 3] * 3),
        ("more/max", [3, 4, 5]),
        ("more/min", [1, 2, 3]),
        ("empty", [7] * 3),
        ("last_stage", [1, 2, 3]),
        ("earlier", [3]),
        ("vector/1", [3]),
    ],
)
def test_values_are_reduced_although_one_rank_is_far_behind(nodes, name, values):
    assert read(nodes, "values").series(name) == list(enumerate(values, 1))


def test_a_tracker_gets_them(nodes):
    assert stored(nodes, "values").series["mean"] == [(1, 2), (2, 3), (3, 4)]


def test_the_second_node_stores_nothing(nodes):
    assert not (nodes[1] / ".trackhub").exists()


def test_each_node_has_its_system_metrics(nodes):
    run = read(nodes, "values")
    names = [name for name in run.series_names if name.endswith("/memory_mib")]
    assert sorted(names) == ["system/node0/memory_mib", "system/node1/memory_mib"]
    assert [run.series(name)[0][0] for name in names] == [1, 1]


def test_a_checkpoint_and_a_callback_get_the_value_over_all_ranks(nodes):
    run = read(nodes, "read")
    assert {each.metadata["score"] for each in run.artifacts} == {1}
    assert run.summary["seen"] == 2


def test_a_rank_that_hangs_is_left_out_with_a_warning(nodes):
    assert read(nodes, "hung").series("loss") == [(1, 1), (2, 0.5)]
    assert len(warnings_about(nodes, "'loss' at step 2 is logged without rank 2")) == 1


def test_so_is_one_that_never_starts_the_run(nodes):
    assert read(nodes, "absent").series("loss") == [(1, 0.5)]
    assert len(warnings_about(nodes, "'loss' at step 1 is logged without rank 2")) == 1


def test_there_is_no_other_warning(nodes):
    assert len(warnings_about(nodes, "trackhub:")) == 2


def test_another_nodes_failure_is_the_runs_although_rank_0_is_killed(nodes):
    run = read(nodes, "crash")
    assert run.status == "failed"
    assert run.error.startswith("Rank 2 failed first:\nTraceback")
    assert run.error.endswith("ValueError: shard 17 is damaged\n")
    assert "[rank 2] loading shard 17\n" in run.console
    assert "loading" not in run.error
    assert eventually(lambda: stored(nodes, "crash").status == "failed", 60)
