"""Fit a line with Accelerate, in one process or under `accelerate launch`. Run it again to train further."""

from pathlib import Path

import _this_machine  # noqa: F401
import torch
from accelerate import Accelerator

from trackhub.callbacks import NanGuard
from trackhub.integrations.accelerate import TrackhubTracker

accelerator = Accelerator(log_with=TrackhubTracker(plugins=[NanGuard()]), gradient_accumulation_steps=2)
accelerator.init_trackers("line", config={"lr": 0.1})

torch.manual_seed(0)
inputs = torch.randn(160, 4)
data = torch.utils.data.TensorDataset(inputs, inputs.sum(dim=1, keepdim=True))
line = torch.nn.Linear(4, 1)
model, optimizer, batches = accelerator.prepare(
    line, torch.optim.SGD(line.parameters(), lr=0.1), torch.utils.data.DataLoader(data, batch_size=8)
)
if Path("line-state").exists():
    accelerator.load_state("line-state")

for x, y in batches:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        accelerator.log({"train/loss": loss})
        if accelerator.check_trigger():
            break
else:
    accelerator.save_state("line-state")
accelerator.end_training()
