"""A learner, two actors and an evaluator in one run, each a process of its own: `python actors.py`.

The task is to find a hidden number. The actors try guesses near the learner's, the learner moves towards those that
did better, and the evaluator scores each checkpoint. The evaluator may still log after the learner has finished.
"""

from __future__ import annotations

import multiprocessing
import random
from multiprocessing.queues import Queue
from pathlib import Path

import _this_machine  # noqa: F401

import trackhub

HIDDEN = 3.0


def reward(guess: float) -> float:
    return -((guess - HIDDEN) ** 2)


def act(run_id: str, number: int, guesses: Queue[float | None], slopes: Queue[float]) -> None:
    dice = random.Random(number)
    with trackhub.join(run_id, role="actor") as run:
        while (guess := guesses.get()) is not None:
            change = dice.gauss(0, 1)
            run.log({f"actor{number}/reward": reward(guess + change)})  # Logged at the learner's step.
            slopes.put((reward(guess + change) - reward(guess - change)) * change / 2)


def evaluate(run_id: str, saved: Queue[tuple[int, Path] | None]) -> None:
    with trackhub.join(run_id, role="evaluator") as run:
        for step, path in iter(saved.get, None):
            score = reward(float(path.read_text(encoding="utf-8")))
            print(f"step {step} scores {score:.4f}")
            run.log({"eval/reward": score}, step=step)
            run.log_checkpoint(path, metric="eval/reward", mode="max", step=step)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    inboxes, slopes, saved = [context.Queue(), context.Queue()], context.Queue(), context.Queue()
    with trackhub.start("actors") as run:
        evaluator = context.Process(target=evaluate, args=(run.id, saved), daemon=True)
        actors = [
            context.Process(target=act, args=(run.id, number, inbox, slopes), daemon=True)
            for number, inbox in enumerate(inboxes)
        ]
        for process in (evaluator, *actors):
            process.start()

        guess = 0.0
        for step in range(1, 41):
            for inbox in inboxes:
                inbox.put(guess)
            guess += 0.02 * sum(slopes.get() for _ in inboxes)
            run.step({"guess": guess})
            if step % 10 == 0:
                path = Path(f"guess-{step}.txt")
                path.write_text(str(guess), encoding="utf-8")
                saved.put((step, path))

        for inbox, actor in zip(inboxes, actors, strict=True):
            inbox.put(None)
            actor.join()
    saved.put(None)
    evaluator.join()


if __name__ == "__main__":
    main()
