"""Helpers for PyTorch loops. They only read: the model, the optimizer and the random generators stay as they are."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trackhub import Histogram, Run, hookimpl
from trackhub._base.messages import WarnOnce
from trackhub._run.ranks import in_process_group
from trackhub._values.scalars import number
from trackhub.callbacks._checks import count
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.torch._reductions import Max, Mean, Min, Sum

with needs(__name__, "torch"):
    import torch

    from trackhub.integrations.torch._models import log_model

__all__ = [
    "Histograms",
    "Max",
    "Mean",
    "Min",
    "Sum",
    "agreed_stop",
    "learning_rates",
    "log_model",
    "mean_over_ranks",
    "parameter_counts",
]

_TORCH = Framework("torch", torch, oldest="2.2", below="3")
_TORCH.check_version()
_warn = WarnOnce()


def learning_rates(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """Return values to log: `lr` for a single parameter group, or else `lr/<name or index>` for each."""
    groups = optimizer.param_groups
    labels = [str(group.get("name", index)) for index, group in enumerate(groups)]
    if len(set(labels)) < len(labels):
        labels = [f"{label}-{index}" for index, label in enumerate(labels)]
    return {
        "lr" if len(groups) == 1 else f"lr/{label}": float(group["lr"])
        for label, group in zip(labels, groups, strict=True)
        # Optimizers that choose their own rate have none.
        if group.get("lr") is not None
    }


def parameter_counts(model: torch.nn.Module) -> dict[str, int]:
    """Return `parameters/total` and `parameters/trainable`, for `log_params()`. Tied weights count once.

    A lazy module counts only after its first input.
    """
    parameters = [parameter for _, parameter in _parameters(model)]
    return {
        "parameters/total": sum(each.numel() for each in parameters),
        "parameters/trainable": sum(each.numel() for each in parameters if each.requires_grad),
    }


def mean_over_ranks(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each number replaced by its mean over the ranks, in one collective.

    Every rank must call it with the same names, in any order. A value that is not a number on some rank is left out
    of the mean, which is then over the other ranks. Outside a process group, the values are returned unchanged.
    """
    if not in_process_group():
        return dict(values)
    leaves = dict(sorted(_leaves(values), key=lambda leaf: repr(leaf[0])))
    own = [_as_number(value) for value in leaves.values()]
    checksum = zlib.crc32(repr([*leaves]).encode())
    tensors = {index: each for index, each in enumerate(own) if isinstance(each, torch.Tensor)}
    plain = [each if isinstance(each, float) else 0.0 for each in own]
    row = torch.tensor(
        [*plain, *(each is not None for each in own), checksum],
        dtype=torch.float64,
        device=_collective_device(tensors.values()),
    )
    for index, tensor in tensors.items():
        row[index] = tensor
    torch.distributed.all_reduce(row)
    *totals, checksums = row.tolist()
    if checksums != checksum * torch.distributed.get_world_size():
        _warn("mean_over_ranks() got other names on another rank, and returns this rank's own values.")
        return dict(values)
    sums = zip(leaves, totals[: len(own)], totals[len(own) :], strict=True)
    return _replaced(values, {path: total / ranks for path, total, ranks in sums if ranks})


def agreed_stop(run: Run) -> bool:
    """Return whether any rank has requested a stop. Every rank must call it at the same point."""
    return Tracking(run, {}).agreed_stop()


