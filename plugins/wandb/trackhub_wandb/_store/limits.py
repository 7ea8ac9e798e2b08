"""How long the plugin waits for W&B. A worker can afford to wait where a trainer cannot."""

import os

PATIENCE = 20.0
"""Seconds for the SDK to open a run, after which trackhub's own retrying takes over."""
LAG = 90.0
"""Seconds by which the server's answers may be behind what it was sent."""
REQUEST_TIMEOUT = 10.0


def in_worker() -> bool:
    return os.environ.get("TRACKHUB_WORKER") == "1"
