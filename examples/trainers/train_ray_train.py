"""A two-worker Ray Train job as one run, which goes on from the last checkpoint if a worker is lost."""

import _this_machine  # noqa: F401
from _ray_on_this_machine import local_ray

# isort: split
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch

from trackhub.integrations.ray import TrackhubTracker, report_step, stop_requested


def train(config: dict[str, Any]) -> None:
    network, done = torch.nn.Linear(4, 1), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, done = torch.load(Path(folder, "model.pt"))
        network.load_state_dict(weights)
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])

    def loss_on(inputs: torch.Tensor) -> Any:
        return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    for step in range(done + 1, config["steps"] + 1):
        loss = loss_on(torch.randn(16, 4))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        report_step({"train/loss": loss}, step)
        if step % 10 == 0:
            with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
                torch.save((network.state_dict(), step), Path(folder, "model.pt"))
                is_chief = ray.train.get_context().get_world_rank() == 0
                ray.train.report(
                    {"step": step, "val/loss": loss_on(torch.eye(4)).item()},
                    checkpoint=ray.train.Checkpoint.from_directory(folder) if is_chief else None,
                )
            if stop_requested():
                break


with local_ray(cpus=2):
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"lr": 0.05, "steps": 30},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(Path("ray_results").absolute()),
            failure_config=ray.train.FailureConfig(max_failures=2),
        ),
    )
    TrackhubTracker("regression", metric="val/loss", mode="min").fit(trainer)