class Histograms:
    """A callback that logs `weights/<name>` and `gradients/<name>` of each trainable parameter every n steps.

    With `optimizer`, gradients are read when the optimizer steps, so after any clipping. Without it they are read
    at `run.step()`, which must then come before `zero_grad()`. For a sharded model, only rank 0's shard is shown.
    """

    chief_only = True
    _run: Run | None = None

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        every: int = 500,
        weights: bool = True,
        gradients: bool = True,
    ) -> None:
        self._model = model
        # Accelerate and Lightning wrap the optimizer in one that never calls hooks.
        self._optimizer = getattr(optimizer, "optimizer", optimizer)
        self._every = count(every, "every")
        self._weights, self._gradients = weights, gradients
        self._handles: list[Any] = []
        self._caught: dict[str, Histogram] = {}
        self._reported_step = self._optimizer_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None, "_handles": [], "_caught": {}}

    @hookimpl
    def on_open(self, run: Run) -> None:
        self._run = run
        self._move_to(run.global_step)
        self._caught = {}
        if self._optimizer is not None and self._gradients:
            self._handles = [
                self._optimizer.register_step_pre_hook(self._before_optimizer_step),
                self._optimizer.register_step_post_hook(self._after_optimizer_step),
            ]

    @hookimpl
    def on_rewind(self, run: Run) -> None:
        self._move_to(run.global_step)

    @hookimpl
    def on_train_batch_end(self, run: Run, step: int) -> None:
        # `step % every` would not do, since a trainer may report only some of its steps.
        is_due = step // self._every > self._reported_step // self._every
        self._move_to(step)
        if not is_due:
            return
        self._log(run, step)

    @hookimpl
    def on_close(self) -> None:
        self._run = None
        while self._handles:
            self._handles.pop().remove()

    @property
    def _tracking(self) -> Tracking:
        return Tracking(self._run, {})

    @_TORCH.guarded
    def _log(self, run: Run, step: int) -> None:
        gradients, self._caught = self._caught, {}
        if self._gradients and not gradients and not (gradients := self._of_gradients()):
            run.warn(
                "Histograms found no gradients. Pass it optimizer=, or call run.step() before zero_grad()."
            )
        run.log((self._of_weights() if self._weights else {}) | gradients, step=step)

    def _move_to(self, step: int) -> None:
        self._reported_step = self._optimizer_step = step

    def _before_optimizer_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Read the gradients before the step where possible, since some optimizers overwrite them.
        self._optimizer_step += 1
        self._catch_gradients()

    def _after_optimizer_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # With a closure, the gradients are computed inside the step, so read them again now.
        if any(map(callable, (*args[1:], *kwargs.values()))):
            self._catch_gradients()

    @_TORCH.guarded
    def _catch_gradients(self) -> None:
        if self._optimizer_step % self._every == 0:
            self._caught = self._of_gradients()

    def _of_weights(self) -> dict[str, Histogram]:
        trainable = ((name, each) for name, each in _parameters(self._model) if each.requires_grad)
        return _histograms("weights", trainable)

    def _of_gradients(self) -> dict[str, Histogram]:
        gradients = ((name, each.grad) for name, each in _parameters(self._model) if each.grad is not None)
        return _histograms("gradients", gradients)


def _parameters(model: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    """Return the named parameters, except a lazy module's, which have no shape before its first input."""
    return [(name, each) for name, each in model.named_parameters() if not torch.nn.parameter.is_lazy(each)]


def _histograms(kind: str, tensors: Iterable[tuple[str, Any]]) -> dict[str, Histogram]:
    histograms = {}
    for name, tensor in tensors:
        values = tensor.detach()
        if hasattr(values, "to_local"):
            # Gathering a sharded tensor would wait for the other ranks, which do not run this callback.
            values = values.to_local()
        if values.is_sparse:
            values = values.coalesce().values()
        if values.numel():
            histograms[f"{kind}/{name}"] = Histogram(values.abs() if values.is_complex() else values)
    return histograms


def _leaves(values: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*above, name))
        else:
            yield (*above, name), value


def _replaced(
    values: Mapping[str, Any], means: Mapping[tuple[str, ...], float], above: tuple[str, ...] = ()
) -> dict[str, Any]:
    return {
        name: _replaced(value, means, (*above, name))
        if isinstance(value, Mapping)
        else means.get((*above, name), value)
        for name, value in values.items()
    }


def _as_number(value: Any) -> torch.Tensor | float | None:
    if isinstance(value, torch.Tensor):
        if hasattr(value, "full_tensor") and value.numel() == 1:
            value = (
                value.full_tensor()
            )  # A DTensor. Every rank is in this call, so its shards can be gathered.
        # Keep it as a tensor, since reading the values one by one would wait for the device each time.
        return value.detach().reshape(()) if value.numel() == 1 and not value.is_complex() else None
    try:
        return float(number(value))
    except (TypeError, ValueError):
        return None


def _collective_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return the CPU if the group can use it. With NCCL, return the values' own device, or else the current one."""
    kinds = [pair.partition(":")[0] for pair in torch.distributed.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return next((each.device for each in tensors if each.device.type in kinds), torch.device(kinds[0]))
