"""`trackhub report`: its numbers, and the page in a real browser."""

import base64
import json
import math
import re
import runpy
from pathlib import Path

import duckdb
import numpy as np
import pytest
from browser import chromium, open_report, traces
from cli_support import cli, start
from hypothesis import given, settings
from hypothesis import strategies as st

import trackhub
from trackhub._reading.curves import Line

EXAMPLES = Path(__file__).parents[2] / "examples"


def record(id, rows, *, axis=None, **config):
    with start(id, config=config) as run:
        if axis:
            run.define_axis("loss", axis)
        for row in rows:
            run.step(row if isinstance(row, dict) else {"loss": row})


def reported(*arguments):
    outcome = cli("report", *arguments, "--out", "report.html")
    assert outcome.status == 0, outcome.err
    text = Path("report.html").read_text(encoding="utf-8")
    Path("report.html").unlink()
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])
    return data | {"charts": {chart["name"]: chart for chart in data["charts"]}}


def numbers(packed):
    return {name: np.frombuffer(base64.b64decode(text), "<f8").tolist() for name, text in packed.items()}


def test_a_band_has_the_runs_that_reach_each_step():
    record("a", [1, 2, 3], lr=1)
    record("b", [3, 6], lr=1)
    record("c", [{"other": 1}], lr=2)
    bands = reported("--group-by", "lr")["charts"]["loss"]["bands"]
    assert list(bands) == ["0"]
    band = numbers(bands["0"])
    assert band["mean"] == [2, 4, 3]
    assert band["runs"] == [2, 2, 1]
    assert band["std"] == pytest.approx([math.sqrt(2), math.sqrt(8), math.nan], nan_ok=True)


def test_curves_and_bands_are_drawn_against_their_axis():
    record("a", [{"loss": 9}, {"loss": 1, "tokens": 10}, 2, {"loss": 3, "tokens": 30}], axis="tokens", lr=1)
    record("b", [{"loss": 3, "tokens": 10}, {"loss": 7, "tokens": 30}], axis="tokens", lr=1)
    chart = reported("a", "b", "--group-by", "lr")["charts"]["loss"]
    assert chart["axis"] == "tokens"
    assert numbers(chart["lines"]["0"]) == {"x": [10, 20, 30], "y": [1, 2, 3]}
    assert "1 point" in chart["remark"]
    assert numbers(chart["bands"]["0"])["mean"] == [2, 3.5, 5]
    assert numbers(reported("a", "--x", "step")["charts"]["loss"]["lines"]["0"])["x"] == [1, 2, 3, 4]


def test_a_run_without_the_axis_is_named():
    record("a", [{"loss": 1, "tokens": 10}])
    record("b", [1])
    data = reported("a", "b", "--x", "tokens")
    assert list(data["charts"]["loss"]["lines"]) == ["0"]
    assert "has no series 'tokens'" in data["remarks"][0]


def test_a_long_curve_keeps_its_spikes_and_its_band_does_not_jitter(monkeypatch):
    monkeypatch.setattr("trackhub._cli._report.charts._POINTS_IN_ALL", 200)
    values = [step % 2 for step in range(2002)]
    record("a", values, lr=1)
    values[777], values[1234] = 1e9, -1e-9 - 5
    record("b", values, lr=2)
    chart = reported("b", "a", "--group-by", "lr")["charts"]["loss"]
    line = numbers(chart["lines"]["0"])
    assert len(line["x"]) <= 50
    assert {(778, 1e9), (1235, -1e-9 - 5)} <= set(zip(line["x"], line["y"], strict=True))
    assert numbers(chart["bands"]["0"])["mean"][1:-1] == pytest.approx([0.5] * 31, abs=0.01)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(), min_size=1, max_size=60), st.integers(4, 20))
def test_thinning_keeps_the_ends_and_the_finite_extremes(values, most):
    line = Line(np.arange(len(values), dtype=float), np.array(values)).thinned(most)
    finite = sorted(filter(math.isfinite, values))
    assert len(line.x) <= most
    assert {0, len(values) - 1} <= set(line.x)
    assert {*finite[:1], *finite[-1:]} <= set(line.y)


