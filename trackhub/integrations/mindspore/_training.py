"""Logging one call of `Model.train` or `Model.fit` at the run's steps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import mindspore
from mindspore.communication import GlobalComm, get_group_size, get_rank
from mindspore.train import EarlyStopping

from trackhub._base.blame import for_trainer, unguarded
from trackhub._base.messages import describe, suggest
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.tracking import Tracking, moved, with_params
from trackhub.integrations.mindspore._checkpoints import MINDSPORE, SavedPosition, Saver, savers_of
from trackhub.integrations.mindspore._optimizer import OptimizerReader


class Evaluation(NamedTuple):
    """The results of an evaluation that came before a training."""

    values: dict[str, Any]
    network: Any
    dataset: Any
    """None if a callback ran the evaluation as training began. It then counts as a validation, whatever its data."""


class Training:
    """One call of `train` or `fit`. It is created at the first epoch, since only then is `initial_epoch` known."""

    def __init__(
        self, tracking: Tracking, context: Any, criterion: Criterion | None, earlier: Evaluation | None
    ) -> None:
        self._tracking = tracking
        self._context = context
        self._params = params = context.original_args()
        self._criterion = criterion
        self._optimizer = OptimizerReader(params)
        self._savers: list[Saver] = []
        with MINDSPORE.guard(tracking, lost="no checkpoint is logged"):
            self._savers = savers_of(params)
        self._is_alone = not GlobalComm.INITED or get_group_size() == 1
        self._updates = self._optimizer.updates()
        self._batches_seen = params.cur_step_num
        self._losses: list[float] = []
        self._rates: dict[str, float] = {}
        self._scores: dict[str, Any] = {}
        """What was logged at the current step."""
        self._validations: list[dict[str, Any]] = []
        """The different results of the evaluations at the current step."""
        self._has_ranked = self._has_batch_size = False

        epoch = params.cur_epoch_num - 1
        # On a CPU, `batch_num` is the `sink_size` even though sink mode is off, so ask the dataset.
        batches = params.batch_num if params.dataset_sink_mode else params.train_dataset.get_dataset_size()
        position = (
            next(filter(None, (each.load_position() for each in self._savers)), None) if epoch else None
        )
        step, state = (self._updates or epoch * batches) if epoch else 0, None
        if position:
            step = position.step_at(updates=self._updates, epoch=epoch, batches=batches)
            at_step = moved(position.trackhub, step=step, epoch=epoch + position.epoch_offset)
            state = with_params(at_step, lambda: self._settings(epoch, batches))
        self.run = run = tracking.begin(
            step=step, epoch=epoch, resume=state, counts_steps=True, **rank_argument()
        )
        self._step = step + tracking.step_offset
        self._first_step = position.first_step if position else tracking.step_offset
        self._epoch_offset = tracking.epoch_offset
        run.extras.update(model=params.network, trainer=context)
        try:
            settings = self._settings(epoch, batches)
        except Exception as error:
            run.warn(f"The trainer's arguments are not logged ({describe(error)}).")
        else:
            run.log_params(settings)
        self._baseline = None
        if earlier and earlier.dataset is None and not self._step:
            self.log_validation(earlier.values, None)
        elif earlier and earlier.dataset is None:
            run.log_summary({"initial": earlier.values})  # The series may already have a point at this step.
        elif earlier and earlier.network is params.network and not self._step:
            self._baseline = earlier
        run.pretrain_routine_end()
        run.train_start()

    def begin_epoch(self) -> None:
        self.run.epoch_start(self._params.cur_epoch_num - 1 + self._epoch_offset)

    def begin_step(self) -> None:
        self._log_new_checkpoints()
        self._scores = {}
        if not self._has_batch_size:
            self._has_batch_size = True
            self.run.log_params({"trainer": {"batch_size": _batch_size(self._params)}})
        self._rates = self._optimizer.unscheduled_rates()

    def end_step(self) -> None:
        """Log a step if the optimizer has updated: many times in sink mode, or not at all in an accumulation."""
        params, updates = self._params, self._optimizer.updates()
        made = params.cur_step_num - self._batches_seen
        if updates is not None and self._updates is not None:
            made = updates - self._updates
        self._batches_seen, self._updates = params.cur_step_num, updates
        if (loss := loss_in(params.net_outputs)) is not None:
            self._losses.append(loss)
            # A loss scaler skips every update of a diverged model. Count a step anyway, so NanGuard sees the loss.
            if made < 1 and not math.isfinite(loss):
                made, self._losses = 1, [loss]
        if made > 0:
            self._step += made
            self._scores = {"train/loss": sum(self._losses) / len(self._losses)} if self._losses else {}
            self._scores |= self._rates | self._optimizer.scheduled_rates(self.run)
            self._losses, self._validations = [], []
            self.run.step(self._scores, step=self._step)
        if self._is_alone and self.run.stop_requested:
            self._context.request_stop()

    def begin_validation(self) -> None:
        # The checkpoint is logged once it has a score. Save the state now, in case the job dies during validation.
        if any(each.has_saved() for each in self._savers):
            self._save_position()

    def log_validation(self, values: dict[str, Any], dataset: Any) -> None:
        if self._baseline and self._baseline.dataset is dataset and self._step:
            self.run.log(self._baseline.values, step=0)
            self._baseline = None
        # A step can have several validations: an epoch may make no update, or a callback may evaluate again. Results
        # that differ come from other data, and are logged as `val-2/`, `val-3/` and so on.
        agrees = [_agree(logged, values) for logged in self._validations]
        index = [*agrees, True].index(True)
        if index == len(self._validations):
            self._validations.append({})
        logged, prefix = self._validations[index], f"val-{index + 1}/" if index else "val/"
        named = {name.replace("val/", prefix, 1): values[name] for name in values if name not in logged}
        logged |= values
        self.run.log(named, step=self._step)
        self._scores |= named
        metric = self._criterion and self._criterion.metric
        if metric and metric.startswith("val/") and metric not in values and not self._has_ranked:
            hint = suggest(metric, values)
            raise for_trainer(ValueError(f"There is no metric {metric!r} to rank checkpoints by. {hint}"))

    def end_epoch(self) -> None:
        with MINDSPORE.guard(self._tracking, lost="an epoch is not logged in full"):
            self.run.epoch_end()
        self._log_new_checkpoints()
        with unguarded:  # If the collective fails, a rank is gone, and training must not go on.
            if self._agreed_stop():
                self._context.request_stop()

    def end(self, *, failed: bool) -> None:
        """Called after every callback's `on_train_end`, in which `ModelCheckpoint` saves once more."""
        if self._context.get_stop_requested() and not self.run.stop_requested:
            # Do not call `request_stop()`, which would stop the next training in the user's run too.
            self.run.log_summary({"stop_reason": _stop_reason(self._params)})
        self._log_new_checkpoints()
        for saver in self._savers:
            saver.log_pending(wait=True)
        if failed and any(each.saves_on_error for each in self._savers):
            self._save_position()
        metric = self._criterion and self._criterion.metric
        if metric and not (failed or self._has_ranked or self.run.rank):
            self.run.warn(
                f"No checkpoint was saved at a step that has {metric!r}, so none is kept as the best."
            )

    @MINDSPORE.guarded
    def _log_new_checkpoints(self) -> None:
        saved = [each for each in self._savers if each.has_saved()]
        for saver in self._savers:
            if saver in saved:
                saver.log(self.run, self._criterion, self._scores)
            else:
                saver.log_pending(wait=False)
        if saved:
            self._has_ranked |= bool(self._criterion and self._criterion.metric in self._scores)
            self._save_position()

    def _save_position(self) -> None:
        position = SavedPosition(
            trackhub=self.run.state_dict(),
            step=self._step,
            epoch=self._params.cur_epoch_num,
            updates=self._updates,
            first_step=self._first_step,
            epoch_offset=self._epoch_offset,
        )
        for saver in self._savers:
            saver.save_position(self.run, position)

    def _agreed_stop(self) -> bool:
        if not self._is_alone:
            votes = [0.0] * get_group_size()
            votes[get_rank()] = float(self.run.stop_requested)
            votes = mindspore.ops.AllReduce()(mindspore.Tensor(votes, mindspore.float32)).asnumpy().tolist()
            if any(votes):
                self.run.request_stop(f"requested by rank {votes.index(1.0)}")
        return self.run.stop_requested

    def _settings(self, epochs_done: int, batches: int) -> dict[str, Any]:
        params = self._params
        parts = {
            "network": params.network,
            "loss_fn": params.loss_fn,
            "optimizer": self._optimizer.optimizer,
        }
        weights = list(params.network.get_parameters())
        trainer = {name: type(part).__name__ for name, part in parts.items() if part is not None} | {
            "epochs": epochs_done + params.epoch_num,
            "batches_per_epoch": batches,
            "dataset_sink_mode": params.dataset_sink_mode,
            "parallel_mode": params.parallel_mode,
            "device_number": params.device_number,
        }
        counts = {
            "total": sum(math.prod(each.shape) for each in weights),
            "trainable": sum(math.prod(each.shape) for each in weights if each.requires_grad),
        }
        # Leave out the counts for a whole training cell, since its parameters include the optimizer's state.
        is_bare = getattr(params.network, "optimizer", None) is None
        return {"trainer": trainer} | ({"parameters": counts} if is_bare else {})


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two results have the same values under their common names. Compared as text, since NaN != NaN."""
    return all(repr(first[name]) == repr(second[name]) for name in first.keys() & second.keys())


def _batch_size(params: Any) -> int:
    """Return the batch size. A dataset that yields ready-made batches does not know it, so look at a batch."""
    size = int(params.train_dataset.get_batch_size())
    batch = params.train_dataset_element
    if size <= 1 and isinstance(batch, (tuple, list)) and batch and getattr(batch[0], "shape", ()):
        return int(batch[0].shape[0])
    return size


def _stop_reason(params: Any) -> str:
    for each in params.list_callback:
        if isinstance(each, EarlyStopping) and each.stopped_epoch:
            return f"{each.monitor} did not improve in {each.patience} epochs"
    return "requested by a MindSpore callback"


def rank_argument() -> dict[str, Any]:
    return {"rank": get_rank()} if GlobalComm.INITED else {}


def loss_in(outputs: Any) -> float | None:
    """Return the loss as MindSpore's own monitors read it: the mean of the network's first output."""
    while isinstance(outputs, (tuple, list)) and outputs:
        outputs = outputs[0]
    if not isinstance(outputs, mindspore.Tensor):
        return None
    return float((outputs if outputs.size == 1 else outputs.float().mean()).item())
