"""Train under random kills and gateway faults, and count what each tracker lost or doubled.

MLflow is a real server behind the gateway. W&B gets the run twice: offline, and online on the tests' stub, which fails
requests at random. The trainer notes each call before it begins and after it has returned, and is relaunched under
the same id whenever it dies. Two actors join the run again and again, live or not, and note their calls too.
A round ends with a kill of everything and a `trackhub sync`.
Before that sync and after it, each tracker is read by its own means, and `trackhub verify` must agree with that
reading. Exits with 1 unless all counts are 0.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from _offline import TRACKERS, keep_to_this_machine

ROOT = Path(__file__).absolute().parents[1]
ONLINE = "wandb-online"
OPTIONS: dict[str, Any] = {name: {} for name in TRACKERS} | {
    ONLINE: {"plugin": "wandb", "mode": "online", "dir": "online"}
}
_SHARE_OF_STUB_FAULTS = 0.05
JOINED = ("actor0", "actor1")
_NOTING = """
import contextlib, random, sys, time, numpy, trackhub

begun, returned = (open(name, "a", buffering=1) for name in ("begun.txt", "returned.txt"))

@contextlib.contextmanager
def noted(step, *names):
    lines = "".join(f"{name} {step}\\n" for name in names)
    begun.write(lines)
    yield
    returned.write(lines)
"""
ACTOR = f"""{_NOTING}
name = sys.argv[1]
with open("begun.txt") as file:
    done = sum(line.startswith(name) for line in file)
with trackhub.join("chaos", role="actor") as run:
    for step in range(done + 1, done + random.randint(2, 400)):
        with noted(step, name):
            run.log({{name: 1.0}}, step=step)
        time.sleep(0.05)
"""
TRAINER = f"""{_NOTING}
run = trackhub.start("chaos", id="chaos", trackers={OPTIONS})
while True:
    step = run.global_step + 1
    with noted(step, "a", "b"):
        run.step({{"a": 1.0, "b": 2.0}})
    if step % 100 == 0:
        image, table = trackhub.Image(numpy.random.rand(8, 8)), trackhub.Table([[step]], columns=["n"])
        with noted(step, "image", "table"):
            run.log({{"image": image, "table": table}})
    if step % 250 == 0:
        with open("model.bin", "w") as file:
            file.write(str(step))
        with noted(step, "model"):
            run.log_artifact("model.bin", name=f"model-{{step}}", type="model")
    time.sleep(0.02)
