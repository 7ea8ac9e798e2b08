"""The environments of the training frameworks, which are heavy and whose pins conflict.

`nox -s common -- lightning` runs one environment's test files of that name; `-R` skips the installing.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

TESTS = Path("tests/trainers")
EXTRAS = TESTS / "test_extras.py"
WANDB_BETWEEN = "0.25.1"


def python_3_10() -> str:
    """pyenv puts a `python3.10` on the path that fails unless that version is selected."""
    if shutil.which("pyenv"):
        found = subprocess.run(["pyenv", "prefix", "3.10"], capture_output=True, text=True)
        if found.returncode == 0:
            return f"{found.stdout.strip()}/bin/python"
    return "3.10"


def install_torch(session: nox.Session, *requirements: str) -> None:
    """With pip, whose configuration is where people choose their build of PyTorch."""
    session.install("pip")
    session.run_install("python", "-m", "pip", "install", "--quiet", "--no-compile", *requirements)


def install(session: nox.Session, extras: str, requirements: Path | None = None) -> None:
    requirements = requirements or TESTS / "environments" / f"{session.name}.txt"
    testing = ["psutil", "pytest", "pytest-timeout"]
    session.install("--editable", f".[{extras}]", "-r", str(requirements), *testing)
    session.env["TESTS_EXTRAS"] = extras


def test(session: nox.Session, *options: str, files: list[Path] | None = None) -> None:
    """A process per file, so that no framework is tested with another one imported."""

    def passes(file: Path) -> bool:
        try:
            output = session.run("python", "-m", "pytest", "-q", *options, str(file), silent=True)
        except CommandFailed:  # nox has printed its output.
            return False
        print(output or "", end="", flush=True)
        return True

    files = files or sorted((TESTS / session.name).glob("test_*.py"))
    files = [
        file for file in files if not session.posargs or any(each in file.name for each in session.posargs)
    ]
    if not files:
        session.error("No test file matches.")
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        failed = [
            file.name for file, passed in zip(files, pool.map(passes, files), strict=True) if not passed
        ]
    if failed:
        session.error(f"Failed: {', '.join(failed)}")


def test_with_extras(session: nox.Session) -> None:
    """For a framework whose pins leave room for some extras only. docs/trackers.md names them."""
    test(session, files=[*sorted((TESTS / session.name).glob("test_*.py")), EXTRAS])


@nox.session
def common(session: nox.Session) -> None:
    install_torch(session, "torch==2.13.0")
    install(session, "all")
    test(session)


@nox.session
def oldest(session: nox.Session) -> None:
    install_torch(session, "torch==2.13.0")
    install(session, "dvclive,tensorboard")
    names = ("accelerate", "fabric", "lightning", "lightning_uses", "transformers")
    test(session, "-m", "essential", files=[TESTS / "common" / f"test_{name}.py" for name in names])


@nox.session
def vision(session: nox.Session) -> None:
    install_torch(session, "torch==2.14.1", "torchvision==0.29.1")
    install(session, "dvclive,mlflow-skinny,tensorboard,wandb")
    # In a folder of its own, since another environment would take gigabytes.
    overlay = Path(session.virtualenv.location, "oldest").absolute()
    session.install(
        "--no-deps", "--target", str(overlay), "-r", str(TESTS / "environments/vision-oldest.txt")
    )
    test_with_extras(session)
    file = TESTS / "vision/test_ultralytics.py"
    if not session.posargs or any(each in file.name for each in session.posargs):
        session.env["PYTHONPATH"] = str(overlay)
        test(session, "-m", "essential", files=[file])


@nox.session(python=python_3_10())
def adanet(session: nox.Session) -> None:
    install(session, "dvclive,mlflow-skinny,tensorboard")
    # Its own pins are of releases that have no wheels any more.
    session.install("--no-deps", "adanet==0.9.0")
    test_with_extras(session)


@nox.session(python=python_3_10(), name="flax-extra")
def flax_extra(session: nox.Session) -> None:
    install(session, "dvclive,mlflow-skinny,tensorboard")
    test_with_extras(session)


def test_older_wandb(session: nox.Session) -> None:
    def run(marks: str, *names: str) -> None:
        files = [f"plugins/wandb/tests/test_wandb_{name}.py" for name in names]
        options = ["-q", "-n", "2", "--dist", "loadfile", "-m", marks, "-k", f"not ({left_out})"]
        session.run("python", "-m", "pytest", *options, *files, env={"PYTHONPATH": overlay})

    session.install("hypothesis")
    # In a folder of its own, so that the environment stays at the floor.
    between = str(Path(session.virtualenv.location, f"wandb-{WANDB_BETWEEN}").absolute())
    session.install("--no-deps", "--target", between, f"wandb=={WANDB_BETWEEN}")
    for overlay in (None, between):
        # The first test imports into TensorBoard, and the second uses a feature that came after the floor.
        left_out = "the_console_and_the_packages" + ("" if overlay else " or incremental_tables")
        run("essential", "offline", "online", "recovery", "servers", "service", *["shipping"] * (not overlay))
        run("not slow", "capture", "source", "steps")


@nox.session(python=python_3_10(), default=False)
@nox.parametrize("pins", ["dvclive-wandb", "mlflow-tensorboard", "trackio"])
def floors(session: nox.Session, pins: str) -> None:
    """The oldest SDKs that the extras admit, and a wandb between that and the newest."""
    trackers = pins.split("-")
    install(session, ",".join(trackers), Path(f"tests/floors/{pins}.txt"))
    if pins == "trackio":
        session.run("python", "-m", "pytest", "-q", "-m", "not slow", "plugins/trackio")
        return
    session.install("pytest-xdist")
    selected = " or ".join(["test_extras", *(f"Test{name}" for name in trackers)])
    parallel = ["-n", "2", "--dist", "loadscope"]
    tests = ["tests/testing/test_conformance.py", str(EXTRAS)]
    session.run("python", "-m", "pytest", "-q", *parallel, "-m", "not slow", "-k", selected, *tests)
    session.install("scikit-learn")  # For the captured scripts.
    # Capture of TensorBoard wraps PyTorch's and TensorFlow's writers, which the floor does not pin.
    captured = [name for name in trackers if name not in ("tensorboard", "wandb")]
    capture = [f"plugins/{name}/tests/test_{name}_capture.py" for name in captured]
    session.run("python", "-m", "pytest", "-q", *parallel, "-m", "not slow", *capture)
    if "wandb" in trackers:
        test_older_wandb(session)


@nox.session(default=False)
def servers(session: nox.Session) -> None:
    """Today's mlflow-skinny against older MLflow servers, each in an environment of its own."""
    session.install("--editable", ".", "mlflow-skinny", "psutil", "pytest", "pytest-timeout")
    whole_run, gateway = (f"plugins/mlflow/tests/test_mlflow_{name}.py" for name in ("whole_run", "gateway"))
    for version, tests in {"2.13.2": [whole_run, gateway], "2.22.2": [whole_run, "tests/servers"]}.items():
        folder = Path(session.virtualenv.location, f"server-{version}").absolute()
        python = str(folder / "bin/python")
        session.run_install("python", "-m", "venv", "--without-pip", str(folder))
        session.install(
            "--python", python, f"mlflow-skinny=={version}", "-r", "tests/servers/requirements.txt"
        )
        session.run("python", "-m", "pytest", "-q", *tests, env={"TESTS_MLFLOW_SERVER_PYTHON": python})


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    install_torch(session, "torch==2.14.1", "torchvision==0.29.1")
    session.install("--editable", ".[all,report]", "-r", "benchmarks/requirements.txt")
    session.run("python", "benchmarks/speed.py", *session.posargs)
