"""A probe whose worker never finds a spare core, and would rest for ever."""

import math
import os

from probe import Probe

import trackhub
from trackhub._workers import cores, pacing, worker


class Crowded(Probe):
    def __init__(self, *, out="probe"):
        super().__init__(out=out)
        cores.Cores.are_taken = lambda self: True
        pacing.BATCH_EVERY_SECONDS = worker._QUIET_SECONDS = math.inf


class CrowdedAndLate(Crowded):
    """Its SDK stores in the background, and is done once the file `stored` exists."""

    @trackhub.hookimpl
    def on_flush(self, run):
        super().on_flush(run)
        return os.path.exists("stored")
