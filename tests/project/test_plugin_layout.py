"""The bundled plugins stand on public interfaces, and keep what they need beyond those in `_sdk.py` or `_sdk/`."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = ["dvclive", "mlflow", "tensorboard", "trackio", "wandb", "webhook"]
ROOMS = {"__init__", "_tracker", "_destination", "_sdk", "_format", "_store", "_importing", "_capture"}
# Modules whose names have no underscore, although their makers promise nothing about them.
INTERNAL_MODULES = re.compile(
    r"(wandb\.(sdk|util)|mlflow\.(store|utils|protos)|dvclive\.utils|dvc\.(utils|dirs|repo\.[a-z]\w+)|scmrepo"
    r"|tensorboard\.(backend|util)|trackio\.(sqlite_storage|utils))\b"
)
# What Python's own named tuples have.
STANDARD_NAMES = {"_asdict", "_fields", "_make", "_replace"}
# Calls whose second argument names an attribute.
LOOKUPS = {"getattr", "hasattr", "setattr", "wrap"}


def package(plugin):
    return ROOT / f"plugins/{plugin}/trackhub_{plugin}"


def nodes(plugin, *, in_sdk_file):
    for file in sorted(package(plugin).rglob("*.py")):
        if in_sdk_file or not {"_sdk.py", "_sdk"} & set(file.parts):
            found = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
            # An object may use the private fields of another that its own module has made.
            own = {
                node.attr
                for node in found
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node.value)
            }
            for node in found:
                if not (isinstance(node, ast.Attribute) and node.attr in own):
                    yield file.relative_to(package(plugin)), node


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [f"{node.module}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in STANDARD_NAMES


def is_own(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def private_names(node):
    """The names that a node takes from the insides of another object or package."""
    if isinstance(node, ast.Attribute) and not is_own(node.value) and is_private(node.attr):
        yield node.attr
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in LOOKUPS and node.args[1:]:
        owner, name = node.args[:2]
        if not is_own(owner) and isinstance(name, ast.Constant) and is_private(str(name.value)):
            yield name.value
    for name in imported(node):
        if not name.startswith("trackhub") and (
            INTERNAL_MODULES.match(name) or any(map(is_private, name.split(".")))
        ):
            yield name


def forbidden(node):
    """What not even `_sdk.py` may use: the core's insides, a traceback's locals, and modules that are faked."""
    yield from (name for name in imported(node) if name.startswith("trackhub.") and "._" in name)
    if isinstance(node, ast.Constant) and node.value in ("TRACKHUB_WORKER", "freed.json"):
        yield node.value
    if isinstance(node, ast.Attribute) and node.attr in ("f_locals", "tb_frame"):
        yield node.attr
    is_assigned = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    if is_assigned and ast.unparse(node.value) == "sys.modules":
        yield "sys.modules"


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_has_only_the_usual_rooms(plugin):
    rooms = {file.relative_to(package(plugin)).parts[0] for file in package(plugin).rglob("*.py")}
    assert {room.removesuffix(".py") for room in rooms} <= ROOMS


@pytest.mark.parametrize("plugin", PLUGINS)
def test_private_names_of_an_sdk_stand_only_in_its_file(plugin):
    found = [
        f"{file}: {name}" for file, node in nodes(plugin, in_sdk_file=False) for name in private_names(node)
    ]
    assert found == []


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_uses_nothing_private_of_the_core_or_of_python(plugin):
    assert [
        f"{file}: {name}" for file, node in nodes(plugin, in_sdk_file=True) for name in forbidden(node)
    ] == []


@pytest.mark.parametrize(
    ("check", "source"),
    [
        (private_names, "run._interface"),
        (private_names, "getattr(live, '_resume', None)"),
        (private_names, "capture.wrap(Run, '_log', after)"),
        (private_names, "from wandb.sdk import wandb_setup"),
        (private_names, "from mlflow.tracking import _model_registry"),
        (forbidden, "from trackhub._base import files"),
        (forbidden, "os.environ.get('TRACKHUB_WORKER')"),
        (forbidden, "frame.f_locals"),
        (forbidden, "sys.modules['wandb'] = fake"),
    ],
)
def test_the_checks_notice(check, source):
    assert [name for node in ast.walk(ast.parse(source)) for name in check(node)]
