"""TRL's trainers on a tiny random model, and the names that `report_to` and `log_with` take."""

import csv
import importlib
import runpy
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from accelerate import Accelerator
from capturing import journals, write_plain_script
from cli_support import cli
from pages import run_page
from scripts import command

import trackhub
from trackhub.integrations.transformers import TrackhubCallback

EXAMPLE = Path(__file__).parents[3] / "examples/trainers/train_trl.py"
torch.set_num_threads(1)


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    example = runpy.run_path(str(EXAMPLE))
    return lambda kind, **settings: example[kind](example["make_model"](), **settings)


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def completions(run, name="completions"):
    return rows_of(cli("fetch", run, name).out.strip())


def history(trainer, key):
    return [(each["step"], each[key]) for each in trainer.state.log_history if key in each and "loss" in each]


def test_grpo_gives_rewards_an_axis_and_each_completion_once(tiny):
    (trainer := tiny("grpo")).train()
    run = trackhub.read("grpo")
    assert run.series("reward")[:4] == history(trainer, "reward")
    assert run.axes == {"train/loss": "num_tokens"}
    files = sorted(Path("output/grpo/completions").iterdir())
    written = [row for file in files for row in pyarrow.parquet.read_table(file).to_pylist()]
    assert len(written) == 16
    assert [
        (int(row["step"]), row["completion"], float(row["agreement"])) for row in completions("grpo")
    ] == [(row["step"], row["completion"], row["agreement"]) for row in written]
    assert cli("show", "grpo").out.partition("Series")[2].splitlines()[1].split()[0] == "reward"


def test_an_evaluation_and_a_batch_that_is_used_twice(tiny):
    tiny("grpo", num_iterations=2, eval_strategy="steps", eval_steps=3, per_device_eval_batch_size=4).train()
    assert [row["step"] for row in completions("grpo")] == ["1"] * 4 + ["3"] * 4
    assert [row["step"] for row in completions("grpo", "eval/completions")] == ["3"] * 4 + ["4"] * 4


def test_the_tokens_of_sft_go_on_after_a_resume(tiny):
    (whole := tiny("sft")).train()
    tiny("sft").train(resume_from_checkpoint="output/sft/checkpoint-2")
    (run,) = journals()
    assert run.series("num_tokens") == history(whole, "num_tokens")
    assert run.axes == {"train/loss": "num_tokens"}


def test_the_users_own_callback_and_axis_win(tiny):
    with trackhub.start("own") as run:
        run.define_axis("train/*", "train/epoch")
        plain = tiny("sft")
        type(plain)(
            plain.model,
            plain.args,
            train_dataset=plain.train_dataset,
            processing_class=plain.processing_class,
            callbacks=[TrackhubCallback(run)],
        ).train()
    (recorded,) = journals()
    assert recorded.axes["train/loss"] == "train/epoch"


def test_the_page(tiny):
    given = tiny("grpo")
    objects = {"model": given.model, "reward": given.reward_funcs[0], "prompts": given.train_dataset}
    settings = {"max_steps": 1, "max_completion_length": 2, "use_cpu": True, "bf16": False}
    run_page("trl.md", tokenizer=given.processing_class, settings=settings, **objects)
    assert len(completions("grpo")) == 8


def test_accelerate_takes_the_name(tiny):
    importlib.import_module("trackhub.integrations.accelerate")
    accelerator = Accelerator(log_with="trackhub")
    accelerator.init_trackers("named", init_kwargs={"trackhub": {"name": "loop"}})
    accelerator.log({"loss": 0.5}, step=3)
    accelerator.end_training()
    run = trackhub.read("loop")
    assert (run.project, run.status, run.series("loss")) == ("named", "finished", [(3, 0.5)])


def test_below_trackhub_run_no_import_is_needed(monkeypatch):
    """The example without its import of the adapter, and then a loop of Accelerate's."""
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parent), prepend=":")
    source = EXAMPLE.read_text(encoding="utf-8").replace("import trackhub.integrations.transformers", "")
    loop = "import accelerate\na = accelerate.Accelerator(log_with='trackhub')\na.init_trackers('p')\na.log({'x': 1})"
    command("run", "--to", "tensorboard", "--", sys.executable, write_plain_script(source + loop))
    sft, grpo, accelerated = journals()
    assert sft.axes == grpo.axes == {"train/loss": "num_tokens"}
    assert len(grpo.series("reward")) == 4
    assert len(rows_of(next(Path("runs").glob("*/grpo@*/tables/completions.csv")))) == 16
    assert accelerated.series_names == ("x",)


def test_a_script_for_wandb_is_captured_with_each_completion_once(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parent), prepend=":")
    source = EXAMPLE.read_text(encoding="utf-8").replace("import trackhub.integrations.transformers", "")
    source = source.replace('"trackhub"', '"wandb"').replace("sft(policy).train()", "")
    command("run", "--to", "none", "--", sys.executable, write_plain_script(source))
    (run,) = journals()
    assert run.axes == {"train/loss": "train/num_tokens"}
    assert [(each.name, each.step, len(each.value.rows)) for each in run.media] == [
        ("completions", step, 4) for step in (1, 2, 3, 4)
    ]
