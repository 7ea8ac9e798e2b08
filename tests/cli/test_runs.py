import math

import pytest
from cli_support import cli, flip_a_byte, install_trackers, segment, start, write, write_newer_run


@pytest.fixture
def sweep():
    for id, group, tags, scores in [
        ("a", "g", ["x", "y"], [0.9, 0.2]),
        ("b", "g", ["x"], [0.1, 0.5]),
        ("c", "h", [], [math.nan]),
        ("d", None, [], []),
    ]:
        with start(
            id, project="other" if id == "d" else "demo", name=f"run-{id}", group=group, tags=tags
        ) as run:
            for score in scores:
                run.step({"val/acc": score})


def ids(*arguments):
    return "".join(run["id"] for run in cli("runs", "--json", *arguments).json)


def test_no_runs():
    assert cli("runs").out.startswith("There are no runs in")
    assert cli("runs", "--json").json == []


def test_the_table_has_the_newest_first_with_last_values(sweep):
    header, *rows = cli("runs").lines
    assert header == "ID NAME PROJECT GROUP STATUS STARTED STEP val/acc TRACKERS"
    assert [row[0] for row in rows] == list("dcba")
    assert rows[-1].startswith("a run-a demo g finished")
    assert rows[-1].endswith("2 0.2 none")
    assert (
        cli("runs", "--metric", "max:val/acc", "--metric", "min:val/acc").lines[-1].endswith("0.9 0.2 none")
    )


def test_filters(sweep):
    assert ids("--project", "other") == "d"
    assert ids("--group", "g") == ids("--tag", "x") == "ba"
    assert ids("--tag", "x", "--tag", "y") == "a"
    assert cli("runs", "--tag", "z").out.startswith("There are no such runs")


def test_sorting_puts_runs_without_a_number_last(sweep):
    assert ids("--reverse") == "abcd"
    assert ids("--sort", "val/acc") == ids("--sort", "max:val/acc") == "abdc"
    assert ids("--sort", "val/acc", "--reverse") == ids("--sort", "min:val/acc") == "badc"
    assert cli("runs", "--sort", "val/ac").is_refusal("Did you mean 'val/acc'?")


def test_best_scores_and_summary_values_come_first():
    with start() as run:
        for value in (0.7, 0.6):
            run.step({"lr": 1, "train/loss": 2, "acc": value})
            run.log_checkpoint(write("last.pt", "x"), metric="acc", mode="max")
        run.log_summary({"test/acc": 0.25})
    header, row = cli("runs").lines
    assert header.endswith("best/acc test/acc train/loss TRACKERS")
    assert row.endswith("0.7 0.25 2 none")


def test_json_is_valid_with_nan():
    with start(name="n", config={"limits": [math.inf]}) as run:
        run.step({"x": 1.5})
        run.step({"x": math.nan})
        run.log_summary({"worst": -math.inf})
    (listed,) = cli("runs", "--json").json
    assert (listed["id"], listed["name"], listed["status"]) == ("one", "n", "finished")
    assert listed["series"] == {"x": {"count": 2, "last": "NaN", "min": 1.5, "max": 1.5}}
    assert (listed["params"], listed["summary"]) == ({"limits": ["Infinity"]}, {"worst": "-Infinity"})


def test_each_trackers_state_is_shown(tmp_path, monkeypatch):
    install_trackers(tmp_path / "site", monkeypatch)
    write("broken/down", "")
    with start(trackers={"store": {}, "second": {"plugin": "store", "dir": "broken"}}):
        assert " running " in cli("runs").lines[1]
        assert cli("runs").lines[1].endswith("second, store sending")
    assert cli("runs").lines[1].endswith("second pending; store delivered")
    assert cli("runs", columns=50).lines[1].endswith(" second pending")
    trackers = cli("runs", "--json").json[0]["trackers"]
    assert trackers["second"]["pending_bytes"] > 0
    assert trackers["store"]["link"] == "open store/one.json"


def test_bad_runs_hide_no_others():
    for id in ("good", "flipped", "wiped"):
        with start(id) as run:
            for _ in range(20):
                run.step({"x": 1})
    flip_a_byte("flipped")
    segment("wiped").write_bytes(b"junk" * 100)
    write_newer_run("newer")
    outcome = cli("runs")
    assert (outcome.status, [line.split()[0] for line in outcome.lines]) == (0, ["ID", "flipped", "good"])
    assert all(words in outcome.err for words in ("is damaged", "Upgrade trackhub", "holds no readable run"))
    statuses = {run["id"]: run["status"] for run in cli("runs", "--json").json}
    assert statuses == {
        "good": "finished",
        "flipped": "finished",
        "wiped": "unreadable",
        "newer": "unreadable",
    }


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é"), ("ascii", r"\xe9")])
def test_names_are_text(encoding, accent):
    with start(name="[red]é\x1b[2J:smile:[/]\n") as run:
        run.step({"[/bold]\a": 1})
    header, row = cli("runs", encoding=encoding).lines
    assert r"[/bold]\x07" in header
    assert rf"[red]{accent}\x1b[2J:smile:[/]\n" in row


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_table_fits_80_columns_and_keeps_what_tells_runs_apart(encoding):
    for number in (1, 2):
        with start(f"abcdef01234{number}", name=f"{'resnet-' * 20}seed{number}", group=f"g{number}") as run:
            run.step({"validation/accuracy_top1": 0.5, "train/loss": 1, "other": 2})
    outcome = cli("runs", columns=80, encoding=encoding)
    assert max(map(len, outcome.out.splitlines())) <= 80
    assert outcome.lines[1].startswith("abcdef012342 resnet")
    assert outcome.lines[1].endswith("seed2 finished 0.5 none")


@pytest.mark.parametrize("command", [["runs"], ["show", "one"], ["verify", "one"], ["clean"]])
def test_a_malformed_setting_gets_one_line(command, monkeypatch):
    monkeypatch.setenv("TRACKHUB_TIMEOUT", "soon")
    assert cli(*command).is_refusal("TRACKHUB_TIMEOUT must be a number of seconds")


@pytest.mark.parametrize("command", ["show", "verify", "clean"])
def test_an_unknown_or_ambiguous_run_gets_one_line(command):
    for id in ("a", "b"):
        start(id, name="twin").finish()
    assert cli(command, "twin").is_refusal("Give an id: a, b")
    assert cli(command, "a", "no\nsuch").is_refusal("There is no run")


def steps():
    return {run["id"]: run["step"] for run in cli("runs", "--json").json}


def test_the_step_is_where_the_trainers_count_stands():
    with start("other-axis") as run:
        for _ in range(10):
            run.step({"loss": 1})
        run.log({"val/loss_step": 1}, step=15)
    with start("quiet") as run:
        run.step({"loss": 1})
        run.step(step=7)
        state = run.state_dict()
        run.step({"loss": 1}, step=20)
    assert steps() == {"other-axis": 10, "quiet": 20}
    with start("quiet", resume=state) as run:
        run.step()
    assert steps()["quiet"] == 8


def test_without_a_count_the_step_is_that_of_the_main_axis():
    with start("logged") as run:
        for step in range(10, 101, 10):
            run.log({"loss": 1}, step=step)
            run.log({"loss_by_tokens": 1}, step=step * 512)
        run.log({"test/loss": 1}, step=104)
        for sample in range(150):
            run.log({"system/cpu": 1}, step=sample)
    with start("epochs") as run:
        for _ in run.epochs(3):
            run.log({"loss": 1})
    assert steps() == {"logged": 104, "epochs": 3}
