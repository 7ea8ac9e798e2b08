"""`Positions` and `Attempts`, with their notes saved as JSON between instances."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from trackhub import Text
from trackhub.plugin import Artifact, Attempts, Media, Positions, RecordId, Row


def row(position, source="s"):
    return Row(id=RecordId(source, position), step=1, epoch=None, time=1, values={})


def media(position, name):
    return Media(id=RecordId("s", position), step=1, epoch=None, time=1, name=name, value=Text(""))


def artifact(position, time=1):
    return Artifact(id=RecordId("s", position), step=1, time=time, name="a", type="file", path=Path())


def attempt(started, saved):
    return Attempts(SimpleNamespace(started=started), saved)


def test_each_kind_of_record_is_new_once_in_the_order_that_it_may_arrive():
    records = [row(0), row(90), row(5, "t"), media(80, "a"), media(20, "b"), artifact(70), artifact(10)]
    records.append(row(0, str(artifact(70).id)))
    saved = {}
    positions = Positions(saved)
    assert not any(map(positions.holds, records)) and not saved
    assert all(map(positions.add, records))

    positions = Positions(json.loads(json.dumps(saved)))
    assert all(map(positions.holds, records)) and not any(map(positions.add, records))
    assert positions.holds(RecordId("s", 90)) and not positions.holds(media(30, "a"))
    assert all(map(positions.add, [row(91), media(30, "b"), artifact(40)]))


def test_the_notes_keep_their_format():
    saved = {}
    for record in (row(1), row(2), media(3, "a b"), artifact(4)):
        Positions(saved).add(record)
    assert saved == {"s": 2, "s@3": 3, "s@4": 4}
    saved = {}
    attempt(100, saved).rewind(7, 101)
    assert saved == {"attempt": 100, "rewinds": [[100, 101, 7]]}


def test_a_late_attempt_overwrites_nothing():
    saved = {}
    new, old = attempt(200, saved), attempt(100, saved)
    assert (new.is_late, old.is_late, attempt(200, saved).is_late) == (False, True, False)
    stored, given = {"a": {"b": 1}}, {"a": {"b": 2, "c": 3}}
    assert new.merge(stored, given) == given
    assert old.merge(stored, given) == {"a": {"b": 1, "c": 3}}
    attempt(300, saved)
    assert new.is_late


def test_a_rewind_acts_once_and_on_older_attempts_only():
    saved = {}
    assert attempt(200, saved).rewind(5, 201) == sys.float_info.max
    saved = json.loads(json.dumps(saved))
    new, old = attempt(200, saved), attempt(100, saved)
    assert new.rewind(5, 201) is None
    assert (old.is_rewound(5), old.is_rewound(6), new.is_rewound(6)) == (False, True, False)
    assert (old.rewind(2, 101), old.rewind(2, 101)) == (101, None)
    assert not old.is_rewound(3) and not new.is_rewound(3)
