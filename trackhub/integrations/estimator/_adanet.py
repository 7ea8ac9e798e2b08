"""Reading what AdaNet passes to no hook: its iteration, its candidates and their losses."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from trackhub.integrations._shared.framework import Framework

ADANET = Framework("adanet", oldest="0.9", below="1")
_TRAIN = tf.estimator.ModeKeys.TRAIN
_ARCHITECTURE = "architecture/adanet/ensembles"
_PARAMS = {
    "max_iteration_steps": "_iteration_builder._max_steps",
    "max_iterations": "_max_iterations",
    "force_grow": "_force_grow",
}
_NO_CANDIDATES = "the iteration and the candidates' losses are not logged"


def is_adanet(estimator: Any) -> bool:
    adanet = sys.modules.get("adanet")
    return adanet is not None and isinstance(estimator, adanet.Estimator)


def params(estimator: Any) -> dict[str, Any]:
    return {
        name: operator.attrgetter(path)(estimator)
        for name, path in _PARAMS.items()
        if ADANET.has(estimator, path, lost=f"the param adanet/{name} is not logged")
    }


def architecture(results: Mapping[str, Any]) -> dict[str, str]:
    """Return the chosen subnetworks, which an evaluation holds as a serialised text summary."""
    if _ARCHITECTURE not in results:
        return {}
    [text] = tf.compat.v1.Summary.FromString(results[_ARCHITECTURE]).value[0].tensor.string_val
    return {"adanet/architecture": text.decode().strip("| ")}


def may_diverge(losses: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the prefixes that `NanGuard` must ignore, since the search goes on while any candidate is finite.

    `train/loss` is among them, because AdaNet reports a diverged candidate's loss as its own. AdaNet itself raises
    once that loss is NaN.
    """
    is_alive = any(math.isfinite(loss) for name, loss in losses.items() if name.startswith("candidate/"))
    return ("candidate/", "subnetwork/", "train/loss") if is_alive else ()


class Search:
    """The iteration that an AdaNet estimator is training."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._iteration: Any = None

    def position(self) -> dict[str, int]:
        return {"adanet/iteration": int(self._iteration.number)} if self._iteration else {}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Wrap the method with which this one estimator builds each iteration."""
        if not ADANET.has(self._estimator, "_create_iteration", lost=_NO_CANDIDATES):
            yield
            return
        create = self._estimator._create_iteration  # noqa: SLF001

        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            created = create(*args, **kwargs)
            if any(isinstance(each, str) and each == _TRAIN for each in (*args, *kwargs.values())):
                iteration = created[0] if isinstance(created, tuple) else created
                parts = "number", "train_manager.should_train", "subnetwork_specs", "candidates"
                self._iteration = iteration if ADANET.has(iteration, *parts, lost=_NO_CANDIDATES) else None
            return created

        self._estimator._create_iteration = create_and_note  # noqa: SLF001
        try:
            yield
        finally:
            del self._estimator._create_iteration  # noqa: SLF001

    def losses(self) -> dict[str, Any]:
        """Return the loss tensors that AdaNet computes in the next step anyway, so that fetching them adds no work."""
        if not (iteration := self._iteration):
            return {}
        subnetworks = filter(iteration.train_manager.should_train, iteration.subnetwork_specs)
        # A worker that builds no ensembles has placeholders for them, whose `step` is None.
        ensembles = [
            each.ensemble_spec for each in iteration.candidates if each.ensemble_spec.step is not None
        ]
        return {
            **{f"subnetwork/{spec.name}/loss": spec.loss for spec in subnetworks},
            **{f"candidate/{spec.name}/loss": spec.loss for spec in ensembles},
        }

    def stop(self) -> None:
        """End the search. AdaNet would take a stop at an iteration's last step for that iteration's end, and go on."""
        lost = "a stop at an iteration's last step may not end the search"
        if ADANET.has(self._estimator, "_iteration_ended", lost=lost):
            self._estimator._iteration_ended = False  # noqa: SLF001
