"""Capturing a script and importing what it wrote give the same runs, names, steps and values."""

from pathlib import Path

import pytest
from capturing import captured, journals
from importing import all_series, imported, report
from released import unpack
from wandb_support import environment

SCRIPT = """
import time, wandb

for project, loss in [("one", 1), ("two", 2)]:
    with wandb.init(project=project, id="baseline", name=project) as run:
        run.log({"loss": loss})
    time.sleep(1)  # Old releases name a folder by id and second, and would overwrite the first.

with wandb.init(name="axes") as run:
    run.define_metric("late/*", step_metric="epoch")
    for index in range(6):
        run.log({"late/loss": index} | ({"epoch": 1} if index == 4 else {}))

with wandb.init(name="everything") as run:
    run.define_metric("*", step_metric="update")
    for index in range(6):
        run.log({"loss": index} | ({"update": 1} if index >= 4 else {}))

with wandb.init(name="columns") as run:
    for index in range(4):
        run.log({"batches": index, "step": 10 * (index % 2), "epoch": index // 2})
    for index in range(3):
        run.log({"rising": index, "global_step": 50 * index})

with wandb.init(name="given") as run:
    for index in range(3):
        run.log({"loss": index, "step": 0}, step=100 * index)
        run.log({"twice": index}, step=100 * index)
        run.log({"twice": index}, step=100 * index)
    run.log({"open": 1}, commit=False)
    run.log({"open": 1})
    run.log({"open": 1})
"""


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("script"))
        captured(SCRIPT, env=environment())  # It also checks that the two agree.
        from_capture = {run.name: all_series(run) for run in journals()}
        folder = Path("wandb").absolute()
        patch.chdir(tmp_path_factory.mktemp("import"))
        return from_capture, {run.name: all_series(run) for run in imported(folder)}


@pytest.mark.parametrize("way", [0, 1], ids=["capture", "import"])
class TestEither:
    def test_one_id_in_two_projects_is_two_runs(self, both, way):
        assert [both[way][name] for name in ("one", "two")] == [{"loss": [(0, 1)]}, {"loss": [(0, 2)]}]

    @pytest.mark.parametrize(
        ("run", "series", "steps"),
        [
            pytest.param("everything", "loss", [0, 0, 0, 0, 1, 1], id="rows before the axis has a value"),
            pytest.param("axes", "late/loss", [0, 0, 0, 0, 1, 1], id="a row that inherits the axis"),
            pytest.param("columns", "batches", [0, 1, 2, 3], id="a column that counts within epochs"),
            pytest.param("columns", "rising", [0, 50, 100], id="an undeclared column"),
            pytest.param("given", "loss", [0, 100, 200], id="a column that stands still"),
            pytest.param("given", "twice", [0, 100, 200], id="the same value twice in a row"),
            pytest.param("given", "open", [200, 201], id="the same value in two rows"),
        ],
    )
    def test_steps(self, both, way, run, series, steps):
        assert [step for step, _ in both[way][run][series]] == steps


def test_what_the_first_release_imported_is_not_imported_again():
    unpack("imported")
    assert [each["outcome"] for each in report("logs/one", "logs/two")["runs"]] == ["unchanged"] * 2
