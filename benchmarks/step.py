"""The cost of `run.step()` with 10 floats and four live trackers, beside a bare encode and write.

They are timed call by call in alternating blocks, while the workers are delivering. The trackers are
then read back, so that a fast loss cannot win. Exits with 1 if a ratio of medians is over the target.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import msgspec
from _offline import TRACKERS, keep_to_this_machine

import trackhub

TARGET = 3.0
BLOCK = 125


def format_names() -> list[str]:
    return [f"train/metric_{index}" for index in range(10)]


# Strings that are built at each step cost more to compare than the literals in a script.
NAMES: dict[str, Callable[[], list[str]]] = {"constant": format_names().copy, "formatted": format_names}


def time_block(call: Callable[[dict[str, float]], object], names: Callable[[], list[str]]) -> list[int]:
    times = []
    for _ in range(BLOCK):
        values = {name: random.random() for name in names()}
        began = time.perf_counter_ns()
        call(values)
        times.append(time.perf_counter_ns() - began)
    return times


def measure(steps: int) -> dict[str, tuple[list[int], list[int]]]:
    encode = msgspec.msgpack.Encoder().encode
    file = os.open("floor.bin", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def floor(values: dict[str, float]) -> None:
        os.write(file, encode(values))

    times: dict[str, tuple[list[int], list[int]]] = {kind: ([], []) for kind in NAMES}
    with trackhub.start("benchmark", id="step", trackers=TRACKERS) as run:
        run.wait()
        for _ in range(steps // BLOCK // len(NAMES)):
            for kind, names in NAMES.items():
                times[kind][0].extend(time_block(floor, names))
                times[kind][1].extend(time_block(run.step, names))
                # Spread over seconds, so that the workers are busy during the measurement.
                time.sleep(0.1)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        times = measure(steps)
        subprocess.run([sys.executable, "-m", "trackhub", "verify", "step", "--strict"], check=True)
        os.chdir("/")
    ratios = []
    for kind, (floors, calls) in times.items():
        floor, call = statistics.median(floors) / 1e3, statistics.median(calls) / 1e3
        slow = statistics.quantiles(calls, n=100)[-1] / 1e3
        ratios.append(call / floor)
        print(
            f"{kind} names: run.step() {call:.1f} us (99th percentile {slow:.0f}), "
            f"msgspec + os.write {floor:.1f} us, ratio {call / floor:.2f} (target {TARGET})"
        )
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
