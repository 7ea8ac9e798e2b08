"""A job that can be killed at any moment and relaunched with the same command: `python preempted.py job-1`.

Each tracker ends up with one run. `--preempt-at STEP` kills the first launch at that step, as a scheduler would.
"""

import argparse
import json
import os
import signal
from pathlib import Path

import _this_machine  # noqa: F401

import trackhub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="an id that is the same at each launch, such as $SLURM_JOB_ID")
    parser.add_argument("--preempt-at", type=int)
    arguments = parser.parse_args()

    checkpoint = Path(f"{arguments.job}.json")
    saved = json.loads(checkpoint.read_text(encoding="utf-8")) if checkpoint.exists() else {}
    weight = saved.get("weight", 0.0)

    # id= finds the run even if the job died before its first checkpoint; resume= adds the position.
    with trackhub.start("preempted", id=arguments.job, resume=saved.get("trackhub")) as run:
        for _ in run.epochs(4):
            for _ in range(5):
                weight += 0.2 * (3 - weight)
                run.step({"loss": (3 - weight) ** 2})
                if run.global_step == arguments.preempt_at and not saved:
                    os.kill(os.getpid(), signal.SIGKILL)
            draft = checkpoint.with_suffix(".tmp")
            draft.write_text(json.dumps({"weight": weight, "trackhub": run.state_dict()}), encoding="utf-8")
            draft.replace(checkpoint)


if __name__ == "__main__":
    main()
