"""Measure trackhub beside its peers, read every point back, and exit with 1 if a target is missed."""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

import _chart
from _offline import TRACKERS, keep_to_this_machine
from _report import Report

ROOT = Path(__file__).absolute().parents[1]
# Each is the module of that name with an underscore before it, which has a `measure(report)`.
PARTS = (
    "calls",
    "device",
    "adapters",
    "console",
    "capture",
    "loop",
    "ranks",
    "workers",
    "many_names",
    "resources",
    "checkpoint",
    "scripts",
    "listing",
    "comparing",
    "fork",
    "tables",
    "importing",
    "scale",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--chart", type=lambda path: Path(path).absolute(), help="where to draw the calls")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    keep_to_this_machine()
    sys.path += [str(ROOT / "tests/support"), *(str(ROOT / "plugins" / name / "tests") for name in TRACKERS)]
    report = Report()
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="trackhub-bench-") as folder:
            os.chdir(folder)
            os.environ["HOME"] = folder
            began = time.monotonic()
            try:
                figures = importlib.import_module(f"_{part}").measure(report)
                if part == "calls" and arguments.chart:
                    _chart.draw(figures, arguments.chart)
            except SystemExit as failure:  # The other parts can still be measured.
                print(failure, file=sys.stderr)
                report.missed.append(f"The part {part} has failed.")
            print(f"\nThe part {part} took {time.monotonic() - began:.0f} s.", flush=True)
            os.chdir(ROOT)
    sys.exit("\n".join(["Missed:", *report.missed]) if report.missed else 0)


if __name__ == "__main__":
    main()
