"""A request to stop training, and agreeing on one among the ranks."""

from __future__ import annotations

from trackhub._run import ranks
from trackhub._run.logging.timeline import Timeline


class Stop:
    def __init__(self, timeline: Timeline, *, is_recorded: bool) -> None:
        self.reason: str | None = None
        self.awaits_agreement = False
        """Within an epoch, one rank must not stop alone: the others would wait for it for ever."""
        self._timeline = timeline
        self._is_recorded = is_recorded

    def request(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            if self._is_recorded:
                self._timeline.summarise({"stop_reason": reason})

    def agree(self) -> bool:
        """Whether any rank wants to stop. In a `torch.distributed` group, every rank must ask at the same point."""
        if ranks.in_process_group() and (reason := ranks.agree_on_stop(self.reason)) is not None:
            self.request(reason)
        return self.reason is not None
