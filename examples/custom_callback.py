"""A callback that logs a smoothed loss and stops a run that diverges. Its average survives a resume."""

from collections.abc import Mapping

import trackhub


class DivergenceGuard:
    def __init__(self, metric: str, *, factor: float = 3.0) -> None:
        self._metric = metric
        self._factor = factor

    @trackhub.hookimpl
    def on_train_batch_end(self, run: trackhub.Run, step: int, metrics: Mapping[str, float]) -> None:
        if (value := metrics.get(self._metric)) is None:
            return
        # Keep the average in `run.state`, not on `self`, so that it is saved in `state_dict()` and reset in a new run.
        average = run.state.get("average", value)
        if not value <= self._factor * average:
            run.request_stop(f"{self._metric} jumped to {value:.3g} at step {step}")
            return
        run.state["average"] = 0.9 * average + 0.1 * value
        run.log({f"{self._metric}/smoothed": run.state["average"]})


def main() -> None:
    with trackhub.start("custom-callback", trackers=[], plugins=[DivergenceGuard("loss")]) as run:
        # Gradient descent on the square of a weight, with a learning rate that grows until it is too high.
        weight = 1.0
        while run.global_step < 1000 and not run.stop_requested:
            learning_rate = 0.001 if run.global_step < 50 else 1.5
            weight -= learning_rate * 2 * weight
            run.step({"loss": weight**2})
    print(f"Stopped at step {run.global_step}.")


if __name__ == "__main__":
    main()
