"""Tables given by name, as programs write them and as spreadsheets save them."""

import json
import os
from pathlib import Path

import pytest
from cli_support import cli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from importing import all_series, identity, imported, report, times

from trackhub._importing import cells, tables
from trackhub._importing.sheets import Unreadable
from trackhub.sources import Damage, Values, read_yaml

quick = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
CLEAN = "step,loss,tokens\n1,2.302,1024\n2,0.5,\n3,-1e-05,1003072\n"
SERIES = {"loss": [(1, 2.302), (2, 0.5), (3, -1e-05)], "tokens": [(1, 1024), (3, 1003072)]}
LINES = '{"step": 1, "loss": 2.302}\n{"step": 2, "loss": 0.5}\n{"step": 3, "loss": 0.25}\n'


def saved(content, name="log.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_a_file_that_has_been_through_a_spreadsheet_is_the_same_run():
    [clean] = imported(saved(CLEAN))
    assert all_series(clean) == SERIES
    for content in (
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1003072", "1.003.072"),
        "Results, 2024;;;\n;;;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", ";\n;;;\n"),
        "Exported,2024\nMy results,,\n\n" + CLEAN.replace("1024", '"1,024"'),
        CLEAN.replace("0.5", "50%"),
        CLEAN.replace("2.302", '"2,302"').replace("0.5", '"0,5"').replace("-1e-05", '"\u22121,00E-05"'),
        CLEAN.upper(),
        CLEAN.title().replace(",", " , "),
        CLEAN.replace("2,0.5,", "step,loss,tokens\n2.0,0.5,#N/A"),
    ):
        [run] = report(saved(content))["runs"]
        assert (run["id"], run["outcome"]) == (clean.id, "unchanged"), content


@pytest.mark.parametrize(
    ("content", "cause", "kept"),
    [
        ("step;loss\n1;2,302\n", "'2,302' in line 2 may have a decimal mark or a mark for thousands", 0),
        ("step;loss\n1;2.302\n", "'2.302' in line 2 may have", 0),
        ("step;a;b;c\n1;0.5;0,5;1.234\n", "'1.234' in line 2 may have", 0),
        (CLEAN.encode("utf-16"), "not UTF-8", 0),
        ("", "it is empty", 0),
        ("1,2\n3,4\n", "no row of column names", 0),
        ("step,a,a\n1,2,3\n", "two columns are called 'a'", 0),
        ("step," + "x" * 1_000_000, "a line of more than 1,000,000", 0),
        ("step,loss\n1,0,5\n2,1\n", "line 2: it has 3 cells under 2 names", 1),
        ("step,loss\n1,#DIV/0!\n2,1\n", "line 2: '#DIV/0!' under 'loss' is not a number", 1),
        ("step,loss\n1,2\nTotal,2\n", "line 3: 'Total' under 'step'", 1),
        ("epoch,loss\n0.5,2\n1,1\n", "the epoch 0.5 is not a whole number", 1),
        ("step,a,b\n1,2,3\n2,0.1", "line 3: it is cut short", 2),
        ('step,a,note\n1,2,ok\n2,3,"oops\n3,4,ok\n', "line 3: a quote that opens here", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(content, cause, kept):
    outcome = cli("import", saved(content), "--json")
    assert outcome.status == 1 and sum(run["added"].get("scalars", 0) for run in outcome.json["runs"]) == kept
    assert cause in outcome.out and "log.csv" in outcome.out


def test_the_step_and_the_times():
    content = "Epoch,it,PSNR\n0,10,20.5\n1,20,21\n"
    os.utime(saved(content), (0, 1_500_000_000))
    [run] = imported("log.csv")
    assert all_series(run) == {"it": [(0, 10), (1, 20)], "PSNR": [(0, 20.5), (1, 21)]}
    assert times(run, "it") == [1_500_000_000] * 2 and "file's own time" in cli("show", run.id).out
    assert imported("log.csv", "--step", "IT")[0].series("epoch") == [(10, 0), (20, 1)]
    assert "Did you mean 'it'?" in cli("import", "log.csv", "--step", "itt").err
    [run] = imported(saved("timestamp\tloss\n1600000000500\t3\n1600000001000\t2\n", "log.tsv"))
    assert (all_series(run), times(run, "loss")) == ({"loss": [(1, 3), (2, 2)]}, [1600000000.5, 1600000001])
    assert "imported_times" not in identity(run).environment
    assert not report(".", status=2)["runs"]


def test_json_lines():
    lines = '{"Step": 1, "val": {"acc": NaN}, "time": "2020-09-13T12:26:40Z", "word": "a", "none": null}\n\n'
    found = report(saved(lines + "[" * 100_000 + '\n{"Step": 2, "loss": 1}\n{"St', "log.jsonl"), status=1)
    [line] = found["runs"]
    assert [message.split(", ")[1][:30] for message in line["damage"]] == [
        "line 3: it is nested too deepl",
        "line 5: it is not JSON (Unterm",
    ]
    [run] = imported("log.jsonl", status=1)
    assert set(run.series_names) == {"val/acc", "loss"} and times(run, "val/acc") == [1_600_000_000]
    assert found["left_out"] == {"values that are not numbers": 1}


@quick
@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:,.4f}", "{:.3E}"]))
def test_a_number_reads_the_same_with_either_mark(value, style):
    text = style.format(value)
    expected = float(text.replace(",", ""))
    assert cells.number(text, ".") == expected
    assert cells.number(text.translate({44: 46, 46: 44}), ",") == expected


def read(data, name):
    try:
        return [item for run in tables.find(Path(saved(data, name)), None) for item in run.read()]
    except Unreadable as error:
        return [Damage(str(error))]


@quick
@given(st.sampled_from([(CLEAN, "log.csv"), (LINES, "log.jsonl")]), st.data())
def test_a_cut_or_altered_line_costs_no_other(sample, data):
    content, name = sample[0].encode(), sample[1]
    rows = [(item.step, item.values) for item in read(content, name)]
    at = data.draw(st.integers(0, len(content) - 1))
    has_header = name.endswith("csv")
    line = content.count(b"\n", 0, at) - has_header
    cut = [(item.step, item.values) for item in read(content[:at], name) if isinstance(item, Values)]
    assert line < 0 or cut[:line] == rows[:line]
    items = read(content[:at] + data.draw(st.binary(min_size=1, max_size=1)) + content[at + 1 :], name)
    altered = [(item.step, item.values) for item in items if isinstance(item, Values)]
    untouched = rows[:line] + rows[line + 1 :]
    assert (
        line < 0
        or all(row in altered for row in untouched)
        or any(isinstance(item, Damage) for item in items)
    )


@quick
@given(st.data())
def test_altered_yaml_is_read_or_refused(data):
    content = b"a: &x [1, 2.5, !!python/name:os.system '']\nb: {<<: {c: *x}, d: !!int 7, e: !!bool no}\n"
    at = data.draw(st.integers(0, len(content)))
    rest = data.draw(st.sampled_from([b"", content[at + 1 :]]))
    path = Path(saved(content[:at] + data.draw(st.binary(max_size=1)) + rest, "a.yaml"))
    try:
        json.dumps(read_yaml(path))
    except ValueError as error:
        assert str(error).startswith("a.yaml cannot be read")


def test_yaml_past_the_limits_is_refused():
    doubling = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for content, cause in (
        (doubling, "200,000 values"),
        ("[" * 60 + "]" * 60, "50 deep"),
        ("[" * 100_000, "nest"),
        ("#" * 5_000_001, "5 MB"),
    ):
        with pytest.raises(ValueError, match=cause):
            read_yaml(Path(saved(content, "a.yaml")))
