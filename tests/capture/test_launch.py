"""`trackhub run` runs its command as it would run alone."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from capturing import TOY, captured, journals, last_line, only_journal, write_plain_script
from cli_support import cli
from probe import Seen
from scripts import command, eventually, have_ended

LOGS = "import toy_sdk\ntoy_sdk.Writer(name='job').log({'loss': 0.5}, 3)\n"
# Python handles a signal that comes just before a wait only once the wait is over. So the waits are short.
WAITS = """
    import os, select, toy_sdk
    writer = toy_sdk.Writer()
    writer.log({"loss": 0.5}, 0), writer.log({"loss": 0.4}, 1)
    print(os.getpid(), flush=True)
    while not select.select([0], [], [], 0.05)[0]:
        pass
"""
NOTHING = "nothing was captured: the command logged through no SDK or framework that trackhub knows."
RUN = [sys.executable, "-m", "trackhub", "run"]


def shell_script(text):
    Path("job.sh").write_text(f"#!/bin/sh\n{text}\n", encoding="utf-8")
    Path("job.sh").chmod(0o755)
    return "./job.sh"


@contextlib.contextmanager
def launched(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*RUN, *arguments], **pipes, text=True, start_new_session=True) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def test_a_script_keeps_its_arguments_streams_and_status_and_loads_nothing_heavy():
    source = """
        import sys
        print(sys.argv[1:], input(), [entry for entry in sys.path if "boot" in entry])
        print(sorted({"msgspec", "pluggy", "toy_sdk", "mlflow", "wandb", "torch"} & set(sys.modules)))
        sys.exit(7)
    """
    done = captured(source, arguments=["--to", "x", "--"], input="typed\n", status=7)
    assert done.stdout == "['--to', 'x', '--'] typed []\n[]\n"
    assert done.stderr == f"trackhub: {NOTHING}\n" and not Path(".trackhub").exists()


def test_the_commands_own_options_need_no_dashes_before_them():
    done = command("run", "--to", "none", sys.executable, "-c", LOGS, "--name", "theirs")
    assert only_journal().name == "job" and last_line(done) == "captured 1 run from toy: 1 value."


def test_a_shell_script_gets_one_last_line_for_all_its_pythons():
    write_plain_script(LOGS)
    job = shell_script(
        f"{sys.executable} train.py; {sys.executable} -c pass; {sys.executable} -m train; exit 3"
    )
    done = command("run", "--to", "none", job, status=3)
    assert [run.series("loss") for run in journals()] == [[(3, 0.5)]] * 2
    assert last_line(done) == "captured 2 runs from toy: 2 values." and done.stderr.count("captured") == 1


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-program", 127, "no-such-program: command not found"),
        ("python9.9", 127, "python9.9: command not found"),
        ("./train.py", 126, "./train.py cannot be run (Permission denied). Put its interpreter first"),
    ],
)
def test_a_command_that_cannot_run_gives_the_shells_status(program, status, message):
    write_plain_script("pass")
    (line,) = command("run", program, status=status).stderr.splitlines()
    assert line.startswith(f"trackhub: {message}")


def test_a_mistyped_tracker_is_refused_before_the_script_starts():
    assert cli("run", "--to", "mlfow", "--", "touch", "started").is_refusal("Did you mean 'mlflow'?")
    assert not Path("started").exists()


def test_an_existing_sitecustomize_still_runs(site):
    (site / "sitecustomize.py").write_text("MARK = 'theirs'\nprint('ran')", encoding="utf-8")
    done = captured(f"import sitecustomize\nprint(sitecustomize.MARK)\n{LOGS}", differs=TOY)
    assert done.stdout.split()[-2:] == ["ran", "theirs"] and only_journal().series("loss") == [(3, 0.5)]


def test_a_python_without_trackhub_runs_as_usual():
    venv.create("bare", symlinks=True)
    done = command("run", "bare/bin/python", "-c", f"{LOGS}print('done')")
    assert done.stdout == "done\n" and "cannot import trackhub" in last_line(done) and not journals()
    below = command("run", shell_script("bare/bin/python -c 'print(1)'"))
    assert (below.stdout, below.stderr) == ("1\n", f"trackhub: {NOTHING}\n")


def test_a_python_that_ignores_its_variables_is_not_passed_over_in_silence():
    assert last_line(command("run", sys.executable, "-I", "-c", "pass")) == NOTHING


@pytest.mark.parametrize("through_shell", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_reaches_the_script_and_the_run_is_killed_and_delivered(number, through_shell):
    python = [sys.executable, write_plain_script(WAITS)]
    program = [shell_script(f"exec {' '.join(python)}")] if through_shell else python
    with launched("--to", "probe", *program) as (process, pid):
        script = psutil.Process(pid)
        assert (pid == process.pid) != through_shell
        process.send_signal(number)
        assert process.wait() == -number
        eventually(lambda: have_ended([script]))
    eventually(lambda: only_journal().status != "running")
    run = only_journal()
    assert run.status == "killed"
    assert eventually(lambda: Seen(run.id).of("run_end"))[0]["status"] == "killed"
    assert len(Seen(run.id).of("row")) == 2


def test_the_script_has_the_terminal_and_gets_one_interrupt_for_ctrl_c():
    write_plain_script("""
        import signal, sys, time
        heard = []
        signal.signal(signal.SIGINT, lambda *_: (heard.append(1), print("heard", flush=True)))
        print("terminal", sys.stdin.isatty(), sys.stdout.isatty(), flush=True)
        while not heard:
            time.sleep(0.05)
        input()
        print("interrupts", len(heard))
    """)
    job = shell_script(f"exec {sys.executable} train.py")
    master, slave = pty.openpty()
    take_terminal = (
        f"import os; os.setsid(); open({os.ttyname(slave)!r}); os.execv({sys.executable!r}, {[*RUN, job]})"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    with (
        open(master, "r+b", buffering=0) as terminal,
        subprocess.Popen([sys.executable, "-c", take_terminal], **streams),
    ):
        assert terminal.readline() == b"terminal True True\r\n"
        terminal.write(b"\x03")
        assert b"heard" in terminal.readline()
        terminal.write(b"\n")
        assert next(line for line in terminal if b"interrupts" in line) == b"interrupts 1\r\n"
    os.close(slave)
