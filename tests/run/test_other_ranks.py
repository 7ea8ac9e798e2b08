"""What rank 0 makes of the other ranks' messages. tests/trainers/common/test_many_ranks.py has real jobs."""

import math
import textwrap

import pytest
import torch
from scripts import script

import trackhub
from trackhub._run.other_ranks import channel
from trackhub._run.other_ranks.channel import Receiver, Sender
from trackhub._run.other_ranks.failures import failure_of, is_consequence
from trackhub._run.other_ranks.messages import RUN_IS_OVER, Progress, Share
from trackhub._run.other_ranks.reducing import Reducer
from trackhub._run.ranks import is_first_of_later_node, node_count, node_number
from trackhub.integrations.torch import Max, Mean, Min, Sum

CLOSED = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1"


def test_outside_a_group_each_is_its_value():
    with trackhub.start(trackers=[]) as run:
        run.step(
            {"mean": Mean(torch.tensor(1.0), weight=3), "of": {"sum": Sum(2), "max": Max(3), "min": Min(4)}}
        )
    recorded = trackhub.read(run.id)
    series = {name: recorded.series(name) for name in recorded.series_names}
    assert series == {"mean": [(1, 1)], "of/sum": [(1, 2)], "of/max": [(1, 3)], "of/min": [(1, 4)]}


