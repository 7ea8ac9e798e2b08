"""Which task of a TensorFlow cluster this is, and stopping workers that step in lockstep."""

from __future__ import annotations

import json
import os
from typing import Any

import tensorflow as tf

_JOBS_BY_RANK = ("chief", "master", "worker", "ps")
_COLLECTIVE = (
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.MultiWorkerMirroredStrategy,
    tf.compat.v1.distribute.experimental.MultiWorkerMirroredStrategy,
)


def rank(config: Any) -> int | None:
    """Return this task's rank: 0 for the chief, above 0 for any other task, and None outside a cluster."""
    if not config.cluster_spec:
        return None
    task = config.task_type, config.task_id
    if config.train_distribute or config.eval_distribute:
        # Under a strategy, the config of every task says that it is the chief.
        given = json.loads(os.environ.get("TF_CONFIG") or "{}").get("task", {})
        task = given.get("type"), int(given.get("index", 0))
        if not given:
            return 0
    jobs = config.cluster_spec.as_dict()
    tasks = [(job, index) for job in _JOBS_BY_RANK for index in range(len(jobs.get(job, ())))]
    return tasks.index(task) if task in tasks else len(tasks)


def in_lockstep(config: Any) -> bool:
    """Whether each step is an all-reduce. If so, a worker that stops by itself would hang the others."""
    return bool(config.cluster_spec) and isinstance(config.train_distribute, _COLLECTIVE)


class Vote:
    """Counts the workers that want to stop, as a part of the training step."""

    def __init__(self, strategy: Any) -> None:
        self._wish = tf.compat.v1.placeholder_with_default(0.0, (), name="trackhub_stop")
        self.count = strategy.reduce("SUM", strategy.run(lambda: tf.identity(self._wish)), axis=None)

    @classmethod
    def if_needed(cls) -> Vote | None:
        """Return a vote if the workers step in lockstep, otherwise None. Call this while the graph is being built."""
        strategy = tf.distribute.get_strategy()
        return (
            cls(strategy) if isinstance(strategy, _COLLECTIVE) and strategy.num_replicas_in_sync > 1 else None
        )

    def feed(self, wants_to_stop: bool) -> dict[Any, float]:
        return {self._wish: float(wants_to_stop)}
