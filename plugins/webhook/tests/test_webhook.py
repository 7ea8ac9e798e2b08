"""The webhook tracker, in its worker, against a server on loopback."""

import json
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import trackhub
from trackhub._workers.pool import pool

SECRET = "sesame-0123"


class Chat(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/in/{SECRET}"
        self.posts, self.refusals, self.answers = queue.Queue(), [], threading.Event()
        self.answers.set()

    def next(self):
        return self.posts.get(timeout=60)

    def until(self, event):
        posts = [self.next()]
        while posts[-1]["event"] != event:
            posts.append(self.next())
        return posts

    def rest(self):
        """The events that are left once every delivery of this process is over."""
        while any(worker.handles for worker in pool._workers):
            time.sleep(0.02)
        return [self.next()["event"] for _ in range(self.posts.qsize())]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.refusals.pop(0) if self.server.refusals else 200
        if status == 200:
            self.server.posts.put(body)
        self.server.answers.wait(60)
        self.send_response(status)
        self.send_header("Location", self.path)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with Chat() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.answers.set()
        server.shutdown()


def start(chat, options=(), **arguments):
    return trackhub.start("demo", trackers={"webhook": {"url": chat.url, **dict(options)}}, **arguments)


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "trackhub", *arguments], text=True)


def test_a_failing_run_posts_each_event_once_as_text_and_keeps_the_url_secret(chat, capfd):
    trackers = {"webhook": {"url": chat.url}, "tensorboard": {}}
    with pytest.raises(ValueError), trackhub.start("demo", name="<!here>", trackers=trackers) as run:
        for loss in (1.0, math.nan, math.nan):
            run.step({"loss": loss})
        run.alert("<!channel> @everyone ``` <https://example.invalid|here> *bold*")
        pickled = pickle.dumps(run)
        raise ValueError(f"no data at {chat.url}")
    nan, alert, failed = chat.until("failed")
    assert chat.rest() == []
    assert (nan["event"], nan["message"], nan["step"]) == ("nan", "loss", 2)
    assert alert["text"].splitlines()[:4] == [
        "Run `demo/&lt;!here&gt;` has an alert at step 3.",
        "```",
        "&lt;!channel&gt; @\u200beveryone ''' &lt;https:\u200b//example.invalid|here&gt; *bold*",
        "```",
    ]
    assert failed["message"] == "ValueError: no data at ***"
    assert failed["run"]["id"] == run.id
    assert list(failed["links"]) == ["tensorboard"]
    stored = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not [each for each in (*stored, pickled) if SECRET.encode() in each]
    assert SECRET not in capfd.readouterr().err
    assert "webhook" not in command("verify", "--strict", run.id)


def test_it_is_discovered_only_with_a_url(monkeypatch):
    from trackhub._setup.discovery import Installed

    assert Installed().get("webhook").state == "unset"
    monkeypatch.setenv("TRACKHUB_WEBHOOK_URL", "http://127.0.0.1/in")
    assert Installed().get("webhook").state == "ready"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, "needs a URL"),
        ({"url": f"127.0.0.1/{SECRET}"}, "must be an http"),
        ({"stall": "soon"}, "number of seconds"),
        ({"events": "failed, dead"}, "no event 'dead'"),
    ],
)
def test_a_wrong_option_is_refused(chat, options, message):
    with pytest.raises(trackhub.SetupError, match=message) as caught:
        start(chat, options)
    assert SECRET not in str(caught.value)


def test_a_frozen_trainer_is_reported_and_then_its_kill(chat):
    script = "import trackhub, signal; trackhub.start().step(step=7); signal.raise_signal(signal.SIGSTOP)"
    variables = {
        "TRACKHUB_TRACKERS": "webhook",
        "TRACKHUB_WEBHOOK_URL": chat.url,
        "TRACKHUB_WEBHOOK_STALL": "1",
    }
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | variables) as trainer:
        try:
            assert chat.next()["event"] == "stalled"
        finally:
            trainer.kill()
    killed = chat.until("killed")[-1]
    assert killed["text"].splitlines()[0].endswith("was killed at step 7.")


def test_finish_does_not_wait_for_a_server_that_does_not_answer(chat):
    chat.answers.clear()
    with start(chat) as run:
        run.alert("first")
        chat.next()
        assert run.finish() == {}
    assert chat.posts.empty()  # The worker is still waiting for the first answer.
    chat.answers.set()
    assert chat.rest() == ["finished"]


def test_events_wait_out_an_outage_in_order_and_a_refused_one_is_dropped(chat, caplog):
    chat.refusals = [302, 503]
    with start(chat, strict=True) as run:
        run.alert("redirected")
        run.alert("first")
    assert chat.rest() == ["alert", "finished"]
    assert "refuses messages (HTTP 302)" in caplog.text
    assert "cannot be posted (HTTP 503)" in caplog.text


def test_a_worker_that_starts_over_posts_nothing_twice(chat):
    with start(chat, {"events": ["alert"]}) as run:
        run.alert("first")
        chat.next()
        while not (run.dir / "trackers/webhook.posted").exists():
            time.sleep(0.02)
        with pool.lock:
            [worker] = [each for each in pool._workers if each.handles]
            worker.kill()
            (run.dir / "trackers/webhook/cursor.json").unlink()
        run.alert("second")
    assert chat.next()["message"] == "second"
    assert chat.rest() == []


def test_the_past_is_never_posted(chat, monkeypatch):
    with trackhub.start("demo", id="old", trackers=[]) as run:
        run.step({"loss": math.nan})
        run.alert("long ago")
        state = run.state_dict()
    with start(chat, id="old") as run:
        run.log_summary({"score": 1})
    assert chat.rest() == []
    monkeypatch.setenv("TRACKHUB_WEBHOOK_URL", chat.url)
    command("sync", "old", "--to", "webhook", "--again")
    Path("log.csv").write_text("step,loss\n1,0.5\n2,nan\n", encoding="utf-8")
    command("import", "log.csv", "--to", "webhook")
    assert chat.rest() == []
    with start(chat, fork=state) as run:
        run.step({"loss": 1.0})
    assert chat.rest() == ["finished"]


def test_of_a_child_only_a_failure_is_posted(chat):
    with start(chat, {"events": "failed,finished"}) as run:
        run.child("good").finish()
        run.child("bad").finish("failed")
        assert chat.next()["run"]["name"] == "bad"
    assert chat.rest() == ["finished"]
