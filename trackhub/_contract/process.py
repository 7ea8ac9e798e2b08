"""Whose process a tracker runs in."""

import os

from trackhub._base.public import public


@public("trackhub.plugin")
def in_worker() -> bool:
    """Tell whether this process is trackhub's own, so that a tracker may change an SDK's process-wide settings.

    It is false in the training process, where an inline tracker shares the SDK with the user's code.
    """
    return os.environ.get("TRACKHUB_WORKER") == "1"