def test_the_tables_have_what_differs_and_the_rest_stands_once():
    record("a", [{"loss": 1, "acc": 0.5}], lr=1, net="big")
    record("b", [{"loss": 2, "acc": 0.7}], lr=2, net="big")
    data = reported("--sort", "loss", "--curve", "a*")
    table = {column["title"]: column["texts"] for column in data["runTable"]}
    assert list(table) == ["Name", "Status", "lr", "loss", "acc", "Step", "Started", "ID"]
    assert table["ID"] == ["a", "b"]
    assert data["sharedParams"] == [["net", "big"]]
    assert list(data["charts"]) == ["acc"]


def test_a_chart_counts_what_it_cannot_draw():
    record("a", [1, math.nan, math.inf])
    assert reported()["charts"]["loss"]["remark"] == "Not drawn: 2 points at NaN or infinity."


def test_runs_of_one_name_are_told_apart():
    for id in "ab":
        start(id, name="twin").finish()
    assert [run["name"] for run in reported("a", "b")["runs"]] == ["twin (a)", "twin (b)"]


def test_unknown_names_are_refused():
    record("a", [1], lr=1)
    for option, words in {
        "--x": "to draw against",
        "--curve": "no series",
        "--group-by": "has a param",
    }.items():
        assert cli("report", option, "tokens", "--out", "report.html").is_refusal(words)
    assert not Path("report.html").exists()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.mark.slow
def test_the_example_from_the_sweep_to_the_browser(browser, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "seeds.py"), run_name="__main__")
    table, *others = (cli(*words.split()) for words in re.findall(r"trackhub (.*--.*)", example["__doc__"]))
    assert [each.status for each in others] == [0, 0]
    assert [line.split()[2] for line in table.lines[1:]] == ["3"] * 12
    lr, batch_size, *_ = table.lines[1].split()
    seeds = [run.id for run in trackhub.runs(where=[f"lr = {lr}", f"batch_size = {batch_size}"])]
    query = "select avg(value), stddev(value) from 'sweep.parquet' where name = 'val/loss' and step = 200 and run in ?"
    [(mean, std)] = duckdb.execute(query, [seeds]).fetchall()

    page, faults = open_report(browser, "sweep.html")
    assert page.locator("#runs tbody tr").count() == 36
    page.wait_for_function("document.querySelectorAll('.plot.js-plotly-plot').length === 4")
    assert len(traces(page, "val/loss")) == 24
    assert (
        page.locator("figure", has_text="train/loss").locator("figcaption").inner_text().strip() == "samples"
    )

    page.click("#none")
    page.get_by_label(f"lr={lr}, batch_size={batch_size}").check()
    band, line = traces(page, "val/loss")
    assert line["y"][-1] == pytest.approx(mean)
    assert [y for x, y in zip(band["x"], band["y"], strict=True) if x == 200] == pytest.approx(
        [mean + std, mean - std]
    )
    page.get_by_label("Draw each run too").check()
    assert len(traces(page, "val/loss")) == 5

    plot = page.locator(".plot").first
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 150, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 200, steps=2)
    page.mouse.up()
    page.wait_for_function("document.querySelector('.plot').layout.xaxis.autorange === false")
    zoomed = plot.evaluate("plot => plot.layout.xaxis.range")
    assert zoomed[1] - zoomed[0] < 100
    page.click("#all")
    assert plot.evaluate("plot => plot.layout.xaxis.range") == zoomed

    page.locator("#groups th", has_text="lr").click()
    assert page.locator("#groups tbody td:nth-child(2)").first.inner_text() == "0.01"
    assert faults == []


@pytest.mark.slow
def test_the_users_words_stay_text(browser):
    words = "</script><!--<img src=x onerror=alert(1)><a href='#x'>$data %{x} &amp;</a>"
    with start(name=words, config={words: words}, tags=["<b>tag</b>"]) as run:
        run.step({words: 1.0})
    cli("edit", "one", "--note", words)
    cli("report", "--group-by", words, "--title", words, "--out", "report.html")

    page, faults = open_report(browser, "report.html")
    dot = page.locator(".point").first.bounding_box()
    page.mouse.move(dot["x"] + 3, dot["y"] + 3)
    page.wait_for_selector("#tooltip")
    for selector in (
        "h1",
        "h3",
        "#legend",
        "#tooltip",
        "td.name",
        "td.note",
        "#groups th.text",
        "#groups td.text",
    ):
        assert words in page.locator(selector).text_content(), selector
    assert page.locator("img, b, a[href]").count() == 0
    assert faults == []
