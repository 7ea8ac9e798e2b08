"""The cost of `run.step()` with 10 floats and four live trackers, beside a bare encode and write.

The two are timed call by call in alternating blocks, while the workers are delivering. The trackers are
then read back, so that a fast loss cannot win. Exits with 1 if the ratio of medians is over the target.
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
BLOCK = 250


def time_block(call: Callable[[dict[str, float]], object]) -> list[int]:
    times = []
    for _ in range(BLOCK):
        values = {f"train/metric_{index}": random.random() for index in range(10)}
        began = time.perf_counter_ns()
        call(values)
        times.append(time.perf_counter_ns() - began)
    return times


def measure(steps: int) -> dict[str, list[int]]:
    encode = msgspec.msgpack.Encoder().encode
    file = os.open("floor.bin", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def floor(values: dict[str, float]) -> None:
        os.write(file, encode(values))

    times: dict[str, list[int]] = {"msgspec + os.write": [], "run.step()": []}
    with trackhub.start("benchmark", id="step", trackers=TRACKERS) as run:
        run.wait()
        for _ in range(steps // BLOCK):
            times["msgspec + os.write"] += time_block(floor)
            times["run.step()"] += time_block(run.step)
            # Spread over seconds, so that the workers are busy during the measurement.
            time.sleep(0.2)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        times = measure(steps)
        subprocess.run([sys.executable, "-m", "trackhub", "verify", "step"], check=True)
        os.chdir("/")
    print(f"{'':20}{'median':>10}{'99th %':>10}")
    for name, each in times.items():
        print(
            f"{name:20}{statistics.median(each) / 1e3:7.1f} us{statistics.quantiles(each, n=100)[-1] / 1e3:7.1f} us"
        )
    floor, step = (statistics.median(each) for each in times.values())
    print(f"ratio {step / floor:.2f} (target: at most {TARGET})")
    sys.exit(step / floor > TARGET)


if __name__ == "__main__":
    main()
