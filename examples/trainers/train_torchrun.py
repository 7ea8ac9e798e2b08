"""One run from several ranks. It logs their mean loss, and they all stop at the same step.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 train_torchrun.py
"""

import _this_machine  # noqa: F401
import torch
import torch.distributed as dist

import trackhub
from trackhub.callbacks import Limit, NanGuard
from trackhub.integrations.torch import Mean, agreed_stop, learning_rates

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

config = {"ranks": dist.get_world_size()}
with trackhub.start("regression", config=config, plugins=[NanGuard(), Limit(steps=40)]) as run:
    for step in range(1, 1001):
        inputs = torch.randn(16, 4)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step({"train/loss": Mean(loss), **learning_rates(optimizer)})
        if step % 10 == 0 and agreed_stop(run):
            break
dist.destroy_process_group()
