"""A federation as a run whose epochs are its rounds, with a child run per node."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trackhub._base.messages import describe
from trackhub._journal.status import status_after
from trackhub._run.controls import controls
from trackhub._run.logging.clock import Clock
from trackhub._run.run import Run
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.fedbiomed._node import Mean, Node

FEDBIOMED = Framework("fedbiomed", oldest="6.4", below="7")

State = dict[str, Any]
"""The federation's run state under "trackhub", and the run state of each node under "nodes"."""


class Federation:
    """The rounds and nodes of one training. Thread-safe, since reports arrive in the researcher's server threads."""

    def __init__(self, tracking: Tracking, state: Mapping[str, Any]) -> None:
        self._tracking = tracking
        self._lock = threading.RLock()
        self._nodes: dict[str, Node] = {}
        self._in_round: list[Node] = []
        self._round: int | None = None
        self._counts_rounds = self._is_closed = False
        self._node_states: dict[str, Any] = dict(state.get("nodes", {}))
        self._is_resumed = self._knows_every_node = "nodes" in state
        self._last_whole_state: State | None = None
        self._plans: set[type] = set()

    @property
    def run(self) -> Run:
        assert self._tracking.run
        return self._tracking.run

    @property
    def rounds_begun(self) -> int:
        return 0 if self.run.epoch is None else self.run.epoch + 1

    def guard(self, *, lost: str) -> AbstractContextManager[None, bool]:
        return FEDBIOMED.guard(self._tracking, lost=lost)

    def log_source(self, plan: Any) -> None:
        """Log the code that the nodes run, once for each class of plan."""
        kind = type(plan)
        if kind in self._plans or not controls(self.run).records:
            return
        self._plans.add(kind)
        with self.guard(lost="the plan's source is not logged"), tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{kind.__name__}.py")
            path.write_text(plan.source(), encoding="utf-8")
            self.run.log_artifact(path)

    def node(self, key: str, name: str, *, config: Any = None, plugins: Sequence[object] = ()) -> Node:
        with self._lock:
            if key not in self._nodes:
                state = self._node_states.get(key)
                # Keep the saved name even if the node was renamed, since a resume under another name would fork its
                # run.
                name = state["run"]["name"] if state else name
                child = self.run.child(name, config=config, plugins=plugins, resume=state)
                if not state and self._knows_every_node and child.global_step:
                    # The saved state lacks this node, so all that it logged is from rounds that are now repeated.
                    controls(child).move_to(Clock(), rewind=True)
                # Pin the clock, so that a node's rounds continue from where its run stands and never start over.
                controls(child).move_to(controls(child).clock, rewind=False)
                controls(child).count_steps()
                if self._round is not None:
                    controls(child).rewind_now()  # `recall_validation()` must not see the rewound points.
                self._nodes[key] = Node(child)
                if self._is_resumed:
                    self._nodes[key].recall_validation()
                if self._last_whole_state:
                    self._last_whole_state["nodes"][key] = child.state_dict()
            return self._nodes[key]

    def join_round(self, node: Node) -> None:
        with self._lock:
            if self._round is not None and node not in self._in_round:
                self._in_round.append(node)
                node.begin_round(self._round)

    @FEDBIOMED.guarded
    def report(self, node: Node, report: Mapping[str, Any]) -> None:
        with self._lock:
            self.join_round(node)
            if report.get("train"):
                node.add_training(report)
            else:
                node.add_validation(report, is_final=self._counts_rounds and self._round is None)
                if node.has_partial_score:
                    self.run.warn(
                        "Fed-BioMed reports only every log_interval-th batch of a validation, so the scores "
                        "stand for a part of the validation data. Set log_interval=1, or test_batch_size=0."
                    )

    def receive(self, message: Mapping[str, Any]) -> None:
        """Log a node's message. This runs in the researcher's server, so an error becomes a warning."""
        with self._lock:
            if self._is_closed:
                return
            try:
                key, alias = message["node_id"], message["node_name"]
                # Add the end of the id, since names need not be unique and many nodes keep the default one.
                node = self.node(key, f"{alias}-{key[-6:]}", config={"node_id": key, "node_name": alias})
                self.report(node, message)
            except Exception as error:
                self.run.warn(f"A node's report is not logged ({describe(error)}).")

    def expect_rounds(self) -> None:
        self._counts_rounds = True
        self._knows_every_node |= not self.rounds_begun

    def begin_round(self, number: int) -> None:
        with self._lock:
            self.end_round()
            self._last_whole_state = self.state()
            self._round = number
            self.run.epoch_start(number)
            if self.run.global_step:
                self.run.step()  # The user's run counts steps, so an epoch alone would not advance it.

    @FEDBIOMED.guarded
    def end_round(self) -> None:
        with self._lock:
            if self._round is None:
                return
            nodes, self._in_round, self._round = self._in_round, [], None
            self._last_whole_state = None
            self.run.epoch_end(_mean_over(nodes) | {"nodes": len(nodes)})

    def state(self) -> State:
        with self._lock:
            nodes = {key: node.run.state_dict() for key, node in self._nodes.items()}
            return {"trackhub": self.run.state_dict(), "nodes": self._node_states | nodes}

    @property
    def is_in_round(self) -> bool:
        return self._round is not None

    def close(self, error: BaseException | None) -> State:
        """Finish the nodes' runs, and return the state to resume from. A round that failed is not part of it."""
        status = status_after(error)
        with self._lock:
            self._is_closed = True
            try:
                if status == "finished":
                    self.end_round()
                    if self._counts_rounds and (final := _mean_over(list(self._nodes.values()))):
                        self.run.log_summary(final)
                return self._last_whole_state or self.state()
            finally:
                for node in self._nodes.values():
                    node.run.finish(status)


def _mean_over(nodes: Sequence[Node]) -> dict[str, float]:
    mean = Mean()
    for node in nodes:
        for values, samples in node.end_round():
            mean.add(values, samples)
    return mean.values()