"""


def noted(name: str) -> set[str]:
    return set(Path(name).read_text(encoding="utf-8").splitlines())


def sorts(items: set[str]) -> set[str]:
    return {item.split()[0] for item in items}


def read_trackers(server_uri: str, stub: Any) -> dict[str, Counter[str]]:
    """What each tracker holds, as the lines that the trainer notes. MLflow is read without the gateway."""
    from all_stores import STORES

    stored = {
        tracker: store.runs_at(server_uri) if tracker == "mlflow" else store.stored_runs(Path.cwd())
        for tracker, store in STORES.items()
    }
    held: dict[str, Counter[str]] = {}
    for tracker, runs in (stored | {ONLINE: STORES["wandb"].hosted_runs(stub)}).items():
        held[tracker] = Counter()
        for run in runs:
            held[tracker].update(
                f"{name} {step}" for name in ("a", "b", *JOINED) for step, _ in run.series.get(name, ())
            )
            held[tracker].update(f"{name} {step}" for name, steps in run.media.items() for step in steps)
            held[tracker].update(f"model {data.decode()}" for data in run.files.get("model.bin", ()))
    return held


def disagreements(held: dict[str, Counter[str]], *, is_synced: bool) -> list[str]:
    """The trackers for which `verify` names other gaps than the independent reading shows."""
    command = [sys.executable, "-m", "trackhub", "verify", "chaos", "--json"]
    (report,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    wrong = []
    for tracker, stored in held.items():
        verdict = report["trackers"][tracker]
        # A call that a kill cut short may or may not be in the journal.
        surely, perhaps = (sorts(noted(name) - stored.keys()) for name in ("returned.txt", "begun.txt"))
        named = {
            kind: {
                each["name"].partition("-")[0]
                for each in verdict["findings"]
                if each["kind"] == kind and each["name"]
            }
            for kind in ("missing", "extra")
        }
        if not verdict["compared"]:
            agrees = not stored and verdict["result"] == "differs"
        else:
            doubled = sorts({item for item, count in stored.items() if count > 1})
            agrees = surely <= named["missing"] <= perhaps and named["extra"] == doubled
            if is_synced:
                agrees &= (verdict["result"] == "matches") == (not surely and not doubled)
        if not agrees:
            wrong.append(tracker)
            print(f"{tracker} lacks {surely or 'nothing'}, and verify says: {verdict}")
    return wrong


def play_round(kills: int, faults: int, dice: random.Random, totals: dict[str, Counter[str]]) -> None:
    from _faults import SYNC, GatewayFaults, cause_chaos, kill, our_processes
    from mlflow_gateway import Gateway
    from mlflow_servers import Server
    from wandb_stub import Stub

    Path("server").mkdir()
    rule = GatewayFaults(faults, random.Random(dice.random()))
    stub, stub_dice = Stub(), random.Random(dice.random())

    def stub_fault(operation: str) -> object:
        if stub_dice.random() >= _SHARE_OF_STUB_FAULTS:
            return None
        fault = stub_dice.choice([429, 500, 503, "lost"])
        totals["stub faults"][str(fault)] += 1
        return fault

    stub.fault = stub_fault
    with Server(Path("server").absolute()) as server, Gateway(server.port, rule) as gateway:
        # Set once the server runs, so that it is no victim.
        os.environ.update(CHAOS_FOLDER=os.getcwd(), MLFLOW_TRACKING_URI=gateway.uri)
        os.environ.update(
            WANDB_DATA_DIR=os.path.abspath("wandb-data"), WANDB_BASE_URL=stub.url, WANDB_API_KEY=stub.key
        )
        try:
            actors = [[sys.executable, "-c", ACTOR, name] for name in JOINED]
            totals["kills"] += cause_chaos([sys.executable, "-c", TRAINER], actors, kills, rule, dice)
            totals["gateway faults"] += rule.struck
            stub.fault = lambda operation: None
            totals["verify is wrong"].update(disagreements(read_trackers(server.uri, stub), is_synced=False))
            subprocess.run(SYNC, check=True)
            held = read_trackers(server.uri, stub)
            totals["verify is wrong"].update(disagreements(held, is_synced=True))
        finally:
            kill(our_processes())
            stub.stop()
    returned = noted("returned.txt")
    totals["logged"].update(item.split()[0] for item in returned)
    for tracker, stored in held.items():
        totals["lost"][tracker] += len(returned - stored.keys())
        totals["doubled"][tracker] += stored.total() - len(stored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--kills", type=int, default=100, help="in all rounds together")
    parser.add_argument("--faults", type=int, default=100, help="of the gateway, in all rounds together")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    keep_to_this_machine()
    sys.path += [str(ROOT / "tests/support"), *(str(ROOT / "plugins" / name / "tests") for name in TRACKERS)]
    outcomes = ("lost", "doubled", "verify is wrong")
    totals = {
        name: Counter[str]() for name in ("kills", "gateway faults", "stub faults", "logged", *outcomes)
    }
    dice, rounds = random.Random(arguments.seed), arguments.rounds
    for number in range(rounds):
        os.chdir(tempfile.mkdtemp(prefix="trackhub-chaos-"))
        print(f"round {number + 1}: {os.getcwd()}", flush=True)
        kills, faults = ((count + number) // rounds for count in (arguments.kills, arguments.faults))
        play_round(kills, faults, dice, totals)
    for name in ("kills", "gateway faults", "stub faults", "logged"):
        print(f"{name}: {dict(sorted(totals[name].items()))}")
    print(f"{'':12}" + "".join(f"{name:>17}" for name in outcomes))
    for tracker in OPTIONS:
        print(f"{tracker:12}" + "".join(f"{totals[name][tracker]:17}" for name in outcomes))
    sys.exit(any(totals[name].total() for name in outcomes))


if __name__ == "__main__":
    main()
