"""The manual's code and commands run, its messages exist, and its links lead somewhere."""

import ast
import contextlib
import re
import sqlite3
import sys
from pathlib import Path

import pytest
from capturing import journals
from pages import blocks_of, file_of, follow
from scripts import command, python

import trackhub

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += sorted(ROOT.glob("docs/reference/*.md"))
# tests/trainers runs the code of the frameworks' pages.
ALL_PAGES = [*PAGES, *sorted(ROOT.glob("docs/trainers/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]


def code_of(page):
    return "\n".join(block for block in blocks_of(page) if not file_of(block))


def text_of(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_without_a_warning(page, monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    Path("page.py").write_text(f"import logging; logging.basicConfig()\n{code_of(page)}", encoding="utf-8")
    assert "WARNING:trackhub" not in python("page.py").stderr


def test_the_tutorial_goes_as_it_says():
    follow(text_of("tutorial.md"))
    assert len(trackhub.runs()) == 3
    assert [step for step, _ in trackhub.read("lr-0.05").series("train/loss")] == list(range(1, 21))


@pytest.mark.slow
def test_the_recipes_go_as_they_say(monkeypatch):
    local, server = text_of("recipes.md").split("## A team's server")
    with monkeypatch.context() as patch:
        patch.setenv("TRACKHUB_TRACKERS", "tensorboard")
        follow(local)
    assert [step for step, _ in trackhub.read("slurm-42").series("loss")] == [1, 2, 3]
    follow(re.sub(r"https://[\w.]+", "sqlite:///team.db", server))
    with contextlib.closing(sqlite3.connect("team.db")) as store:
        steps = store.execute("select step from metrics where key = 'loss' order by step").fetchall()
    assert steps == [(1,), (2,), (3,)]


@pytest.mark.slow
@pytest.mark.parametrize("tracker", ["dvclive", "mlflow", "tensorboard", "wandb"])
def test_a_rewritten_script_logs_what_the_original_does(tracker, monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    follow(text_of("migrating.md"))
    command("run", "--", sys.executable, f"{tracker}_before.py")
    python(f"{tracker}_after.py")

    before, after = (
        (run.series("loss"), run.params, run.summary, [(each.name, each.step) for each in run.media])
        for run in journals()
    )
    assert before == after
    assert [step for step, _ in after[0]] == [0, 1, 2]


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    def text(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(text(part) or "..." for part in node.values)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    trees = (ast.parse(path.read_bytes()) for path in ROOT.glob("trackhub/_*/**/*.py"))
    source = "\n".join({text(node) for tree in trees for node in ast.walk(tree)})
    quoted = re.findall(r"^\| `([^`]+)` \|", text_of("troubleshooting.md"), re.MULTILINE)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
