"""`trackhub runs --group-by`."""

import csv
import io
import math

import pytest
from cli_support import cli, start


def record(id, config, **scores):
    with start(id, config=config) as run:
        run.step(scores)


@pytest.fixture
def sweep():
    for seed, loss in enumerate([1.0, 2.0, 3.0]):
        record(f"a{seed}", {"opt": {"lr": 0.1}, "net": "=big", "seed": seed}, loss=loss, acc=0.5)
    record("b0", {"opt": {"lr": 0.02}, "net": "small", "seed": 0}, loss=5.0, acc=0.25)
    record("b1", {"opt": {"lr": 0.02}, "net": "=big", "seed": 1}, loss=7.0)


def groups(*arguments):
    return cli("runs", "--json", *arguments).json


def test_a_row_has_the_count_the_mean_and_the_deviation(sweep):
    outcome = cli("runs", "--group-by", "opt/lr")
    assert outcome.lines == ["opt/lr RUNS loss acc", "0.02 2 6.0 ± 1.4 0.25 (n=1)", "0.1 3 2.0 ± 1.0 0.5 ± 0"]
    assert "differ in net, seed" in outcome.err
    assert "6.0 +- 1.4" in cli("runs", "--group-by", "opt/lr", encoding="ascii").out


def test_several_params_and_filters(sweep):
    found = groups("--group-by", "opt/lr", "--group-by", "net", "--where", "seed < 2")
    assert [group["runs"] for group in found] == [["b1"], ["b0"], ["a1", "a0"]]
    assert found[2]["params"] == {"opt/lr": 0.1, "net": "=big"}
    assert found[2]["metrics"]["loss"] == {"count": 2, "mean": 1.5, "std": math.sqrt(0.5)}
    assert found[0]["metrics"]["acc"] == {"count": 0, "mean": None, "std": None}


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ([], 0.02),
        (["--reverse"], 0.1),
        (["--sort", "loss"], 0.1),
        (["--sort", "max:loss"], 0.02),
        (["--sort", "opt/lr", "--reverse"], 0.1),
    ],
)
def test_the_order(sweep, options, first):
    assert groups("--group-by", "opt/lr", *options)[0]["params"] == {"opt/lr": first}


def test_the_formats(sweep):
    options = ("runs", "--group-by", "net", "--metric", "loss", "--format")
    assert list(csv.reader(io.StringIO(cli(*options, "csv").out))) == [
        ["net", "runs", "loss count", "loss mean", "loss std"],
        ["'=big", "4", "4", "3.25", str(math.sqrt(20.75 / 3))],
        ["small", "1", "1", "5.0", ""],
    ]
    assert cli(*options, "markdown").lines[2:] == ["| =big | 4 | 3.2 ± 2.6 |", "| small | 1 | 5 |"]


def test_which_values_are_one():
    for id, value in zip(
        "abcdefghi", [1, 1.0, "1", True, "3.1", "3.10", math.nan, math.nan, [1]], strict=True
    ):
        record(id, {"p": value}, loss=1)
    record("j", {}, loss=1)
    found = ["".join(sorted(group["runs"])) for group in groups("--group-by", "p")]
    assert found == ["abc", "e", "f", "gh", "i", "d", "j"]


def test_a_run_that_diverged_or_failed_is_not_hidden():
    record("a", {"lr": 1}, loss=1.0)
    with pytest.raises(ZeroDivisionError), start("b", config={"lr": 1}) as run:
        run.step({"loss": math.nan})
        raise ZeroDivisionError
    outcome = cli("runs", "--group-by", "lr")
    assert outcome.lines[1] == "1 2 nan ± nan"
    assert "have not finished (1 of 2)" in outcome.err


def test_the_largest_floats_do_not_overflow():
    record("a", {"lr": 1}, loss=1.79e308)
    record("b", {"lr": 1}, loss=-1.79e308)
    assert cli("runs", "--group-by", "lr").lines[1] == "1 2 0 ± inf"


def test_refusals(sweep):
    assert cli("runs", "--group-by", "opt/l").is_refusal("Did you mean 'opt/lr'?")
    assert cli("runs", "--group-by", "net", "--sort", "seed").is_refusal("no single value of 'seed'")
    assert cli("runs", "--group-by", "net", "--param", "seed").is_refusal("either --param or --group-by")
    assert cli("runs", "--group-by", "net", "--tag", "none").out.startswith("There are no such runs")
