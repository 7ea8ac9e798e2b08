"""Scalars, names, params and rich values, in a plain folder."""

import base64
import csv
import json
import math
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from dvclive_helpers import (
    contents,
    dvc,
    folders,
    forget_delivery,
    load_yaml,
    metrics,
    plots,
    start,
    train,
    warnings,
)
from dvclive_store import stored_run
from scripts import command
from trackhub_dvclive import DVCLiveTracker

import trackhub

VALUES = [0.1, 1 / 3, 1e-300, 1e22, -0.0, 7, -(2**63), 2**53 + 1, math.nan, math.inf, -math.inf]


def picture(shade):
    return trackhub.Image(np.full((4, 4, 3), shade, np.uint8), caption=f"shade {shade}")


def test_files_are_those_that_the_sdk_writes(monkeypatch):
    from dvclive import Live

    names, params = ["loss", "train/a b,c", "val/é"], {"lr": 0.1, "net": {"depth": [1, 2]}}
    with start(config=params) as run:
        for value in VALUES:
            run.step(dict.fromkeys(names, value))

    live = Live("sdk", save_dvc_exp=False, dvcyaml=None)
    live.log_params(params)
    rows = Path("dvclive/plots/metrics/loss.tsv").read_text(encoding="utf-8").splitlines()[1:]
    for step, (value, row) in enumerate(zip(VALUES, rows, strict=True), 1):
        live.step = step
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda row=row: (int(row.split()[0]) + 0.5) / 1000)
            for name in names:
                live.log_metric(name, value, timestamp=True)
    live.make_summary()

    for file in ["params.yaml", "metrics.json", *(f"plots/metrics/{name}.tsv" for name in names)]:
        assert Path("dvclive", file).read_bytes() == Path("sdk", file).read_bytes()


def test_every_name_keeps_a_series_of_its_own(caplog):
    legal = ["loss", "mem (MB)", "val/recall@10", "val/recall#10", "metrics/mAP50(B)", "a.b[0]"]
    legal += ["time", "time/load", "io/read", "io", "x"]
    illegal = ["step", "train/step", "rev", "timestamp", "../x", "/tmp/x", "a//b", "a/", "n" * 300, "é" * 200]
    illegal += ["Loss", "x.tsv/y", "a\tb", "a\\b", "${a}", "it's", "</script>", ".git/x", "dvc.yaml/x"]
    names = legal + illegal
    with start() as run:
        for step in (1, 2):
            for number, name in enumerate(names):
                run.log({name: number}, step=step)

    series = stored_run("dvclive").series
    assert sorted(series.values()) == [[(1, number), (2, number)] for number in range(len(names))]
    assert all(series[name][0][1] == names.index(name) for name in legal)
    assert len({name.lower() for name in series}) == len(names)
    assert len(warnings(caplog)) == 1
    read_back = DVCLiveTracker().on_read_back(run).series
    assert read_back == {name: [(1, number), (2, number)] for number, name in enumerate(names)}
    assert all(path.parts[:3] == ("dvclive", "plots", "metrics") for path in Path().rglob("*.tsv"))
    assert stored_run("dvclive").summary == {"step": 2} | {name: s[-1][1] for name, s in series.items()}

    drawn = [plot["anchor_definitions"]["<DVC_METRIC_DATA>"] for plot in plots().values()]
    assert len(drawn) == len(names)
    assert all([point["step"] for point in points] == ["1", "2"] for points in drawn)


def test_steps_come_in_any_order_and_the_summary_is_on_no_curve():
    with start() as run:
        run.log({"a": 1.0}, step=100)
        run.log({"b": 2.0, "a": 3.0}, step=1)
        run.log_summary({"b": 9.0, "test/verdict": "good", "step": 5, "a/final": math.inf})

    assert stored_run("dvclive").series == {"a": [(100, 1.0), (1, 3.0)], "b": [(1, 2.0)]}
    summary = metrics()["dvclive/metrics.json"]
    assert summary.pop(next(key for key in summary if key.startswith("step_"))) == 5
    assert summary == {"a": 1.0, "a/final": "inf", "b": 9.0, "test": {"verdict": "good"}, "step": 100}


