"""What a run prints: what is kept of it, and that keeping it changes nothing."""

import io
import logging
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest
from scripts import script, write_script

import trackhub
from trackhub._journal.console import HEAD_BYTES, TAIL_BYTES, console_of, printed
from trackhub._journal.folder import RunFolder


def console(run="run"):
    return console_of(RunFolder(trackhub.read(run).dir))


def start(id="run", **arguments):
    return trackhub.start(id=id, trackers=[], **arguments)


@pytest.mark.parametrize(
    ("writes", "kept"),
    [
        (["a", "b\nc", "\n", "d"], "ab\nc\nd\n"),
        (["\r10%", "\r50%", "\r100%", "\n", "next\n"], "100%\nnext\n"),
        (["long line\r\x1b[Kshort\n"], "short\n"),
        (["12345", "\b\b\bx\n"], "12x45\n"),
        (["dos\r\nlines\r\n"], "dos\nlines\n"),
        (["\x1b[1;31mred\x1b[0m \x1b[3", "2mgreen\x1b[0m\n"], "red green\n"),
        (["\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\ \x07\x00\x9b\ttab\n"], "link \ttab\n"),
        (["\rA 0", "\n", "\rB 0", "\x1b[A", "\rA 1", "\n", "\rB 1", "\x1b[A"], "A 1\nB 1\n"),
        (["a\n", "\x1b[999999999Ab\x1b[99999Gc\n"], "a\nb" + " " * 999 + "c\n"),
        (["é \ud800\n"], "é \\ud800\n"),
    ],
)
def test_the_console_has_what_stays_on_the_screen(writes, kept, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO(newline=""))
    with start():
        assert [sys.stdout.write(text) for text in writes] == [len(text) for text in writes]
    assert sys.stdout.getvalue() == "".join(writes)
    assert console() == kept


def test_bars_of_tqdm_and_rich_leave_their_last_state():
    from rich.console import Console
    from rich.progress import Progress
    from tqdm import tqdm

    with start():
        for epoch in tqdm(range(3), desc="outer", mininterval=0):
            for _ in tqdm(range(20), desc="inner", leave=False, mininterval=0):
                pass
            tqdm.write(f"epoch {epoch}")
        print("between")
        with Progress(console=Console(force_terminal=True), auto_refresh=False) as progress:
            tasks = [progress.add_task(f"task{number}", total=20) for number in range(3)]
            for task in tasks * 20:
                progress.update(task, advance=1, refresh=True)
        print("done")
    lines = [line for line in console().splitlines() if line]
    assert [line.split()[0] for line in lines] == [
        *["epoch"] * 3, "outer:", "between", "task0", "task1", "task2", "done",
    ]  # fmt: skip
    assert all("100%" in line for line in lines if line.startswith(("outer", "task")))


def test_secrets_are_masked_however_they_are_written(monkeypatch):
    with start() as run:
        monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
        monkeypatch.setenv("PRIVATE_KEY", "first-half\nsecond-half")
        for piece in ("got hf_ab", "cdefg"):
            print(piece, end="", flush=True)
            assert console_of(RunFolder(run.dir)) == "got ***\n"
        print("hij")
        print("hf_abc\x1b[1mdefghij", os.environ["PRIVATE_KEY"])
        print("api_key=one --password two https://me:three@host {'secret': 'four'}")
        print("wandb_api_key: five, Authorization: Bearer six")
        print("eos_token: </s> tokens=5 key: value")
        print("." * 15_995 + "hf_abcdefghij" + "." * 20_000)
    assert console().splitlines()[:6] == [
        "got ***",
        "*** ***",
        "***",
        """api_key=*** --password *** https://me:***@host {'secret': '***'}""",
        "wandb_api_key: ***, Authorization: ***",
        "eos_token: </s> tokens=5 key: value",
    ]
    assert not any(b"hf_a" in path.read_bytes() for path in run.dir.glob("journal/*.console*"))


