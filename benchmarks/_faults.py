"""The faults of the chaos benchmark: kills, and a gateway that fails at random."""

import contextlib
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from typing import Any

import psutil
from mlflow_gateway import CUT, LOGIN_PAGE

SYNC = [sys.executable, "-m", "trackhub", "sync"]
_ANSWERS = {"500": 500, "502": 502, "503": 503, "401": 401, "413": 413, "login page": LOGIN_PAGE, "cut": CUT}
# A gateway can also lose the server's answer to a request that was carried out.
_AFTER_FORWARDING = ("502", "cut")
_SECONDS_TO_STRIKE = 15


class GatewayFaults:
    """A rule for the gateway. A fault fails one to three requests of one sort, and counts once it has struck."""

    def __init__(self, count: int, dice: random.Random) -> None:
        self.struck: Counter[str] = Counter()
        self._count = count
        self._dice = dice
        self._lock = threading.Lock()
        self._begins_at, self._left, self._has_struck = 0.0, 0, False
        self._choose()

    @property
    def is_done(self) -> bool:
        return self.struck.total() >= self._count and not self._has_struck

    def __call__(self, request: Any) -> object:
        with self._lock:
            if time.monotonic() > self._begins_at + _SECONDS_TO_STRIKE:
                self._choose()
            applies = {"uploads": request.is_upload, "batches": request.is_batch, "anything": True}[
                self._sort
            ]
            if self.is_done or not applies or time.monotonic() < self._begins_at:
                return None
            name, forwards = self._name, self._forwards
            self.struck[f"{name} for {self._sort}"] += not self._has_struck
            self._has_struck, self._left = True, self._left - 1
            if not self._left:
                self._choose()
        if forwards:
            request.forward()
        return _ANSWERS[name]

    def _choose(self) -> None:
        dice = self._dice
        self._name = dice.choice(list(_ANSWERS))
        self._sort = dice.choice(["uploads", "batches", "anything"])
        self._forwards = self._name in _AFTER_FORWARDING and dice.random() < 0.5
        self._left, self._has_struck = dice.randint(1, 3), False
        self._begins_at = time.monotonic() + dice.uniform(0, 2)


def our_processes() -> list[psutil.Process]:
    """Orphans included: every process started in this round has its folder in its environment."""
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


def cause_chaos(
    trainer: list[str], actors: list[list[str]], kills: int, gateway: GatewayFaults, dice: random.Random
) -> Counter[str]:
    """Keep the actors, and a trainer or a sync, going until all the kills and the gateway's faults have happened."""
    done: Counter[str] = Counter()
    with open("output.log", "wb") as log:
        main = subprocess.Popen(trainer, stdout=log, stderr=log)
        joined = [subprocess.Popen(actor, stdout=log, stderr=log) for actor in actors]
        while done.total() < kills or not gateway.is_done:
            joined = [
                each if each.poll() is None else subprocess.Popen(each.args, stdout=log, stderr=log)
                for each in joined
            ]
            time.sleep(dice.uniform(0, 10))
            victim = dice.choices(
                ["a worker, an actor or an SDK's helper", "trainer or sync", "everything"], [14, 3, 3]
            )[0]
            others = [process for process in our_processes() if process.pid != main.pid]
            if done.total() < kills and main.poll() is None and (others or victim == "trainer or sync"):
                done[victim] += 1
                if victim.startswith("a worker"):
                    kill([dice.choice(others)])
                    continue
                main.kill()
                main.wait()
                kill(others if victim == "everything" else [])
            if main.poll() is not None:
                main = subprocess.Popen(SYNC if dice.random() < 0.3 else trainer, stdout=log, stderr=log)
        main.kill()
        main.wait()
    kill(our_processes())
    return done
