"""The suite's tests of delivery: backlogs, crashes, repeats, rewinds, and attempts that arrive out of order."""

import msgspec
import pytest

from trackhub._run.controls import controls
from trackhub.testing._harness import Harness
from trackhub.testing._steps import train, write_file

_LATE_ATTEMPT_HINT = (
    'An old attempt was synced after a newer one. Let the newer win, or declare the limit "no-attempt-order".'
)


class DeliveryTests:
    worker_kills: int

    def test_two_runs_at_once(self, _harness: Harness) -> None:
        with _harness.start(name="twin") as first, _harness.start(name="twin") as second:
            for step in range(2):
                first.step({"loss": step})
                second.step({"loss": step + 10})
        _harness.check(first)
        _harness.check(second)

    def test_a_backlog(self, _harness: Harness) -> None:
        """The rows arrive in batches, as they do in a worker."""
        _harness.faults.unreachable = True
        run = _harness.start()
        train(run, 1200)
        _harness.faults.unreachable = False
        run.finish()
        _harness.check(run)

    def test_reopening_mid_stream(self, _harness: Harness) -> None:
        """A new instance must carry on with the same run, from `run.state`."""
        with _harness.start() as run:
            train(run, 3)
            _harness.deliver(run)
            _harness.crash(run)
            train(run, 3)
        _harness.check(run)

    def test_redelivery(self, _harness: Harness) -> None:
        """Rows that were stored but not acknowledged come again."""
        with _harness.start() as run:
            train(run, 2)
            _harness.deliver(run)
            _harness.faults.acknowledgements_lost = True
            train(run, 3)
            _harness.crash(run)
            train(run, 2)
        _harness.check(run)

    def test_redelivery_from_the_start(self, _harness: Harness) -> None:
        """Everything comes again, and `run.state` is empty."""
        _harness.faults.acknowledgements_lost = True
        with _harness.start(config={"lr": 0.1}) as run:
            train(run, 3)
            _harness.crash(run)
            train(run, 2)
        _harness.check(run)

    def test_a_worker_is_killed_between_writes(self, _harness: Harness) -> None:
        """The first kill follows `on_flush`, and counts the writes. The others are spread over those writes."""
        with _harness.start_in_worker() as run:
            train(run, 2)
            _harness.deliver(run)
            writes = _harness.kill_worker(run, before_write=0)
            # A kill before the first write would show nothing.
            for write in _spread(range(2, writes + 1), self.worker_kills - 1):
                _harness.kill_worker(run, before_write=write)
        _harness.check(
            run,
            hint="The worker was killed between writes. Store the points and the bookmark or positions in one write.",
        )

    @pytest.mark.parametrize("journals", [".trackhub", "another-machine"])
    def test_rewind(self, _harness: Harness, journals: str) -> None:
        """A resume continues the same run, also without the old journal and so with an empty `run.state`."""
        run = _harness.start()
        train(run, 2)
        checkpoint = run.state_dict()
        train(run, 3)
        run.finish("killed")
        _harness.deliver(run)
        with _harness.start(id=run.id, resume=checkpoint, journals=journals) as run:
            run.step({"loss": 7.0})
            run.step({"loss": 8.0})
        _harness.check(run)

    def test_a_rewind_within_an_attempt_is_synced_again(self, _harness: Harness) -> None:
        """The out-of-date rows and the rewind come a second time, to a tracker that has the rows after them."""
        with _harness.start() as run:
            train(run, 2)
            checkpoint = controls(run).clock
            train(run, 3)
            _harness.deliver(run)
            controls(run).move_to(checkpoint, rewind=True)
            run.step({"loss": 7.0})
            run.step({"loss": 8.0})
        _harness.check(run)
        _harness.sync(run)
        _harness.check(
            run, hint="It was right until the run was sent again. Use on_batch, or Positions with Attempts."
        )

    def test_an_old_attempt_is_synced_late(self, _harness: Harness) -> None:
        """The tracker gets a resume from another machine first, and then the attempt that was resumed."""
        old = _harness.start(tracked=False, config={"lr": 0.1, "seed": 1})
        train(old, 2)
        checkpoint = old.state_dict()
        train(old, 1)
        old.log_summary({"acc": 0.1, "verdict": "old"})
        old.log_checkpoint(write_file("last.pt", "old weights"), score=2, mode="min", name="net")
        old.finish("failed")
        with _harness.start(
            id=old.id, resume=checkpoint, journals="another-machine", config={"lr": 0.2}
        ) as run:
            run.step({"loss": 7.0})
            run.log_summary({"acc": 0.9, "verdict": "new"})
            run.log_checkpoint(write_file("last.pt", "new weights"), score=1, mode="min", name="net")
        _harness.deliver(run)
        _harness.sync(old)
        back = _harness.read_back(run)
        if "no-attempt-order" in back.limits:
            _harness.check(run, back=msgspec.structs.replace(back, limits=back.limits | {"no-rewind"}))
        else:
            _harness.check(
                run, "series", "status", "params", "summary", "artifacts", back=back, hint=_LATE_ATTEMPT_HINT
            )


def _spread(numbers: range, most: int) -> list[int]:
    """Return up to `most` of the numbers, evenly spaced."""
    count = min(len(numbers), most)
    return [numbers[(2 * index + 1) * len(numbers) // (2 * count)] for index in range(count)]
