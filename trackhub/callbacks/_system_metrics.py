"""Logging what the training process uses of its machine."""

from __future__ import annotations

import contextlib
import time

from trackhub import Run, SetupError, hookimpl
from trackhub._base.public import public
from trackhub._run.controls import controls
from trackhub._run.ranks import is_first_of_later_node, node_count, node_number
from trackhub.callbacks import _checks
from trackhub.callbacks._gpus import Gpus


class _Sampler:
    def __init__(self) -> None:
        import psutil

        self.due = 0.0
        self.last_step: int | None = None
        self.gpus = Gpus()
        self._process = psutil.Process()
        # psutil measures CPU use from one call to the next, so make the first call now.
        self._of_process()

    def sample(self) -> dict[str, float]:
        return self._of_process() | self.gpus.sample()

    def _of_process(self) -> dict[str, float]:
        import psutil

        values = {}
        with contextlib.suppress(psutil.Error, OSError):
            values["system/cpu_percent"] = self._process.cpu_percent()
            values["system/memory_mib"] = self._process.memory_info().rss / 2**20
            values["system/host_memory_percent"] = psutil.virtual_memory().percent
        return values


@public("trackhub.callbacks")
class SystemMetrics:
    """Log CPU, memory and NVIDIA GPU use under `system/`, at most every `interval` seconds and at most once per step.

    In a job of several nodes, each node's first rank logs under `system/node<n>/`.
    """

    def __init__(self, *, interval: float = 10.0) -> None:
        self._interval = _checks.amount(interval, "interval")
        self._samplers: dict[Run, _Sampler] = {}
        try:
            import psutil  # noqa: F401
        except ImportError:
            raise SetupError(
                'SystemMetrics needs psutil. In your clone of trackhub-ml, run: pip install ".[system]"'
            ) from None

    @property
    def chief_only(self) -> bool:
        return not is_first_of_later_node()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_samplers": {}}  # A pickled or copied callback leaves its live runs behind.

    @hookimpl
    def on_open(self, run: Run) -> None:
        self._samplers[run] = _Sampler()

    @hookimpl
    def on_train_batch_end(self, run: Run, step: int) -> None:
        self._log_if_due(run, step)

    @hookimpl
    def on_fit_epoch_end(self, run: Run, step: int) -> None:
        self._log_if_due(run, step)

    @hookimpl
    def on_scalars(self, run: Run) -> None:
        # A script that only calls `log(step=)` fires no step or epoch hook, so the sample is taken here.
        # This hook must not take `rows`, or every `log()` would have to wait for its tensors.
        if not run.global_step and run.epoch is None and (step := controls(run).given_step):
            self._log_if_due(run, step)

    @hookimpl
    def on_close(self, run: Run) -> None:
        if sampler := self._samplers.pop(run, None):
            sampler.gpus.close()

    def _log_if_due(self, run: Run, step: int) -> None:
        sampler, now = self._samplers[run], time.monotonic()
        if now >= sampler.due and step != sampler.last_step:
            sampler.due, sampler.last_step = now + self._interval, step
            values = sampler.sample()
            # Under Lightning's launcher, the first node's variables do not show the other nodes, so ask the trainer.
            if (node := node_number()) or max(
                node_count(), getattr(run.extras.get("trainer"), "num_nodes", 1)
            ) > 1:
                values = {name.replace("/", f"/node{node}/", 1): value for name, value in values.items()}
            controls(run).log_from_any_rank(values, step)
