"""Helpers for the W&B tests."""

import contextlib
import os
from pathlib import Path

import PIL.Image
from wandb_stub import API_KEY

import trackhub

INLINE = {"wandb": {"inline": True}}


def environment(**variables):
    """For a process that must not share this one's wandb-core."""
    return {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"} | variables


def pointing_at(stub):
    """The SDK sends each second here, and not each 15."""
    login = {"WANDB_MODE": "online", "WANDB_BASE_URL": stub.url, "WANDB_API_KEY": API_KEY}
    return login | {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1"}


@contextlib.contextmanager
def as_if_synced():
    """`trackhub clean` counts on an offline run only once `wandb sync` has marked it."""
    marks = [path.with_suffix(".wandb.synced") for path in Path("wandb").glob("offline-run-*/*.wandb")]
    for mark in marks:
        mark.touch()
    yield
    for mark in marks:
        mark.unlink()


def cursor(run):
    return Path(run.dir, "trackers", "wandb", "cursor.json")


def steps(run, numbers):
    for number in numbers:
        run.step({"loss": number})


def points(last):
    return [(number, number) for number in range(1, last + 1)]


def failing(faults):
    """Each operation fails in the given ways, in turn, and then works."""
    left = {operation: iter(ways) for operation, ways in faults.items()}
    return lambda operation: next(left.get(operation, iter(())), None)


def file(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def picture(shade=0):
    return trackhub.Image(PIL.Image.new("L", (2, 2), shade))
