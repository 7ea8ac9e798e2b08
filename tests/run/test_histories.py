"""Random histories of a project, checked against a model that knows only the manual's table."""

import random
from dataclasses import dataclass, replace

import pytest

import trackhub


@dataclass(frozen=True)
class Training:
    id: str
    name: str
    lr: int
    curve: tuple = ()
    status: str = "finished"
    finished: tuple | None = None
    """The curve with which it finished, unless the user has trained over that under the same params."""


class Project:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.runs = {}
        self.saved = []

    def act(self):
        action = self.random.choice(["restart", "resume", "resume", "rename", "change", "fork", "score"])
        fresh = self.random.randrange(10**9)
        if action == "restart" or not self.saved:
            self.train(Training("", "job", fresh), name="job")
            return
        state, then = self.random.choice(self.saved)
        now, step = self.runs[then.id], len(then.curve)
        fork = Training("", now.name, fresh, then.curve)
        would_overwrite = now.finished is not None and now.finished != then.curve[: len(now.finished)]
        if action == "score":
            with trackhub.start(resume=state, trackers=[], console=False) as run:
                run.log({"score": 1})
            assert run.id == now.id
        elif action == "fork":
            self.train(fork, fork=state, name=now.name)
        elif action == "rename":
            self.train(replace(fork, name=f"run-{fresh}"), resume=state, name=f"run-{fresh}")
        elif action == "change" and would_overwrite:
            self.train(fork, resume=state, name=now.name)
        elif now.curve[:step] == then.curve:
            lr = fresh if action == "change" else now.lr
            finished = None if would_overwrite else now.finished
            self.train(replace(now, lr=lr, curve=then.curve, finished=finished), resume=state, name=now.name)

    def train(self, training, **arguments):
        run = trackhub.start(config={"lr": training.lr}, trackers=[], console=False, **arguments)
        assert run.id == training.id if training.id else run.id not in self.runs
        training = replace(training, id=run.id)
        for _ in range(self.random.randint(1, 4)):
            training = replace(training, curve=(*training.curve, self.random.random()))
            run.step({"loss": training.curve[-1]})
            if self.random.random() < 0.6:
                self.saved.append((run.state_dict(), training))
        status = self.random.choice(["finished", "finished", "killed", "failed"])
        run.finish(status)
        finished = training.curve if status == "finished" else training.finished
        self.runs[run.id] = replace(training, status=status, finished=finished)


@pytest.mark.parametrize("seed", range(3))
def test_every_training_stays_whole_under_its_own_params(seed):
    project = Project(seed)
    for _ in range(20):
        project.act()
        found = {run.id: (run.name, run.params, run.series("loss"), run.status) for run in trackhub.runs()}
        assert found == {
            id: (each.name, {"lr": each.lr}, list(enumerate(each.curve, 1)), each.status)
            for id, each in project.runs.items()
        }