TWO_RANKS = """
import os, time, torch
from trackhub.integrations.torch import Mean

def on_two_ranks(train):
    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = torch.distributed.FileStore("store", 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        train(rank)
        torch.distributed.barrier()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def two_ranks(source):
    script(TWO_RANKS + textwrap.dedent(source))


@pytest.mark.slow
def test_ranks_reduce_at_the_runs_steps_whichever_of_them_know_where_it_stood():
    two_ranks("""
        def train(rank):
            for how in ({"id": "id"}, {"resume": None if rank else states["one"]}, {"resume": states["all"]}):
                with trackhub.start(**how, trackers=[]) as run:
                    for _ in range(2):
                        run.step({"loss": Mean(rank)})
                    run.log({"early": Mean(rank)}, step=1)
                    run.step({"loss": Mean(rank)}, step=10)

        states = {}
        for id in ("id", "one", "all"):
            with trackhub.start(id=id, trackers=[]) as run:
                for _ in range(3):
                    run.step({"loss": 9})
                states[id] = run.state_dict()
        on_two_ranks(train)
    """)
    for id in ("id", "one", "all"):
        assert trackhub.read(id).series("loss") == [(1, 9), (2, 9), (3, 9), (4, 0.5), (5, 0.5), (10, 0.5)]
        assert trackhub.read(id).series("early") == [(1, 0.5)]


@pytest.mark.slow
def test_flush_wait_and_the_state_have_the_reductions_that_were_under_way():
    two_ranks("""
        def train(rank):
            with trackhub.start(id="job", trackers=[]) as run:
                for name in ("flush", "wait"):
                    run.step({name: Mean(rank)})
                    getattr(run, name)()
                    assert rank or name in trackhub.read("job").series_names, name
                run.log({"val": Mean(rank)})
                assert rank or run.state_dict()["latest"]["val"] == 0.5
                if not rank:  # Rank 1 is at the barrier, and so never gets past this point.
                    run.log({"alone": Mean(7)})
                    run.wait(0.1)
                    assert "alone" not in run.state_dict()["latest"]
                torch.distributed.barrier()

        os.environ["TRACKHUB_TIMEOUT"] = "1000"
        on_two_ranks(train)
    """)
    assert trackhub.read("job").series("alone") == [(2, 7)]


@pytest.mark.slow
@pytest.mark.parametrize("slow", [0, 1])
def test_ranks_go_back_together_without_a_collective(slow):
    two_ranks(f"""
        from trackhub.integrations._shared.tracking import Tracking

        def train(rank):
            def lag():
                time.sleep(0.4 * (rank == {slow}))

            with trackhub.start("rewinds", trackers=[]) as run:  # Each rank makes up an id.
                run.step({{"loss": Mean(rank)}})
                saved = [run.state_dict()]
                torch.distributed.broadcast_object_list(saved)
                lag()
                for _ in range(3):
                    run.step({{"loss": Mean(rank)}})
                run.log({{"stale": Mean(rank)}} if rank else {{}})
                lag()
                Tracking(run, {{}}).begin(step=1, resume=saved[0])
                lag()
                run.step({{"loss": Mean(rank + 1)}})

            with trackhub.start(id="again", trackers=[]) as run:
                run.log({{"stale": Mean(rank)}})
                lag()
                for _ in run.epochs(2):
                    lag()
                    run.step({{"loss": Mean(rank + 1)}})

        with trackhub.start(id="again", trackers=[]) as run:
            for _ in range(5):
                run.step({{"loss": 9}})
        on_two_ranks(train)
    """)
    (rewound,), again = trackhub.runs(project="rewinds"), trackhub.read("again")
    assert rewound.series("loss") == [(1, 0.5), (2, 1.5)]
    assert again.series("loss") == [(1, 1.5), (2, 1.5)]
    assert "stale" not in {*rewound.series_names, *again.series_names}


class Ranks:
    def __init__(self, timeout=1000):
        self.points, self.warnings = [], []
        self.reducer = Reducer(
            2, timeout, lambda values, step, *_: self.points.append((step, values)), self.warnings.append
        )

    def log(self, rank, step, value, kind="mean"):
        self.reducer.add(rank, Share("run", step, None, 0.0, step, {"x": (kind, value, 1)}))
        self.reducer.log_ready()


def test_a_name_that_is_logged_twice_at_a_step_is_two_points():
    ranks = Ranks()
    for rank, value in [(0, 1), (0, 10), (1, 3), (1, 30)]:
        ranks.log(rank, 1, value)
    assert ranks.points == [(1, {"x": 2}), (1, {"x": 20})]


def test_a_point_waits_until_a_rank_without_that_name_has_gone_on():
    ranks = Ranks()
    ranks.reducer.advance(1, 1)
    ranks.log(0, 1, 5)
    assert not ranks.points
    ranks.reducer.advance(1, RUN_IS_OVER)
    ranks.reducer.log_ready()
    assert (ranks.points, ranks.warnings) == ([(1, {"x": 5})], [])


def test_a_value_that_comes_too_late_is_no_second_point():
    ranks = Ranks(timeout=-1)
    ranks.log(0, 1, 5)
    ranks.log(1, 1, 7)
    assert ranks.points == [(1, {"x": 5})]
    assert "without rank 1" in ranks.warnings[0]


@pytest.mark.parametrize("kind", ["mean", "sum", "max", "min"])
def test_nan_on_any_rank_shows(kind):
    ranks = Ranks()
    ranks.log(0, 1, 5.0, kind)
    ranks.log(1, 1, math.nan, kind)
    assert math.isnan(ranks.points[0][1]["x"])


def test_each_message_arrives_once_and_leaves_the_store(monkeypatch):
    monkeypatch.setattr(channel, "_MAILBOX_BYTES", 1000)
    store = torch.distributed.HashStore()
    sender, receiver, received = Sender(store, 2), Receiver(store, 3), []
    messages = [Progress("run", count) for count in range(1000)]
    sender.send(messages[:10])
    sender.send(messages[10:])
    while not sender.is_received:
        received += [*receiver.receive(), *receiver.receive()]
        sender.send([])
    assert received == [(2, each) for each in messages]
    assert len(store.get("trackhub/from/2")) < 100


def test_what_a_rank_left_before_torchrun_restarted_it_is_passed_over(monkeypatch):
    store = torch.distributed.HashStore()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    Sender(store, 1).send([failure_of(ValueError("old"), 1)])
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    monkeypatch.setattr(channel, "_IMPORTED_AT", math.inf)
    receiver = Receiver(store, 2)
    assert not [*receiver.receive()]
    Sender(store, 1).send([Progress("run", 1)])
    assert [*receiver.receive()] == [(1, Progress("run", 1))]


@pytest.mark.parametrize(
    ("error", "follows"),
    [
        (RuntimeError(CLOSED), True),
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), True),
        (RuntimeError("CUDA out of memory"), False),
        (ConnectionResetError("Connection reset by peer"), False),
    ],
)
def test_a_lost_connection_is_told_from_a_cause(error, follows):
    assert is_consequence(failure_of(error, 1)) == follows


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (1, 0, False)),
        ("WORLD_SIZE=8 LOCAL_WORLD_SIZE=8 GROUP_RANK=0 LOCAL_RANK=3", (1, 0, False)),
        ("WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 RANK=4 LOCAL_RANK=0", (2, 1, True)),
        ("WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 RANK=5 LOCAL_RANK=1", (2, 1, False)),
        ("SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1", (1, 0, False)),
    ],
)
def test_the_node_comes_from_the_launcher(monkeypatch, variables, place):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert (node_count(), node_number(), is_first_of_later_node()) == place
