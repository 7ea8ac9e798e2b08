"""Ultralytics' own DDP launcher and training loop, with two CPU processes where it expects GPUs."""

from types import SimpleNamespace

import torch
import ultralytics_tiny  # noqa: F401
from ultralytics.engine import validator
from ultralytics.models.yolo.classify import ClassificationTrainer
from ultralytics.utils import LOCAL_RANK


class _CpuParallel(torch.nn.parallel.DistributedDataParallel):
    def __init__(self, module, device_ids, **options):
        super().__init__(module, **options)


class TwoRankTrainer(ClassificationTrainer):
    # The constructor derives both from the GPUs.
    ddp = property(lambda self: LOCAL_RANK == -1, lambda self, value: None)
    world_size = property(lambda self: 2, lambda self, value: None)

    def _setup_ddp(self):
        torch.distributed.init_process_group("gloo")
        torch.nn.parallel.DistributedDataParallel = _CpuParallel
        # The final validation takes the current CUDA device.
        backend = validator.AutoBackend
        validator.get_torch_device_backend = lambda kind: SimpleNamespace(current_device=lambda: 0)
        validator.AutoBackend = lambda **options: backend(**options | {"device": torch.device("cpu")})
