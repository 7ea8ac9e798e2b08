"""Ray Train: one run per job. Ray Tune: a run for the experiment, and a child run for each trial.

Runs are opened in the driver, which sees how a job ends, outlives the workers, and runs in the user's folder.
"""

from __future__ import annotations

from trackhub.integrations._shared.imports import needs

with needs(__name__, "ray", '"ray[train,tune]"'):
    from trackhub.integrations.ray._train import TrackhubTracker
    from trackhub.integrations.ray._tune import TrackhubCallback
    from trackhub.integrations.ray._workers import report_step, stop_requested

__all__ = ["TrackhubCallback", "TrackhubTracker", "report_step", "stop_requested"]
