"""Where a run goes, given options and variables."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from trackhub_wandb import WandbTracker
from wandb_store import offline_runs
from wandb_stub import API_KEY, Stub
from wandb_support import INLINE

import trackhub
from trackhub.plugin import SetupError

SERVER = "http://127.0.0.1:9"


class Run:
    """All that `on_configure` looks at. Nothing is opened, so no server is contacted."""

    id, project, name, parent, given = "r1", "demo", "r1", None, frozenset({"project"})

    def __init__(self):
        self.warnings = []
        self.warn = self.warnings.append


@pytest.fixture
def variables(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield lambda **values: [monkeypatch.setenv(f"WANDB_{key}", value) for key, value in values.items()]
    wandb.teardown()  # The SDK would remember them.


@pytest.mark.parametrize(
    ("named", "values", "location"),
    [
        (False, {"API_KEY": API_KEY}, "wandb"),
        (False, {"API_KEY": API_KEY, "BASE_URL": SERVER + "/"}, f"{SERVER}/demo"),
        (False, {"API_KEY": API_KEY, "MODE": "online"}, "https://api.forge.coreweave.com/demo"),
        (True, {"API_KEY": API_KEY, "ENTITY": "team"}, "https://api.forge.coreweave.com/team/demo"),
        (True, {"API_KEY": API_KEY, "MODE": "offline", "DIR": "scratch"}, "scratch/wandb"),
        (True, {"MODE": "disabled"}, "disabled"),
    ],
)
def test_location(variables, named, values, location):
    variables(**values)
    run = Run()
    destination = WandbTracker().on_configure(run, named)
    assert destination.location == (str(Path.cwd() / location) if location.endswith("wandb") else location)
    assert API_KEY not in json.dumps(destination.options)
    assert run.warnings == []


def test_without_a_login_it_goes_offline_and_says_so(variables):
    variables(BASE_URL=SERVER)
    Path(".netrc").write_text(f"machine 127.0.0.1:10 login user password {API_KEY}\n", encoding="utf-8")
    run = Run()
    assert WandbTracker().on_configure(run, True).location == str(Path.cwd() / "wandb")
    assert "wandb login" in run.warnings[0]


def test_the_option_offline_outranks_the_variable_and_says_how_to_upload(variables):
    variables(MODE="online", BASE_URL=SERVER, API_KEY=API_KEY)
    run = Run()
    assert WandbTracker(mode="offline").on_configure(run, True).location == str(Path.cwd() / "wandb")
    (warning,) = run.warnings
    assert "nothing is uploaded" in warning
    assert f"wandb sync {Path.cwd()}/wandb/offline-run-*/run-r1.wandb" in warning


def test_what_the_wandb_command_saved_counts(variables):
    Path(".netrc").write_text(f"machine 127.0.0.1:9 login user password {API_KEY}\n", encoding="utf-8")
    Path("wandb").mkdir()
    Path("wandb/settings").write_text(f"[default]\nbase_url = {SERVER}\n", encoding="utf-8")
    assert WandbTracker().on_configure(Run(), True).location == f"{SERVER}/demo"
    Path("wandb/settings").write_text(f"[default]\nbase_url = {SERVER}\nmode = offline\n", encoding="utf-8")
    assert WandbTracker().on_configure(Run(), True).location == str(Path.cwd() / "wandb")


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"mode": "of-line"}, "'offline'"),
        ({"base_url": "http://me:FAKE123@127.0.0.1:9"}, "WANDB_API_KEY"),
        ({"dir": "a-file"}, "WANDB_DIR"),
    ],
)
def test_bad_options_name_the_fix(options, fix):
    Path("a-file").touch()
    with pytest.raises(SetupError, match=fix) as error:
        WandbTracker(**options).on_configure(Run(), True)
    assert "FAKE123" not in str(error.value)


def test_variables_fill_in_what_start_was_not_given(variables):
    variables(MODE="offline", RUN_ID="from-env", NAME="env", TAGS="a,b", RUN_GROUP="g", PROJECT="other")
    with trackhub.start("demo", id="given", name="given", group="mine", trackers=INLINE):
        pass
    with (
        trackhub.start("demo", tags=["c"], trackers=INLINE),
        trackhub.start("demo", trackers=INLINE) as second,
    ):
        pass
    headers = {wandb_id: stored.header for wandb_id, stored in offline_runs().items()}
    assert headers.keys() == {"given", "from-env", second.id}
    assert (headers["given"].display_name, headers["given"].run_group) == ("given", "mine")
    first = headers["from-env"]
    assert (first.display_name, first.run_group, first.project) == ("env", "g", "demo")
    assert list(first.tags) == ["c", "a", "b"]


def test_a_resume_elsewhere_keeps_the_run_id_of_the_variable(variables):
    variables(MODE="offline", RUN_ID="requeued", NAME="env")
    with trackhub.start("demo", trackers=INLINE) as run:
        state = run.state_dict()
    trackhub.start("demo", trackers=INLINE, resume=state, dir="elsewhere").finish()
    assert {key: stored.header.display_name for key, stored in offline_runs().items()} == {"requeued": "env"}


def test_a_sweep_decides_project_and_id_for_the_first_run_only(variables):
    Path("sweep.yaml").write_text("lr: {value: 0.5}\nswept: {value: 1}\n", encoding="utf-8")
    variables(MODE="offline", SWEEP_ID="s1", RUN_ID="trial", PROJECT="swept")
    variables(SWEEP_PARAM_PATH=str(Path("sweep.yaml").absolute()))
    with trackhub.start("demo", trackers=["wandb"]) as run, run.child("fold", config={"lr": 0.1}) as child:
        pass
    stored = offline_runs()
    assert (stored["trial"].config["lr"], stored[child.id].config["lr"]) == (0.5, 0.1)
    assert "swept" not in stored[child.id].config
    assert stored.keys() == {"trial", child.id}
    assert (stored["trial"].header.sweep_id, stored["trial"].header.project) == ("s1", "swept")
    assert stored[child.id].header.sweep_id == ""


def test_disabled_stores_nothing():
    with trackhub.start("demo", trackers={"wandb": {"mode": "disabled", "inline": True}}, strict=True) as run:
        run.step({"loss": 1})
    assert not Path("wandb").exists()


def test_jobs_that_start_at_once_with_no_login_no_pandas_and_an_ascii_locale(variables, monkeypatch, request):
    script = r"""
import sys
sys.modules["pandas"] = None
import PIL.Image, trackhub as th
with th.start("demo", name="\xe9", trackers={"wandb": {"inline": True}}, strict=True) as run:
    run.log({"image": th.Image(PIL.Image.new("L", (2, 2))), "\xe9": th.Table({"x": ["\xe9"]})})
    run.log({"cm": th.ConfusionMatrix([0, 1], [1, 1]), "hist": th.Histogram([1, 2]), "text": th.Text("\xe9")})
"""
    stub = Stub()
    request.addfinalizer(stub.stop)
    variables(BASE_URL=stub.url)
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    jobs = [subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.DEVNULL) for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    first, second = offline_runs().values()
    for stored in (first, second):
        assert {"image", "cm_table", "hist"} <= stored.summary.keys()
        assert json.loads(stored.file(stored.summary["é"]))["data"] == [["é"]]
        assert (stored.header.display_name, "é".encode() in stored.file(stored.summary["text"])) == (
            "é",
            True,
        )
