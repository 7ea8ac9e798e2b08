"""The trackio tracker for trackhub."""

from trackhub_trackio._tracker import TrackioTracker

__all__ = ["TrackioTracker"]