def test_a_flood_keeps_its_head_and_its_tail(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    lines = [f"{number:099}\n" for number in range(50_000)]
    for _ in range(2):
        with start() as run:
            sys.stdout.writelines(lines[:25_000])
            sys.stdout.write("".join(lines[25_000:]))
    head, tail = "".join(lines[: HEAD_BYTES // 100]), "".join(lines[-TAIL_BYTES // 100 :])
    assert console() == f"{head}[trackhub: 9,000,000 bytes of output are left out]\n{tail}"
    assert sum(path.stat().st_size for path in run.dir.glob("journal/0001.console*")) < 1_500_000
    assert printed(RunFolder(run.dir), 2).since(4_999_900) == lines[-1]


def test_a_line_without_end_stays_bounded(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    with start():
        sys.stdout.write("x" * 3_000_000 + "end")
    assert console().endswith("xend\n") and len(console()) < HEAD_BYTES + TAIL_BYTES + 100


def test_the_streams_stay_the_same_and_are_left_as_they_were():
    streams, before = (sys.stdout, sys.stderr), dict(vars(sys.stdout))
    handler = logging.StreamHandler(sys.stderr)
    with start():
        assert (sys.stdout, sys.stderr) == streams
        handler.emit(logging.makeLogRecord({"msg": "from an older handler"}))
        with pytest.raises(TypeError):
            sys.stdout.write(b"bytes")
    assert vars(sys.stdout) == before
    assert console() == "from an older handler\n"


def test_a_library_that_wraps_the_stream_too_keeps_working(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    seen = []
    with start("first"):
        write = sys.stdout.write
        sys.stdout.write = lambda text: seen.append(text) or write(text)
        print("one")
    print("two")
    with start("second"):
        print("three")
    assert "".join(seen) == sys.stdout.getvalue() == "one\ntwo\nthree\n"
    assert (console("first"), console("second")) == ("one\n", "three\n")


def test_each_run_has_what_was_printed_while_it_was_open():
    with start() as run:
        print("before")
        with run.child("trial") as child, start("off", console=False):
            threads = [
                threading.Thread(target=lambda: [sys.stdout.write("line\n") for _ in range(200)])
                for _ in range(4)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    assert console().startswith("before\n") and "before" not in console(child.id)
    assert (console().count("line\n"), console(child.id).count("line\n"), console("off")) == (800, 800, "")


def test_the_last_words_survive_kill_9_and_a_fork_disturbs_nothing():
    source = """
        run = trackhub.start(id="run", trackers=[])
        print("parent", flush=True)
        if not os.fork():
            print("child", flush=True)
            os._exit(0)
        os.wait()
        print("last words")
        sys.stderr.write("\\r1/9\\r7/9")
        os.kill(os.getpid(), 9)
    """
    assert script(source, status=-signal.SIGKILL).stdout.startswith("parent\nchild\n")
    assert console() == "parent\nlast words\n7/9\n"


def test_a_terminal_with_input_and_pdb_behaves_as_without_capture():
    name = write_script("""
        with trackhub.start(id=sys.argv[1], trackers=[], console=sys.argv[1]):
            print(sys.stdout.isatty(), sys.stdout.fileno(), type(sys.stdout).__name__, input("name? "))
            sys.stdout.buffer.write(b"raw\\n")
            breakpoint()
            print("after")
    """)

    def on_a_terminal(switch):
        ours, theirs = pty.openpty()
        os.write(ours, b"Ada\np 6 * 7\nc\n")
        subprocess.run([sys.executable, name, switch], stdin=theirs, stdout=theirs, check=True, timeout=240)
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            shown = b""
            while not shown.endswith(b"after\r\n"):
                shown += terminal.read(1000)
        return shown

    assert on_a_terminal("on") == on_a_terminal("off")
    assert all(part in console("on") for part in ("True 1 TextIOWrapper Ada\n", "42\n", "after\n"))


def test_colorama_and_a_notebooks_cells_are_recorded_once():
    script("""
        import colorama
        from IPython.core.interactiveshell import InteractiveShell

        colorama.init(strip=True)
        shell = InteractiveShell.instance()
        shell.run_cell("import trackhub; run = trackhub.start(id='run', trackers=[]); print('\\\\x1b[31mone')")
        shell.run_cell("print('two'); run.step(); 1 / 0")
        shell.run_cell("print('three')")
        shell.run_cell("trackhub.start(id='run', trackers=[]).finish()")
    """)
    assert [line for line in console().splitlines() if line in ("one", "two", "three")] == [
        "one",
        "two",
        "three",
    ]
    assert trackhub.read("run").error.endswith("ZeroDivisionError: division by zero\n")


def test_a_full_disk_and_a_removed_folder_cost_only_what_they_touch():
    script("""
        import resource, shutil, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with trackhub.start(id="run", trackers=[]) as run:
            print("gone")
            shutil.rmtree(".trackhub")
            run.flush()
            print("kept")
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            for _ in range(100):
                print("refused")
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            print("kept too")
            assert len(list(run.dir.glob("journal/*console*"))) < 5
    """)
    # A thread of trackhub's may meet the full disk too, and warn at any moment.
    lines = [line for line in console().splitlines() if not line.startswith("trackhub:")]
    assert ["gap" if "left out" in line else line for line in lines] == ["gap", "kept", "gap", "kept too"]
