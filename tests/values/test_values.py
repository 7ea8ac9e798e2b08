import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from trackhub._values.confusion import ConfusionMatrix
from trackhub._values.curve import Curve
from trackhub._values.histogram import Histogram
from trackhub._values.table import Table
from trackhub._values.text import Text

FORMS = [np.ndarray.tolist, np.asarray, torch.tensor, pd.Series]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_array_libraries_are_imported_only_once_a_value_needs_them():
    script = """
import sys
from trackhub import ConfusionMatrix, Curve, Histogram, Table, Text
from trackhub._values.codec import decode, encode
assert not {"numpy", "PIL", "pandas", "torch", "matplotlib"} & set(sys.modules)
values = [Text("a"), Table([[1]]), Curve([1], [2]), Curve.pr([0, 1], [0, 1]), Curve.roc([0, 1], [0, 1]),
          Histogram([1, 2]), Histogram.from_counts([1], [0, 1]), ConfusionMatrix([0], [1]),
          ConfusionMatrix.from_counts([[1]])]
assert [decode(encode(value)) for value in values] == values
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_input_is_copied_at_once():
    array, rows = np.array([[1.0, 2.0], [3.0, 4.0]]), [[1, 2], [3, 4]]
    table, matrix, curve = Table(rows), ConfusionMatrix.from_counts(rows), Curve(array[0], array[1])
    array[:] = rows[0][0] = 0
    assert table.rows == matrix.counts == [curve.x, curve.y] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("form", FORMS)
def test_histogram_agrees_with_numpy(form, random):
    values = random.normal(size=300_000)
    histogram = Histogram(form(np.append(values, [np.nan, np.inf, -np.inf])), bins=20)
    counts, edges = np.histogram(values, bins=20)
    assert histogram.counts == counts.tolist()
    assert histogram.edges == pytest.approx(edges)
    assert (histogram.min, histogram.max) == (values.min(), values.max())
    assert (histogram.sum, histogram.sum_squares) == pytest.approx((values.sum(), (values**2).sum()))


@pytest.mark.parametrize("values", [[0, 0], [1e300] * 2, [1.0, 1 + 2e-16], [-1.7e308, 1.7e308], [0, 5e-324]])
@pytest.mark.parametrize("form", [list, np.array])
def test_histogram_of_an_extreme_range(values, form):
    histogram = Histogram(form(values))
    assert sum(histogram.counts) == 2
    assert histogram.edges[0] <= values[0] <= values[1] <= histogram.edges[-1]


def test_histogram_of_parameters():
    layer = torch.nn.Linear(5, 3).to(torch.bfloat16)
    assert Histogram(layer.weight).max == layer.weight.max().item()
    assert sum(Histogram(layer.parameters()).counts) == 18
    assert Histogram(np.array([True, False, True]), bins=2).counts == [1, 2]
    assert Histogram(torch.eye(2).to_sparse(), bins=2).counts == [2, 2]


def test_histogram_from_counts():
    histogram = Histogram.from_counts(torch.tensor([0.0, 2.0, 1.0]), np.arange(4))
    assert (histogram.counts, histogram.min, histogram.max, histogram.sum) == ([0, 2, 1], 1, 3, 5.5)


@pytest.mark.parametrize(
    "table",
    [
        Table([[1, "x"], (2, None)], columns=["a", "b"]),
        Table([{"a": np.int8(1), "b": np.str_("x")}, {"a": torch.tensor(2)}]),
        Table({"b": ["x", None], "a": torch.tensor([1, 2]), "c": [0, 0]}, columns=["a", "b"]),
        Table(pd.DataFrame({"a": [1, 2], "b": pd.array(["x", pd.NA], dtype="string")})),
        Table(pd.DataFrame({"a": [1, 2], "b": pd.Series(["x", None], dtype=object)}).set_index("a")),
        Table(zip([1, 2], ["x", None], strict=True), columns=("a", "b")),
    ],
)
def test_table_forms(table):
    assert (table.columns, table.rows) == (["a", "b"], [[1, "x"], [2, None]])
    assert [type(cell) for cell in table.rows[0]] == [int, str]


def test_table_turns_other_cells_into_text():
    table = Table([[2**70, pd.Timestamp("2020-01-02"), np.arange(2), "\ud800"]], columns=["a", "a", "a", "b"])
    assert table.columns == ["a", "a (2)", "a (3)", "b"]
    assert table.rows == [[str(2**70), "2020-01-02 00:00:00", "[0, 1]", "\\ud800"]]


def test_big_and_empty_tables():
    assert Table(pd.DataFrame(np.ones((200_000, 3)))).rows[-1] == [1.0, 1.0, 1.0]
    assert Table([], columns=["a"]).rows == []


@pytest.mark.parametrize("form", FORMS)
def test_confusion_matrix_agrees_with_scikit_learn(form, random):
    true, predicted = random.choice([-1, 2, 10], (2, 500))
    matrix = ConfusionMatrix(form(true), form(predicted), normalize=True)
    assert matrix.labels == ["-1", "2", "10"]
    assert matrix.counts == metrics.confusion_matrix(true, predicted).tolist()
    assert np.allclose(matrix.cells, metrics.confusion_matrix(true, predicted, normalize="true"))


@pytest.mark.parametrize(
    "matrix",
    [
        ConfusionMatrix([0, 2], np.array([2, 2]), labels=["z", "y", "x"]),
        ConfusionMatrix(torch.tensor([[0.0], [2.0]]), torch.tensor([2, 2]), labels={2: "x", 1: "y", 0: "z"}),
        ConfusionMatrix(np.array(["z", "x"]), ["x", "x"], labels=np.array(["z", "y", "x"])),
        ConfusionMatrix.from_counts(np.array([[0, 0, 1.0], [0, 0, 0], [0, 0, 1]]), labels=["z", "y", "x"]),
    ],
)
def test_confusion_matrix_labels(matrix):
    assert (matrix.labels, matrix.cells) == (["z", "y", "x"], [[0, 0, 1], [0, 0, 0], [0, 0, 1]])


def test_a_thousand_classes_with_a_repeated_name():
    ids = np.arange(1000).repeat(50)
    matrix = ConfusionMatrix(ids, ids, labels=["crane", "crane", *map(str, range(998))])
    assert matrix.labels[:2] == ["crane", "crane (2)"]
    assert np.array_equal(matrix.counts, 50 * np.eye(1000))


@pytest.mark.parametrize("form", FORMS)
def test_curves_agree_with_scikit_learn(form, random):
    true = random.integers(0, 2, 400)
    scores = (true + random.normal(size=400)).round(1)
    precision, recall, _ = metrics.precision_recall_curve(true, scores)
    false_rate, true_rate, _ = metrics.roc_curve(true, scores, drop_intermediate=False)
    pr, roc = Curve.pr(form(true), form(scores)), Curve.roc(form(true), form(scores))
    assert np.allclose([pr.x, pr.y], [recall[::-1], precision[::-1]])
    assert np.allclose([roc.x, roc.y], [false_rate, true_rate])


@pytest.mark.parametrize("share", [0.5, 0.001])
def test_thinned_curves_keep_their_area(share, random):
    true = random.random(300_000) < share
    scores = 2 * true + random.normal(size=len(true))
    pr, roc = Curve.pr(true, scores), Curve.roc(true, scores)
    assert len(pr.x) <= 2000 and len(roc.x) <= 2000
    precision, recall, _ = metrics.precision_recall_curve(true, scores)
    assert metrics.auc(pr.x, pr.y) == pytest.approx(metrics.auc(recall, precision), abs=1e-3)
    assert metrics.auc(roc.x, roc.y) == pytest.approx(metrics.roc_auc_score(true, scores), abs=1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_a_thinned_line_keeps_its_ends_and_spikes(form):
    y = np.zeros(50_000)
    y[[123, 40_001, 7]] = 9, -9, np.nan
    curve = Curve(form(np.arange(len(y))), form(y))
    assert len(curve.x) <= 10_000
    assert {(0, 0), (123, 9), (40_001, -9), (49_999, 0)} <= set(zip(curve.x, curve.y, strict=True))


def test_text_spells_out_lone_surrogates():
    assert Text("é\udc80").text == "é\\udc80"
