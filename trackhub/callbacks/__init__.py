"""Plugins that watch or steer training. Pass them to `trackhub.start(plugins=[...])`."""

from trackhub.callbacks._early_stopping import EarlyStopping
from trackhub.callbacks._limit import Limit
from trackhub.callbacks._nan_guard import NanGuard
from trackhub.callbacks._progress_bar import ProgressBar
from trackhub.callbacks._system_metrics import SystemMetrics

__all__ = ["EarlyStopping", "Limit", "NanGuard", "ProgressBar", "SystemMetrics"]
