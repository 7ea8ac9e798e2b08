"""Kill the trainer, its workers or `trackhub sync` at random moments, and count what each tracker lost or doubled.

The trainer notes each call after it has returned, and is relaunched under the same id whenever it dies. At
the end `trackhub sync` runs, and each tracker is read by its own means. Exits with 1 unless all counts are 0.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from _offline import TRACKERS, keep_to_this_machine

ROOT = Path(__file__).absolute().parents[1]
SYNC = [sys.executable, "-m", "trackhub", "sync"]
TRAINER = f"""
import time, numpy, trackhub

returned = open("returned.txt", "a", buffering=1)
run = trackhub.start("chaos", id="chaos", trackers={TRACKERS})
while True:
    run.step({{"a": 1.0, "b": 2.0}})
    step = run.global_step
    returned.write(f"a {{step}}\\nb {{step}}\\n")
    if step % 100 == 0:
        run.log({{"image": trackhub.Image(numpy.random.rand(8, 8)), "table": trackhub.Table([[step]], columns=["n"])}})
        returned.write(f"image {{step}}\\ntable {{step}}\\n")
    if step % 250 == 0:
        with open("model.bin", "w") as file:
            file.write(str(step))
        run.log_artifact("model.bin", name=f"model-{{step}}", type="model")
        returned.write(f"model {{step}}\\n")
    time.sleep(0.02)
"""


def our_processes() -> list[psutil.Process]:
    """Orphans included: every process started from here has this folder in its environment."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("CHAOS_FOLDER") == os.getcwd():
                found.append(process)
    return found


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def cause_chaos(kills: int, dice: random.Random) -> Counter[str]:
    done: Counter[str] = Counter()
    with open("output.log", "wb") as log:
        main = subprocess.Popen([sys.executable, "-c", TRAINER], stdout=log, stderr=log)
        while done.total() < kills:
            time.sleep(dice.uniform(0, 10))
            victim = dice.choices(
                ["a worker or an SDK's helper", "trainer or sync", "everything"], [14, 3, 3]
            )[0]
            others = [process for process in our_processes() if process.pid != main.pid]
            if main.poll() is None and (others or victim == "trainer or sync"):
                done[victim] += 1
                if victim.startswith("a worker"):
                    kill([dice.choice(others)])
                    continue
                main.kill()
                main.wait()
                kill(others if victim == "everything" else [])
            if main.poll() is not None:
                next_main = SYNC if dice.random() < 0.3 else [sys.executable, "-c", TRAINER]
                main = subprocess.Popen(next_main, stdout=log, stderr=log)
        main.kill()
        main.wait()
    kill(our_processes())
    return done


def count_faults() -> dict[str, tuple[int, int]]:
    sys.path += [str(ROOT / "tests/support"), *(str(ROOT / "plugins" / name / "tests") for name in TRACKERS)]
    from all_stores import only_run

    returned = Path("returned.txt").read_text(encoding="utf-8").splitlines()
    print("logged:", dict(Counter(line.split()[0] for line in returned)))
    faults = {}
    for tracker, run in only_run().items():
        stored = Counter(f"{name} {step}" for name in "ab" for step, _ in run.series.get(name, ()))
        stored.update(f"{name} {step}" for name, steps in run.media.items() for step in steps)
        stored.update(f"model {data.decode()}" for data in run.files.get("model.bin", ()))
        faults[tracker] = len(set(returned) - stored.keys()), stored.total() - len(stored)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    keep_to_this_machine()
    os.chdir(tempfile.mkdtemp(prefix="trackhub-chaos-"))
    os.environ.update(CHAOS_FOLDER=os.getcwd(), WANDB_DATA_DIR=os.path.abspath("wandb-data"))
    print("folder:", os.getcwd())
    try:
        print("kills:", dict(cause_chaos(arguments.kills, random.Random(arguments.seed))))
        subprocess.run(SYNC, check=True)
    finally:
        kill(our_processes())
    faults = count_faults()
    print(f"{'':12}{'lost':>8}{'doubled':>9}")
    for tracker, (lost, doubled) in faults.items():
        print(f"{tracker:12}{lost:8}{doubled:9}")
    sys.exit(any(any(counts) for counts in faults.values()))


if __name__ == "__main__":
    main()
