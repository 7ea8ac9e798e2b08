"""The tests that every tracker plugin should pass."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pytest

from trackhub._base.public import public
from trackhub.testing._delivery_tests import DeliveryTests
from trackhub.testing._file_tests import FileTests
from trackhub.testing._harness import Harness, fail
from trackhub.testing._unchecked import UncheckedReport
from trackhub.testing._value_tests import ValueTests


@public("trackhub.testing")
class TrackerConformance(FileTests, DeliveryTests, ValueTests):
    """Subclass it under a name that begins with `Test`, and set `tracker`.

    Each test logs a run in a folder of its own, and compares `on_read_back` with what was logged.
    """

    tracker: ClassVar[type | str]
    """The tracker's class, installed or not, or the name of its entry point."""

    worker_kills: int = 8
    """How often at most the suite kills the tracker's worker. Each kill costs one more import of the SDK."""

    @pytest.fixture
    def tracker_options(self) -> dict[str, Any]:
        """Override this fixture to give the tracker options."""
        return {}

    @pytest.fixture
    def _harness(
        self,
        tracker_options: dict[str, Any],
        tmp_path: Path,
        monkeypatch: pytest.MonkeyPatch,
        pytestconfig: pytest.Config,
    ) -> Iterator[Harness]:
        if not isinstance(getattr(self, "tracker", None), (type, str)):
            fail(f"Set {type(self).__name__}.tracker to your tracker's class.")
        harness = Harness(self.tracker, tracker_options, tmp_path, monkeypatch)
        yield harness
        harness.close()
        report = UncheckedReport.of(pytestconfig)
        report.unchecked[harness.name] |= harness.unchecked
        report.limits[harness.name] |= harness.limits
