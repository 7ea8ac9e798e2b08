"""A tracker that never holds everything at once."""

from scripts import install

import trackhub
from trackhub._delivery.cursor import Cursor


def test_an_earlier_point_is_acknowledged(site):
    install(site, "behind", {"behind": "probe:AlwaysBehind"})
    with trackhub.start(trackers={"behind": {"inline": True}}, timeout=0.1) as run:
        cursor = run.dir / "trackers/behind/cursor.json"
        run.step({"loss": 1})
        first = Cursor.decode(cursor.read_bytes()).seen
        run.step({"loss": 2})
        second = Cursor.decode(cursor.read_bytes()).seen
        tracker = run.native("behind")
        assert not any(tracker.awaited)
        assert run.wait(60)["behind"].state == "delivered"
        assert tracker.awaited[-1]
        assert first < second < Cursor.decode(cursor.read_bytes()).seen
