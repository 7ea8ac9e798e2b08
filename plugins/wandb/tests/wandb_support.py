"""Helpers for the W&B tests."""

import os
import subprocess
import sys
import time
from pathlib import Path

from wandb_stub import API_KEY

INLINE = {"wandb": {"inline": True}}


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def command(*words, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"} | variables
    return subprocess.run([sys.executable, "-m", *words], env=environment, capture_output=True, text=True)


def assert_verified(run):
    result = command("trackhub", "verify", str(run.dir))
    assert result.returncode == 0, result.stdout + result.stderr


def pointing_at(stub):
    return {"WANDB_MODE": "online", "WANDB_BASE_URL": stub.url, "WANDB_API_KEY": API_KEY}


def cursor(run):
    return Path(run.dir, "trackers", "wandb", "cursor.json")
