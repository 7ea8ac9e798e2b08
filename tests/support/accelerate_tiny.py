"""An Accelerate loop that fits a line, with two batches per optimizer step."""

import torch
from accelerate import Accelerator


class Job:
    def __init__(self, tracker, config=None):
        self.accelerator = Accelerator(log_with=tracker, gradient_accumulation_steps=2, cpu=True)
        self.accelerator.init_trackers("project", config)
        torch.manual_seed(0)
        line = torch.nn.Linear(2, 1)
        self.model, self.optimizer = self.accelerator.prepare(
            line, torch.optim.SGD(line.parameters(), lr=0.05)
        )
        self.losses = []

    def step(self):
        for _ in range(2):
            with self.accelerator.accumulate(self.model):
                loss = (self.model(torch.ones(1, 2)) - 3).square().mean()
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return loss

    def train(self, steps, *, given=True, every=1):
        for step in steps:
            loss = self.step()
            if step % every == 0:
                self.accelerator.log({"loss": loss}, step=step if given else None)
                self.losses.append((step, loss.item()))
