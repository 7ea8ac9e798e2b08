"""What is public, and who may import what."""

import ast
import graphlib
import inspect
import pydoc
import re
import typing
from pathlib import Path

import pytest

import trackhub
from trackhub import callbacks, hookspecs, plugin, sources, testing

ROOT = Path(__file__).parents[2]
SDKS = {"dvclive", "mlflow", "tensorboard", "trackio", "wandb"}


def imports_of(file):
    """Every dotted name that a file imports, within functions and for annotations too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(folder):
    return (name for file in folder.rglob("*.py") for name in imports_of(file))


def import_graph():
    """For each of the core's modules, the others that it imports."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (ROOT / "trackhub").rglob("*.py")
    }
    return {
        module: {name if name in files else name.rpartition(".")[0] for name in imports_of(file)}
        & files.keys()
        for module, file in files.items()
    }


@pytest.mark.parametrize("tracker", [*sorted(SDKS), "webhook"])
def test_a_bundled_plugin_uses_only_the_public_interface(tracker):
    used = {
        name
        for name in imports(ROOT / f"plugins/{tracker}/trackhub_{tracker}")
        if name.startswith("trackhub.")
    }
    assert used and not [name for name in used if "._" in name]


def test_the_core_imports_no_tracker():
    used = {name.partition(".")[0].removeprefix("trackhub_") for name in imports(ROOT / "trackhub")}
    assert "pluggy" in used and not used & SDKS


def test_the_public_surface_changes_only_on_purpose():
    """Everything here is permanent: add to these lists, and never take away."""
    assert set(trackhub.__all__) == {
        *("start", "Run", "read", "RecordedRun", "hookimpl", "DeliveryState"),
        *("capture", "runs", "join", "RecordedRole", "Audio", "Video"),
        *("ConfusionMatrix", "Curve", "Histogram", "Image", "Table", "Text"),
        *("TrackhubError", "SetupError", "DeliveryError"),
    }
    assert all(getattr(trackhub, name) for name in trackhub.__all__) and not hasattr(trackhub, "stop")
    with trackhub.start(disabled=True) as run:
        assert {name for name in dir(run) if not name.startswith("_")} == {
            *(
                "id",
                "project",
                "name",
                "group",
                "tags",
                "given",
                "config",
                "summary",
                "links",
                "parent",
                "created",
                "started",
                "environment",
            ),
            *("dir", "state", "warn", "extras", "rank", "global_step", "epoch", "stop_requested"),
            *("epochs", "step", "pretrain_routine_end", "train_start", "epoch_start", "epoch_end", "finish"),
            *("log", "log_params", "log_summary", "log_artifact", "log_checkpoint", "request_stop"),
            *("alert", "child", "state_dict", "flush", "wait", "native"),
            *("define_axis", "use_artifact"),
        }


def test_a_package_imports_only_those_before_it_on_the_map():
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", guide, re.MULTILINE)
    on_disk = {path.stem for path in (ROOT / "trackhub").glob("[!.]*") if path.suffix in ("", ".py")}
    assert sorted(order) == sorted(on_disk - {"__init__", "__main__", "__pycache__"})
    for module, used in import_graph().items():
        for other in used:
            own, theirs = (name.split(".")[1] if "." in name else None for name in (module, other))
            # The specification describes the contract's data, and the contract checks plugins against it.
            if own in order and theirs and (own, theirs) != ("_contract", "hookspecs"):
                assert order.index(theirs) <= order.index(own), f"{module} imports {other}"


def test_no_modules_import_each_other():
    # The top level imports its names on first use, so it is part of no cycle.
    graph = {module: used for module, used in import_graph().items() if module != "trackhub"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


@pytest.mark.parametrize(
    "module", [trackhub, plugin, sources, callbacks, testing], ids=lambda module: module.__name__
)
def test_a_public_name_shows_its_public_module_and_explains_itself(module):
    for name in module.__all__:
        value = getattr(module, name)
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            continue
        assert value.__module__ in (module.__name__, "trackhub"), name
        assert value.__doc__.splitlines()[0] in pydoc.render_doc(value), name
        assert isinstance(inspect.signature(value), inspect.Signature)
        typing.get_type_hints(value)


def test_the_hooks_have_annotations_that_resolve():
    assert typing.get_type_hints(hookspecs.on_media)["media"] is plugin.Media