def test_params_are_plain_and_changed_ones_recoverable():
    config = {"epochs": 5, "data": Path("a/b"), "net": {"act": "relu", "width": 8}, "notes": "x" * 10_000}
    config |= {f"p{number}": number for number in range(300)} | {"hf_token": "FAKE123", "città": "né"}
    with start(config=config) as run:
        run.log_params({"epochs": 8, "net": {"width": 16}})

    params = load_yaml("dvclive/params.yaml")
    assert params.pop("hf_token") != config.pop("hf_token")
    assert params == config | {"epochs": 8, "data": "a/b", "net": {"act": "relu", "width": 16}}
    assert load_yaml("dvclive/run.yaml")["run"]["changed_params"] == {"epochs": [5, 8], "net/width": [8, 16]}


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_the_run_is_described(error, status):
    with pytest.raises(error), start(name="lr 0.1", group="sweep", tags=["a", "b"]) as run:
        assert stored_run("dvclive").status == "running"
        raise error

    about = load_yaml("dvclive/run.yaml")["run"]
    assert about.pop("environment")["cwd"] == str(Path.cwd())
    expected = {"id": run.id, "project": "digits", "name": "lr 0.1", "group": "sweep", "tags": ["a", "b"]}
    assert about == expected | {"status": status, "error": error.__name__}


def test_a_confusion_matrix_is_a_plot_that_dvc_can_compare():
    def matrix(*rows):
        return trackhub.ConfusionMatrix.from_counts(rows, labels=["</script>", "dog"])

    with start() as run:
        run.step({"small": matrix([1, 2], [0, 3]), "empty": matrix([0, 0], [0, 0])})
        run.log({"huge": matrix([3 * 10**9, 10**9], [1, 0]), "shares": matrix([0.5, 0.5], [0, 0.1])})
        state = run.state_dict()
        run.step({"small": matrix([9, 9], [9, 9])})
    with start(resume=state) as run:
        run.step()

    drawn = {
        Path(name).stem: Counter(
            (point["actual"], point["predicted"]) for point in plot["anchor_definitions"]["<DVC_METRIC_DATA>"]
        )
        for name, plot in plots().items()
        if plot["type"] == "vega"
    }
    cat = "<\u200b/script>"
    assert drawn == {
        "small": {(cat, cat): 1, (cat, "dog"): 2, ("dog", "dog"): 3},
        "huge": {(cat, cat): 750, (cat, "dog"): 250, ("dog", cat): 1},
        "shares": {(cat, cat): 500, (cat, "dog"): 500, ("dog", "dog"): 1000},
    }


def test_every_rich_value_is_drawn():
    markup = "</script><b>&${x}\x01"
    with start() as run:
        for step in (1, 2):
            values = {
                "val/image": picture(step),
                "weights": trackhub.Histogram([1, 2, 2, 3]),
                "cm": trackhub.ConfusionMatrix([0, 1, 1], [0, 1, 0], labels=["cat", "dog"]),
                "roc.json": trackhub.Curve([0, 1], [0, step], x_label=markup, y_label="tpr"),
                "samples": trackhub.Table([[markup, 0.5]], columns=["text", "score"]),
                "notes": trackhub.Text(markup),
            }
            run.log(values, step=step)
        run.log({"val/image": picture(3)}, step=2)

    media = stored_run("dvclive").media
    assert media.pop("val/image") == [1, 2, 2]
    assert list(media.values()) == [[1, 2]] * 5
    drawn = plots()
    assert {"dvclive/plots/images/val/image/1.png", "dvclive/plots/images/val/image/2.png"} < drawn.keys()
    assert [plot["type"] for plot in drawn.values()].count("image") == 11
    del drawn["dvclive/plots/custom/cm.json"]
    (curve,) = (plot for plot in drawn.values() if plot["type"] == "vega")
    assert [point["y"] for point in curve["anchor_definitions"]["<DVC_METRIC_DATA>"]] == [0, 2]

    assert Path("dvclive/plots/images/val/image/1.png").read_bytes() == picture(1).data
    assert Path("dvclive/media/val/image/1.txt").read_text(encoding="utf-8") == "shade 1"
    assert Path("dvclive/media/notes/2.txt").read_text(encoding="utf-8") == markup
    with open("dvclive/media/samples/1.csv", encoding="utf-8") as table:
        assert list(csv.reader(table)) == [["text", "score"], [markup, "0.5"]]
    for name in ("notes", "samples"):
        assert markup[:-1] in "".join(
            ElementTree.parse(f"dvclive/plots/images/{name}/1.svg").getroot().itertext()
        )
    dvc("plots", "show")
    page = Path("dvc_plots/index.html").read_text(encoding="utf-8")
    assert len(re.findall("<script", page)) == len(re.findall("</script", page))


