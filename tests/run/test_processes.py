"""Endings, threads, forks, ranks and many jobs."""

import builtins
import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from probe import Seen
from scripts import command, descendants, eventually, have_ended, python, running, script, write_script

import trackhub

pytestmark = pytest.mark.usefixtures("site")

LINE = [(1, 1.0), (2, 2.0), (3, 3.0)]
TRAIN = """
def train(run):
    for value in (1.0, 2.0, 3.0):
        run.step({"loss": value})
"""


@pytest.mark.parametrize("guarded", [True, False], ids=["with", "bare"])
@pytest.mark.parametrize(
    ("ending", "exit_status", "status"),
    [
        ("pass", 0, "finished"),
        ("sys.exit(0)", 0, "finished"),
        ("sys.exit(3)", 3, "failed"),
        ("1 / 0", 1, "failed"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "killed"),
        ("exec('try: sys.exit(2)\\nexcept SystemExit: pass')", 0, "finished"),
    ],
)
def test_the_status_follows_how_the_script_ended(guarded, ending, exit_status, status):
    opening = "trackhub.start(trackers={'probe': {'inline': True}})"
    body = f"train(run); {ending}"
    source = f"with {opening} as run: {body}" if guarded else f"run = {opening}; {body}"
    done = script(TRAIN + source, status=exit_status)
    assert (Seen().series("loss"), Seen().statuses) == (LINE, [status])
    assert ("ZeroDivisionError" in done.stderr) == (ending == "1 / 0")


@pytest.mark.parametrize(
    "prelude", ["from sys import exit", "from sys import exit as quit; exit = lambda code: quit(code)", ""]
)
def test_an_exit_under_another_name_fails_the_run(prelude):
    script(f"{prelude}\nrun = trackhub.start(id='run', trackers=[])\nexit(3)", status=3)
    assert trackhub.read("run").status == "failed"


@pytest.mark.parametrize(
    ("ending", "exit_status", "status"),
    [
        ("raise SystemExit(main(3))", 3, "failed"),
        ("raise SystemExit(main('no data'))", 1, "failed"),
        ("raise SystemExit(main(None))", 0, "finished"),
        ("sys.exit(main(3))", 3, "failed"),
        ("try: raise SystemExit(main(3))\nexcept SystemExit: pass", 0, "finished"),
    ],
)
def test_below_trackhub_run_the_exit_code_of_main_counts(ending, exit_status, status):
    source = f"def main(code):\n    trackhub.start(id='run', trackers=[])\n    return code\n{ending}"
    command("run", sys.executable, write_script(source), status=exit_status)
    assert trackhub.read("run").status == status


def test_exit_is_itself_again_once_no_run_needs_watching():
    before = sys.exit, builtins.exit
    run = trackhub.start(trackers=[])
    assert (sys.exit is before[0]) == hasattr(sys, "monitoring")
    run.finish()
    assert (sys.exit, builtins.exit) == before


