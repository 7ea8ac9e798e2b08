"""The DVCLive tracker for trackhub."""

from trackhub_dvclive._tracker import DVCLiveTracker

__all__ = ["DVCLiveTracker"]