def test_recordings_are_files_and_a_table_keeps_its_images():
    audio = trackhub.Audio(np.zeros(80), sample_rate=8000, caption="silence")
    video = trackhub.Video(np.arange(96, dtype=np.uint8).reshape(2, 4, 4, 3), fps=2)
    table = trackhub.Table([[picture(7), "<b>cat"]], columns=["input", "<i>label"])
    with start() as run:
        run.step({"speech": audio, "rollout": video, "mistakes": table, "views": [picture(1), picture(2)]})
        run.log({"speech": audio})

    assert Path("dvclive/media/speech/1.wav").read_bytes() == audio.data
    assert Path("dvclive/media/speech/1.txt").read_bytes() == b"silence"
    assert Path("dvclive/plots/images/rollout/1.gif").read_bytes() == video.data
    drawn = [
        "mistakes/1.png",
        "rollout/1.gif",
        "speech/1.svg",
        "speech/~2/1.svg",
        "views/0/1.png",
        "views/1/1.png",
    ]
    assert sorted(plots()) == [f"dvclive/plots/images/{each}" for each in drawn]
    page = Path("dvclive/media/mistakes/1.html").read_text(encoding="utf-8")
    assert base64.b64encode(picture(7).data).decode() in page
    assert ("&lt;b&gt;cat" in page, "&lt;i&gt;label" in page) == (True, True)
    names = ["mistakes", "rollout", "speech", "speech", "views/0", "views/1"]
    assert sorted(DVCLiveTracker().on_read_back(run).media) == [(name, 1) for name in names]

    before = contents("dvclive")
    forget_delivery(run)
    command("sync")
    assert contents("dvclive") == before


def test_awkward_media_names_are_drawn():
    names = ["a", "a/1.png", "A", "a/~2", "../b", "c#1", "m" * 300]
    with start() as run:
        run.log(dict.fromkeys(names, picture(0)), step=1)

    assert len(plots()) == len(names)
    assert folders() == ["dvclive"]


def test_a_confusion_matrix_costs_by_its_classes():
    with start() as run:
        run.log({"cm": trackhub.ConfusionMatrix.from_counts([[10**9, 5], [7, 10**9]])}, step=1)

    rows = Path("dvclive/media/cm/1.csv").read_text(encoding="utf-8").split()
    assert rows[1:] == ["0,0,1000000000", "0,1,5", "1,0,7", "1,1,1000000000"]
    assert sum(path.stat().st_size for path in Path("dvclive").rglob("*")) < 200_000


def test_the_native_object_adds_to_the_run():
    with start() as run:
        live = run.native("dvclive")
        live.log_plot("bars", [{"name": "a", "n": 1}], x="n", y="name", template="bar_horizontal")
        live.log_metric("own", 4)
        live.next_step()
        run.step({"loss": 0.5})

    assert json.loads(Path("dvclive/metrics.json").read_bytes()) == {"own": 4, "loss": 0.5, "step": 1}
    assert len(plots()) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"dir": 3},
        {"dir": ""},
        {"dir": "file/x"},
        {"dvcyaml": "a.yaml"},
        {"exp_name": 1},
        {"save_dvc_exp": "no"},
    ],
)
def test_a_bad_option_raises_at_start(options):
    Path("file").touch()
    with pytest.raises(trackhub.SetupError, match=next(iter(options))):
        train(options=options)
    assert folders() == []


def test_no_header_is_a_formula_and_the_files_stay_where_they_were():
    names = ["=SUM(A1)", "val/+1", "-logp", "@x", "a=b"]
    with start() as run:
        run.step(dict.fromkeys(names, 1))
    # As format 1 wrote it.
    path = Path("dvclive/plots/metrics/=SUM(A1).tsv")
    path.write_bytes(path.read_bytes().replace(b"_SUM", b"=SUM"))
    with start(id=run.id) as run:
        run.step({"-logp": 2})

    files = [Path(f"dvclive/plots/metrics/{name}.tsv") for name in names]
    headers = [file.read_text(encoding="utf-8").split()[2] for file in files]
    assert headers == ["_SUM(A1)", "_1", "_logp", "_x", "a=b"]
    assert stored_run("dvclive").series == {name: [(1, 1)] for name in names} | {"-logp": [(1, 1), (2, 2)]}
    plot = plots()["dvclive/plots/metrics/-logp.tsv"]
    drawn = plot["anchor_definitions"]
    assert '"field": "_logp"' in json.dumps(plot["content"])
    assert [float(point["_logp"]) for point in drawn["<DVC_METRIC_DATA>"]] == [1, 2]