def test_a_run_left_open_in_a_forked_process_ends_with_it():
    script("""
        import multiprocessing

        def task(id):
            trackhub.start(id=id, trackers=["probe"] if id == "a" else []).step({"loss": 1.0})
            assert id != "broken"

        context = multiprocessing.get_context("fork")
        pool = context.Pool(1)
        pool.map(task, "ab")
        pool.close()
        pool.join()
        process = context.Process(target=task, args=["broken"])
        process.start()
        process.join()
    """)
    assert (Seen("a").series("loss"), Seen("a").statuses) == ([(1, 1.0)], ["finished"])
    assert [trackhub.read(id).status for id in ("a", "b", "broken")] == ["finished", "finished", "failed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP])
def test_after_a_signal_to_the_trainers_group_the_workers_deliver_and_exit(number):
    source = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
handlers = [signal.getsignal(each) for each in signal.valid_signals()]
with trackhub.start(trackers=["probe"]) as run:
    train(run)
    assert handlers == [signal.getsignal(each) for each in signal.valid_signals()]
    print(flush=True)
    while True:  # Python handles a signal that comes just before a wait only once the wait is over.
        time.sleep(0.05)
"""
    with running(TRAIN + source) as trainer:
        workers = descendants(trainer.pid)
        os.killpg(trainer.pid, number)
        assert trainer.wait() == -number
    eventually(lambda: have_ended(workers))
    assert (len(workers), Seen().series("loss"), Seen().statuses) == (1, LINE, ["killed"])


def test_a_scheduler_that_signals_every_process_still_gets_the_run_marked():
    source = "run = trackhub.start(trackers=['probe']); run.wait(); train(run); print(flush=True); input()"
    with running(TRAIN + source) as trainer:
        workers = descendants(trainer.pid)
        for process in (*workers, trainer):
            process.terminate()
    eventually(lambda: have_ended(workers))
    assert (Seen().series("loss"), Seen().statuses) == (LINE, ["killed"])


def test_a_fork_that_outlives_the_trainer_does_not_keep_the_run_alive():
    source = """
run = trackhub.start(trackers=["probe"])
train(run)
if not os.fork():
    print(flush=True)
sys.stdin.read()
"""
    with running(TRAIN + source) as trainer:
        trainer.kill()
        assert eventually(lambda: Seen().statuses) == ["killed"]


@pytest.mark.slow
def test_an_orphaned_worker_gives_up_on_an_outage_and_sync_sends_the_rest():
    Path("probe").mkdir()
    Path("probe/down").touch()
    source = "run = trackhub.start(trackers=['probe'], timeout=1); train(run); print(flush=True); input()"
    with running(TRAIN + source) as trainer:
        workers = descendants(trainer.pid)
    eventually(lambda: have_ended(workers))
    Path("probe/down").unlink()
    command("sync")
    assert (Seen().series("loss"), Seen().statuses) == (LINE, ["killed"])


def test_an_error_at_a_prompt_does_not_fail_the_run():
    lines = "import trackhub\nrun = trackhub.start(trackers=['probe'])\n1 / 0\nrun.step({'loss': 1.0})\n"
    python("-i", input=lines)
    assert (Seen().series("loss"), Seen().statuses) == ([(1, 1.0)], ["finished"])


def test_threads_share_one_clock():
    def train():
        for _ in range(300):
            run.step({"loss": 1.0})

    with trackhub.start(trackers=["probe"]) as run:
        threads = [threading.Thread(target=train) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [step for step, _ in Seen().series("loss")] == list(range(1, 1201))


def test_a_copy_in_the_same_process_is_the_run_itself():
    with trackhub.start(trackers=[]) as run:
        assert copy.deepcopy(run) is pickle.loads(pickle.dumps(run)) is run


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_log_to_the_run_and_do_not_end_it(method):
    script(
        """
        import multiprocessing

        def work(run, name):
            with run:
                for _ in run.epochs(2):
                    run.step({name: 1.0})

        if __name__ == "__main__":
            with trackhub.start(trackers=["probe"]) as run:
                for name in "ab":
                    child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=(run, name))
                    child.start()
                    child.join()
                    assert child.exitcode == 0
                if not os.fork():
                    sys.exit(0)
                os.wait()
                run.log({"after": 1.0})
        """,
        method,
    )
    seen = Seen()
    assert seen.series("a") == seen.series("b") == [(1, 1.0), (2, 1.0)]
    assert (seen.series("after"), seen.statuses, seen.lifecycle.count("train_start")) == (
        [(0, 1.0)],
        ["finished"],
        1,
    )
    assert len({row["id"] for row in seen.of("row")}) == len(seen.of("row"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_copy_logs_at_the_trainers_step_and_in_order_whatever_its_clock_says(method):
    done = script(
        """
        import multiprocessing

        def load(run, pipe):
            real = time.time
            time.time = lambda: real() - 900
            while pipe.recv():
                for _ in range(2):
                    run.log({"loaded": 1.0})
                run.log_summary({"by": "worker"})
                pipe.send((run.global_step, run.epoch))

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            ours, theirs = context.Pipe()
            trackhub.start(id="run", trackers=[]).finish()
            with trackhub.start(id="run", trackers=[]) as run:
                worker = context.Process(target=load, args=(run, theirs))
                worker.start()
                for epoch in run.epochs(2):
                    for _ in range(500):
                        run.step({"loss": 1.0})
                    for late in range(500):
                        run.log({"late": 1.0}, step=late)
                    run.log_summary({"by": "trainer"})
                    ours.send(True)
                    assert ours.recv() == (run.global_step, epoch)
                ours.send(False)
                worker.join()
        """,
        method,
    )
    recorded = trackhub.read("run")
    assert [step for step, _ in recorded.series("loaded")] == [500, 500, 1000, 1000]
    assert recorded.summary == {"by": "worker"} and "twice" not in done.stderr


def test_dataloader_workers_log_to_the_run():
    script("""
        import torch

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                run.log({"loaded": 1.0}, step=index)
                run.log({"at": 1.0})
                return index

        options = {"num_workers": 2, "prefetch_factor": 1, "multiprocessing_context": "fork"}
        with trackhub.start(trackers=["probe"]) as run:
            for _ in run.epochs(2):
                for _ in torch.utils.data.DataLoader(Data(), **options):
                    run.step({"loss": 1.0})
    """)
    assert (len(Seen().series("loaded")), len(Seen().series("loss")), Seen().statuses) == (8, 8, ["finished"])
    # The second epoch's workers are forked at step 4, and its last sample is asked for after step 5.
    assert max(step for step, _ in Seen().series("at")) > 4


def test_jobs_that_start_at_once_get_a_run_each_and_one_id_gets_one_owner():
    name = write_script("""
        try:
            run = trackhub.start(trackers=["probe"], id=sys.argv[1])
        except trackhub.SetupError as error:
            sys.exit(print(error))
        print("owner", flush=True)
        sys.stdin.read()
    """)
    jobs = [
        subprocess.Popen([sys.executable, name, id], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for id in ("a", "b", "same", "same", "same")
    ]
    said = [job.stdout.readline().strip() for job in jobs]
    for job in jobs:
        job.communicate()
    assert said.count("owner") == 3 and sum("still open" in each for each in said) == 2
    assert [Seen(id).statuses for id in ("a", "b", "same")] == [["finished"]] * 3


@pytest.mark.parametrize(
    ("variables", "records", "warns"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, False, False),
        ({"RANK": "0", "WORLD_SIZE": "2"}, True, False),
        ({"RANK": "1"}, True, False),
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}, False, False),
        ({"LOCAL_RANK": "0", "NODE_RANK": "0", "WORLD_SIZE": "2"}, True, False),
        ({"TRACKHUB_RANK": "1", "RANK": "0", "WORLD_SIZE": "2"}, False, False),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "3"}, True, True),
    ],
)
def test_only_rank_zero_records(start, monkeypatch, tmp_path, warnings, variables, records, warns):
    class Everywhere:
        @trackhub.hookimpl
        def on_train_start(self, run):
            run.extras[type(self).__name__] = True

    class Chief(Everywhere):
        chief_only = True

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with start(plugins=[Everywhere(), Chief()]) as run:
        run.step({"loss": 1.0})
    assert (any(tmp_path.iterdir()), len(warnings())) == (records, warns)
    assert list(run.extras) == ["Everywhere", "Chief"][: 1 + records]


def test_ranks_agree_on_a_stop_and_give_one_run(tmp_path):
    name = write_script("""
        import torch.distributed as distributed

        rank = int(sys.argv[1])
        distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/group", rank=rank, world_size=2)
        with trackhub.start(trackers=["probe"]) as run:
            for epoch in run.epochs(5):
                if rank == 1 and epoch == 1:
                    run.request_stop("diverged on rank 1")
                assert not run.stop_requested
                distributed.barrier()
                run.step({"rank": rank})
            assert run.stop_requested and run.epoch == 1
        distributed.destroy_process_group()
    """)
    ranks = [subprocess.Popen([sys.executable, name, str(rank)]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert (Seen().series("rank"), Seen().summary) == (
        [(1, 0), (2, 0)],
        {"stop_reason": "diverged on rank 1"},
    )
