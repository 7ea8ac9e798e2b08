"""The reader of event files, on truncated and altered bytes."""

from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from trackhub_tensorboard._format import records as _source_records
from trackhub_tensorboard._format.events import Decoder
from trackhub_tensorboard._format.file import EventFile
from trackhub_tensorboard._format.framing import framed
from trackhub_tensorboard._format.records import Reader

from trackhub.sources import Damage, Values

quick = settings(
    max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
[_FILE] = (Path(__file__).parents[3] / "tests/fixtures/imports/tensorflow-2").iterdir()
READER = Reader()
EVENTS = [event for event, _, _ in READER.events(_FILE)]
DATA = framed(EVENTS)
ENDS = list(accumulate(len(framed([event])) for event in EVENTS))


def read(data):
    Path("events").write_bytes(data)
    records = [record for _, record in READER.records(Path("events"))]
    found = [each if isinstance(each, Damage) else READER.parse(each, "events") for each in records]
    return [each for each in found if isinstance(each, Event)], [
        each for each in found if isinstance(each, Damage)
    ]


@quick
@given(st.integers(0, len(DATA)), st.sampled_from([40, 300, 1 << 16]))
def test_a_cut_file_gives_its_whole_events(monkeypatch, size, chunk):
    monkeypatch.setattr(_source_records, "_CHUNK", chunk)
    events, damage = read(DATA[:size])
    assert events == [event for event, end in zip(EVENTS, ENDS, strict=True) if end <= size]
    assert len(damage) == (size not in ENDS)


@quick
@given(
    st.dictionaries(st.integers(0, len(DATA) - 1), st.integers(1, 255), min_size=1, max_size=3), st.booleans()
)
def test_altered_bytes_cost_just_their_events(monkeypatch, changes, small_chunks):
    monkeypatch.setattr(_source_records, "_CHUNK", 40 if small_chunks else 1 << 16)
    events, damage = read(bytes(byte ^ changes.get(at, 0) for at, byte in enumerate(DATA)))
    spans = zip(EVENTS, [0, *ENDS], ENDS, strict=False)
    assert damage and events == [
        each for each, start, end in spans if not any(start <= at < end for at in changes)
    ]


@quick
@given(st.sampled_from(EVENTS), st.data())
def test_an_altered_event_with_a_good_checksum_raises_nothing(event, data):
    body = bytearray(event.SerializeToString())
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    altered = SimpleNamespace(SerializeToString=lambda: bytes(body))
    events, damage = read(framed([altered, EVENTS[2]]))
    items = [item for each in events for item in Decoder("here").decode(each)]
    assert len(events) + len(damage) == 2 and items[-1] == Values(1, EVENTS[2].wall_time, {"loss": 0.5})


@quick
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "", "\x15\x10*", "é" * 100]),
            st.sampled_from([0, 1, 300]) | st.integers(-(2**63), 2**63 - 1),
            st.floats(),
            st.floats(width=32),
        ),
        min_size=1,
    ),
    st.data(),
)
def test_the_shortcut_for_scalars_agrees_with_protobuf(rows, data):
    records = [
        Event(
            step=step, wall_time=time, summary={"value": [{"tag": tag, "simple_value": value}]}
        ).SerializeToString()
        for tag, step, time, value in rows
    ]
    altered = bytearray(records[0])
    altered[data.draw(st.integers(0, len(altered) - 1))] = data.draw(st.integers(0, 255))
    records += [bytes(altered), *records, bytes(altered)]
    events, _ = read(framed(SimpleNamespace(SerializeToString=lambda each=each: each) for each in records))
    expected = [
        item for event in events for item in Decoder("here").decode(event) if isinstance(item, Values)
    ]
    assert repr(
        [item for item in EventFile(Path("events"), READER).items() if isinstance(item, Values)]
    ) == repr(expected)


def test_sizes_past_the_limits_are_refused(monkeypatch):
    event = Event()
    value = event.summary.value.add(tag="weights", tensor={"dtype": "DT_FLOAT", "float_val": [1.0]})
    value.metadata.plugin_data.plugin_name = "histograms"
    value.tensor.tensor_shape.dim.add(size=3 * 10**12)
    [damage] = Decoder("here").decode(event)
    assert "more than 1,000,000 items" in damage.message
    monkeypatch.setattr(_source_records, "MOST_BYTES", 20)
    events, damage = read(framed([event, Event(step=1)]))
    assert events == [Event(step=1)] and "has an event of more than" in damage[0].message
