"""Logging from `tf.estimator` and AdaNet."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trackhub._base.errors import SetupError
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.logging.clock import Clock
from trackhub._run.opening.resume import read_state
from trackhub._run.run import Run
from trackhub.callbacks import _checks
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import (
    RunOrProject,
    Tracking,
    moved,
    takes_start_arguments,
    with_params,
)

with needs(__name__, "tensorflow", "tensorflow~=2.15.0"):
    import tensorflow as tf

if not hasattr(tf, "estimator"):
    raise ImportError(f"TensorFlow {tf.__version__} has no tf.estimator. Run: pip install tensorflow~=2.15.0")

from trackhub.integrations.estimator import _adanet, _cluster, _model_dir, _results

__all__ = ["TrackhubHook"]

TENSORFLOW = Framework("tensorflow", tf, oldest="2.8", below="2.16")
_CONFIG_PARAMS = (
    "model_dir",
    "tf_random_seed",
    "save_checkpoints_steps",
    "save_checkpoints_secs",
    "keep_checkpoint_max",
    "num_worker_replicas",
    "num_ps_replicas",
)


class TrackhubHook(PicklesPlainly, tf.estimator.SessionRunHook):
    """Logs an estimator. Call its `train`, `evaluate` and `train_and_evaluate` in place of the estimator's.

    If you pass the hook in the estimator's own `hooks=` instead, you must give it a `Run`. It then only logs the
    loss and passes on stop requests.

    Args:
        run: A `Run`, or the project of a run to start.
        every: Log the loss every this many steps, and whenever it is not finite. Callbacks see every step.
        checkpoints: Log the estimator's checkpoints.
        metric, mode, keep: Keep the `keep` best checkpoints by this result of an evaluation, such as "val/loss".
        start_arguments: Passed on to `trackhub.start()`.
    """

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        every: int = 1,
        checkpoints: bool = True,
        metric: str | None = None,
        mode: Mode | None = None,
        keep: int = 1,
        **start_arguments: Any,
    ) -> None:
        TENSORFLOW.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._every = _checks.count(every, "every")
        self._results = _results.Results(self._tracking, checkpoints, Criterion.checked(metric, mode, keep))
        self._estimator: Any = None
        """The estimator that `train()` or `train_and_evaluate()` is training, otherwise None."""
        self._search: _adanet.Search | None = None

    @property
    def run(self) -> Run | None:
        """The run, or None before it has been opened."""
        return self._tracking.run

    def __getstate__(self) -> dict[str, Any]:
        options = self._results.options()
        return {"_tracking": self._tracking.for_pickle(), "_every": self._every, "_results": options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_estimator": None, "_search": None} | state)
        if isinstance(state["_results"], tuple):
            checkpoints, criterion = state["_results"]
            self._results = _results.Results(self._tracking, checkpoints, Criterion(*criterion))

    # Wrappers around the estimator's methods

    def train(
        self,
        estimator: Any,
        input_fn: Callable[..., Any],
        *,
        hooks: Iterable[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[Any] | None = None,
    ) -> Any:
        """Call `estimator.train()`, and return the estimator."""
        with self._training(estimator, steps=steps, max_steps=max_steps) as has_stopped:
            if not has_stopped:
                estimator.train(
                    input_fn,
                    hooks=self._with_self(hooks),
                    steps=steps,
                    max_steps=max_steps,
                    saving_listeners=self._with_listener(saving_listeners),
                )
        return estimator

    def train_and_evaluate(self, estimator: Any, train_spec: Any, eval_spec: Any) -> Any:
        """Call `tf.estimator.train_and_evaluate()`, and return its result."""
        exporter = _results.Exporter(self._results, eval_spec.name)
        with self._training(estimator, max_steps=train_spec.max_steps) as has_stopped:
            if has_stopped:
                return None, []
            outcome = tf.estimator.train_and_evaluate(
                estimator,
                train_spec._replace(
                    hooks=tuple(self._with_self(train_spec.hooks)),
                    saving_listeners=tuple(self._with_listener(train_spec.saving_listeners)),
                ),
                eval_spec._replace(exporters=(exporter, *eval_spec.exporters)),
            )
        # Drop the first export result, which comes from the adapter's own exporter.
        return outcome and (outcome[0], outcome[1] and outcome[1][1:])

    def evaluate(
        self,
        estimator: Any,
        input_fn: Callable[..., Any],
        *,
        steps: int | None = None,
        hooks: Iterable[Any] | None = None,
        checkpoint_path: str | None = None,
        name: str | None = None,
        final: bool = False,
    ) -> dict[str, Any]:
        """Call `estimator.evaluate()`, and log the results under `name` or "val": with `final`, in the summary."""
        results: dict[str, Any] = estimator.evaluate(
            input_fn, steps=steps, hooks=hooks, checkpoint_path=checkpoint_path, name=name
        )
        was_open = self._tracking.is_open
        if self.run and not was_open and self.run.stop_requested:
            self._results.saves_state = (
                False  # The run reopens without its callbacks' state, so keep the saved one.
            )
        run = self._open_for_evaluation(estimator)
        with contextlib.nullcontext() if was_open else self._closing():
            self._log_evaluation(run, estimator, results, name, final)
        return results

    # The methods of `SessionRunHook`

    def begin(self) -> None:
        if self._estimator is None and self._tracking.owns_run:
            raise SetupError(
                "A hook alone is not told when training ends or fails. Call hook.train(estimator, input_fn), "
                "or give the hook a run from trackhub.start()."
            )
        self._global_step = tf.compat.v1.train.get_global_step()
        # The last loss in the collection is the estimator's own. Any before it are the model's.
        self._loss = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.LOSSES)[-1:]
        if not self._loss:
            TENSORFLOW.lacks("the graph's collection of losses", lost="train/loss is not logged")
        self._vote = _cluster.Vote.if_needed()
        self._had_session = False

    @TENSORFLOW.guarded
    def after_create_session(self, session: Any, coord: Any) -> None:
        step = int(session.run(self._global_step))
        if self._estimator is None and not self._had_session:
            self._tracking.begin(step=step, counts_steps=True)
        run, step = self._tracking.open(), step + self._tracking.step_offset
        if self._had_session and step < run.global_step:
            # The session was lost, as when a parameter server restarts, and the new one has loaded a checkpoint.
            controls(run).move_to(Clock(step=step, stepped=step > 0), rewind=True)
        # Each session begins by saving what it has just loaded, which is not a new checkpoint.
        self._had_session, self._results.has_saved = True, False
        run.train_start()

    def before_run(self, run_context: Any) -> Any:
        losses = {"train/loss": self._loss[0]} if self._loss else {}
        if self._search:
            with TENSORFLOW.guard(self._tracking, lost="the candidates' losses are not logged"):
                losses |= self._search.losses()
        if not self._vote:
            return tf.estimator.SessionRunArgs((losses, ()))
        wish = self._vote.feed(self._tracking.open().stop_requested)
        return tf.estimator.SessionRunArgs((losses, self._vote.count), feed_dict=wish)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        run, (losses, votes) = self._tracking.open(), run_values.results
        # Read the global step separately. Fetched with the training step, it could be the old or the new value.
        step = int(run_context.session.run(self._global_step)) + self._tracking.step_offset
        self._log_step(run, step, losses)
        self._catch_up(run, self._estimator)
        if votes if self._vote else run.stop_requested:
            run.request_stop("requested by another worker")
            run_context.request_stop()

    @TENSORFLOW.guarded
    def end(self, session: Any) -> None:
        run = self._tracking.open()
        self._catch_up(run, self._estimator)
        if self._search and run.stop_requested:
            self._search.stop()

    # Logging

    @TENSORFLOW.guarded
    def _log_step(self, run: Run, step: int, losses: dict[str, Any]) -> None:
        # The global step stands still while gradients accumulate, and under AdaNet only the chief advances it.
        if step > run.global_step or run.rank:
            is_due = step // self._every > run.global_step // self._every
            if self._search:
                run.extras["may_diverge"] = _adanet.may_diverge(losses)
                losses |= self._search.position()
            run.step(losses if is_due or not all(map(math.isfinite, losses.values())) else None, step=step)

    @TENSORFLOW.guarded
    def _log_evaluation(
        self, run: Run, estimator: Any, results: dict[str, Any], name: str | None, final: bool
    ) -> None:
        if final:
            run.log_summary(_results.named(results, name) | _adanet.architecture(results))
        else:
            self._results.evaluations.append((results, name))
            self._results.catch_up(run, estimator)

    @TENSORFLOW.guarded
    def _log_params(self, run: Run, estimator: Any, arguments: dict[str, Any]) -> None:
        config = {name: getattr(estimator.config, name) for name in _CONFIG_PARAMS}
        about = {"class": type(estimator).__name__, **arguments, **config}
        run.log_params({**estimator.params, "estimator": about})
        if _adanet.is_adanet(estimator):
            _adanet.ADANET.check_version()
            run.log_params({"adanet": _adanet.params(estimator)})

    @TENSORFLOW.guarded
    def _catch_up(self, run: Run, estimator: Any) -> None:
        self._results.catch_up(run, estimator)

    # Opening and closing the run

    @contextlib.contextmanager
    def _training(self, estimator: Any, **arguments: Any) -> Iterator[bool]:
        """Track one training. Yield True if it must be skipped for a stop, since an estimator takes at least a step."""
        run = self._begin(estimator)
        with self._closing(), contextlib.ExitStack() as stack:
            stack.callback(self._forget_training)
            self._estimator, self._results.saves_state = estimator, True
            run.extras.update(model=estimator, trainer=estimator)
            self._log_params(run, estimator, arguments)
            if _adanet.is_adanet(estimator):
                self._search = _adanet.Search(estimator)
                stack.enter_context(self._search.watched())
            if _results.records(run, estimator):
                _model_dir.save_state(run, estimator.model_dir, self._tracking.step_offset)
            elif controls(run).records:
                run.warn("This task is not the chief, and records a run all the same. Pass rank= to start().")
            yield run.stop_requested and not _cluster.in_lockstep(estimator.config)
            # Look for a final checkpoint now, since without a listener nothing has reported it.
            self._results.has_saved = True
            self._catch_up(run, estimator)

    def _forget_training(self) -> None:
        self._estimator = self._search = None
        self._results.has_saved, self._results.evaluations = False, []

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._tracking.close(error)
            raise
        self._tracking.close()

    def _begin(self, estimator: Any) -> Run:
        rank = _cluster.rank(estimator.config)
        checkpoint = self._results.logged_checkpoint = _model_dir.latest_checkpoint(estimator.model_dir)
        saved = _model_dir.load_state(estimator.model_dir) if checkpoint else None
        step = checkpoint.step if checkpoint else 0
        if not saved:
            return self._tracking.begin(step=step, counts_steps=True, rank=rank)
        # AdaNet advances the global step after saving, so a checkpoint may be one step further than it says.
        if (
            _adanet.is_adanet(estimator)
            and read_state(saved.trackhub).clock.step == step + saved.step_offset + 1
        ):
            step += 1
        state = with_params(
            moved(saved.trackhub, step=step + saved.step_offset, epoch=0), lambda: estimator.params
        )
        return self._tracking.begin(step=step, resume=state, counts_steps=True, rank=rank)

    def _open_for_evaluation(self, estimator: Any) -> Run:
        state = None
        if self.run is None and (saved := _model_dir.load_state(estimator.model_dir)):
            state, self._tracking.step_offset = saved.trackhub, saved.step_offset
        return self._tracking.open(resume=state, rank=_cluster.rank(estimator.config))

    def _with_self(self, hooks: Iterable[Any] | None) -> list[Any]:
        return [self, *(hook for hook in hooks or () if hook is not self)]

    def _with_listener(self, listeners: Iterable[Any] | None) -> list[Any]:
        config = self._estimator.config
        saves = config.save_checkpoints_secs or config.save_checkpoints_steps
        # An estimator that saves no checkpoints through its own hook refuses a listener.
        return [
            *(listeners or ()),
            *([_results.Listener(self._results)] if saves and not _cluster.in_lockstep(config) else []),
        ]
