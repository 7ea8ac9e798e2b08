"""For testing plugins: a recorder of hook calls, and a pytest suite for trackers."""

from typing import TYPE_CHECKING, Any

from trackhub.testing._recorder import Call, Recorder

if TYPE_CHECKING:
    from trackhub.testing._conformance import TrackerConformance

__all__ = ["Call", "Recorder", "TrackerConformance"]


def __getattr__(name: str) -> Any:
    # Imported late, since only the suite needs pytest.
    if name == "TrackerConformance":
        from trackhub.testing._conformance import TrackerConformance

        return TrackerConformance
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
