"""What can be checked of the adapters without their frameworks. tests/trainers has the rest."""

import ast
import re
from pathlib import Path

import pytest
from pages import blocks_of
from scripts import script

ROOT = Path(__file__).parents[2]
MODULES = {
    path.stem: path / "__init__.py" if path.is_dir() else path
    for path in ROOT.glob("trackhub/integrations/[a-z]*")
}
INDEX = (ROOT / "docs/trainers.md").read_text(encoding="utf-8")
PACKAGES = {
    "estimator": "tensorflow",
    "flax": "orbax-checkpoint",
    "flax_extra": "flax-extra",
    "ray": '"ray[train,tune]"',
}
# Everything here is permanent: add to it, and never take away.
PUBLIC = {
    "accelerate": {"TrackhubTracker"},
    "estimator": {"TrackhubHook"},
    "fedbiomed": {"NodeMonitor", "TrackhubMonitor"},
    "flax": {"TrackhubCheckpointer"},
    "flax_extra": {"TrackhubWriter"},
    "keras": {"TrackhubCallback"},
    "lightgbm": {"TrackhubCallback"},
    "lightning": {"TrackhubLogger"},
    "mindspore": {"TrackhubCallback"},
    "optuna": {"TrackhubTracker", "run_of"},
    "ray": {"TrackhubCallback", "TrackhubTracker", "report_step", "stop_requested"},
    "torch": {
        "Histograms",
        "Max",
        "Mean",
        "Min",
        "Sum",
        "log_model",
        "agreed_stop",
        "learning_rates",
        "mean_over_ranks",
        "parameter_counts",
    },
    "transformers": {"TrackhubCallback"},
    "ultralytics": {"TrackhubCallback", "attach"},
    "xgboost": {"TrackhubCallback"},
}


def test_the_public_names_change_only_on_purpose():
    lists = {
        name: re.search(r"__all__ = (\[.*?\])", path.read_text("utf-8"), re.DOTALL)
        for name, path in MODULES.items()
    }
    assert {name: set(ast.literal_eval(found[1])) for name, found in lists.items()} == PUBLIC


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_missing_framework_is_named(module):
    done = script(
        f"""
        trackhub.start
        sys.path[:] = [each for each in sys.path if "site-packages" not in each]
        import trackhub.integrations.{module}
        """,
        status=1,
    )
    assert f"Run: pip install {PACKAGES.get(module, module)}" in done.stderr.splitlines()[-1]


def test_the_manual_lists_each_adapter_with_the_versions_that_are_tested():
    files = [ROOT / "noxfile.py", *ROOT.glob("tests/trainers/environments/*.txt")]
    pins = re.findall(
        r"([\w-]+)(?:\[.*\])?==([\d.]*\d)", "\n".join(each.read_text("utf-8") for each in files)
    )
    rows = re.findall(r"^\| \[.*?\| `(\w+)` \|.*\| (.*) \|$", INDEX, re.MULTILINE)
    assert {module for module, _ in rows} == MODULES.keys()
    assert {tuple(each.split()) for _, versions in rows for each in versions.split(", ")} <= set(pins)


def nodes_in(paths, kind):
    trees = (ast.parse(path.read_text("utf-8")) for path in paths)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def calls_in(paths, name):
    """The first argument and the literal keywords of each call of a function."""
    return [
        (call.args[0].value, {each.arg: getattr(each.value, "value", None) for each in call.keywords})
        for call in nodes_in(paths, ast.Call)
        if getattr(call.func, "id", None) == name
    ]


@pytest.mark.parametrize("module", sorted(MODULES))
def test_an_adapter_has_the_manuals_range_and_shows_the_arguments_of_start(module):
    path = MODULES[module]
    files = list(path.parent.glob("*.py")) if path.name == "__init__.py" else [path]
    ranges = {f"{name}>={each['oldest']},<{each['below']}" for name, each in calls_in(files, "Framework")}
    for row in re.findall(rf"^\| \[.*?\| `{module}` \|.*", INDEX, re.MULTILINE):
        assert set(re.findall(r"`(\S+>=\S+)`", row)) == ranges != set()
    for function in nodes_in(files, ast.FunctionDef):
        if function.args.kwarg and function.args.kwarg.arg == "start_arguments":
            assert "takes_start_arguments" in map(ast.unparse, function.decorator_list)
            assert not function.args.posonlyargs


def test_a_trainers_test_runs_each_block_of_its_page():
    runs = calls_in(ROOT.glob("tests/trainers/*/test_*.py"), "run_page")
    left_out = [
        (page.name, block)
        for page in ROOT.glob("docs/trainers/*.md")
        for block in blocks_of(page)
        if not any(name == page.name and options.get("containing", "") in block for name, options in runs)
    ]
    assert not left_out
