"""A callback for MindSpore's `Model.train`, `Model.fit` and `Model.eval`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackhub import Histogram, Run
from trackhub._run.logging.checkpoints import Mode
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments

with needs(__name__, "mindspore"):
    from mindspore import nn
    from mindspore.train import Callback, RunContext

    from trackhub.integrations.mindspore._checkpoints import MINDSPORE
    from trackhub.integrations.mindspore._training import Evaluation, Training, loss_in, rank_argument

__all__ = ["TrackhubCallback"]

_MOST_CLASSES = 100


class TrackhubCallback(PicklesPlainly, Callback):
    """A MindSpore callback. Pass it in `callbacks=`, on every rank.

    Args:
        run: A `Run`, which stays open, or the project of a run that the callback starts and finishes.
        checkpoints: Log the files that `ModelCheckpoint` saves.
        metric, mode, keep: Besides the last checkpoint, keep the `keep` best by this metric, such as "val/accuracy".
        start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_training", "_earlier")

    _earlier: Evaluation | None = None
    """The latest evaluation outside an epoch. It may become the first point of the next training's series."""

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        checkpoints: bool = True,
        metric: str | None = None,
        mode: Mode | None = None,
        keep: int = 1,
        **start_arguments: Any,
    ) -> None:
        super().__init__()
        MINDSPORE.check_version()
        criterion = Criterion.checked(metric, mode, keep)
        self._tracking = Tracking(run, start_arguments)
        self._criterion = criterion if checkpoints else None
        self._training: Training | None = None
        self._depth = 0
        self._eval_losses: list[float] = []

    @property
    def run(self) -> Run | None:
        """The run, or None until the first epoch or evaluation begins."""
        return self._tracking.run

    def __enter__(self) -> TrackhubCallback:
        # `fit` enters its callbacks again for each validation.
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        training, self._training = self._training, None
        try:
            if training:
                with MINDSPORE.guard(self._tracking, lost="the end of the training is not logged in full"):
                    training.end(failed=error is not None)
        except BaseException as later:
            self._tracking.close(error or later)
            raise
        self._tracking.close(error)

    @MINDSPORE.guarded
    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        if not self._training:
            earlier, self._earlier = self._earlier, None
            self._training = Training(self._tracking, run_context, self._criterion, earlier)
        self._training.begin_epoch()

    @MINDSPORE.guarded
    def on_train_step_begin(self, run_context: RunContext) -> None:
        if self._training:
            self._training.begin_step()

    @MINDSPORE.guarded
    def on_train_step_end(self, run_context: RunContext) -> None:
        if self._training:
            self._training.end_step()

    @MINDSPORE.guarded
    def on_train_epoch_end(self, run_context: RunContext) -> None:
        if self._training:
            self._training.end_epoch()

    @MINDSPORE.guarded
    def on_eval_begin(self, run_context: RunContext) -> None:
        self._eval_losses = []
        if self._training:
            self._training.begin_validation()
        elif not self._is_in_train:
            self._tracking.open(**rank_argument()).extras.setdefault(
                "model", run_context.original_args().network
            )

    @MINDSPORE.guarded
    def on_eval_step_end(self, run_context: RunContext) -> None:
        # MindSpore's `eval_loss` is that of the last batch alone, so the batches' losses are collected here.
        # Only `WithEvalCell` is known to return the loss first. A user's own `eval_network` may return anything.
        params = run_context.original_args()
        if isinstance(params.eval_network, nn.WithEvalCell):
            loss = loss_in(params.net_outputs)
            self._eval_losses += [] if loss is None else [loss]

    @MINDSPORE.guarded
    def on_eval_end(self, run_context: RunContext) -> None:
        losses = self._eval_losses
        metrics = {"loss": sum(losses) / len(losses)} if losses else {}
        params = run_context.original_args()
        metrics |= params.metrics
        if self._training:
            self._training.log_validation(_named("val", metrics), params.valid_dataset)
            return
        # Inside `train`, do not open the run yet: only the first epoch's number tells whether to resume one.
        dataset = None if self._is_in_train else params.valid_dataset
        self._earlier = Evaluation(_named("val", metrics), params.network, dataset)
        if not self._is_in_train:
            self._tracking.open().log_summary(_named("test", metrics))

    @property
    def _is_in_train(self) -> bool:
        """During an evaluation, whether a `train` or `fit` has entered the callback too."""
        return self._depth > 1


def _named(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Prefix the metrics' names. Metrics with a value per class, such as recall, get a name for each class."""
    values = {}
    for name, value in metrics.items():
        if getattr(value, "ndim", 0) != 1 or len(value) == 1:
            values[f"{prefix}/{name}"] = value
        elif len(value) > _MOST_CLASSES:
            values[f"{prefix}/{name}"] = Histogram(value)
        else:
            values |= {f"{prefix}/{name}/{index}": each for index, each in enumerate(value)}
    return values
