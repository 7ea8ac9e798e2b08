"""An estimator's `model_dir`, which may be any address that TensorFlow reads, such as a bucket's."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from trackhub._run.run import Run
from trackhub.integrations._shared import state_file


class Checkpoint(NamedTuple):
    prefix: str
    step: int


class Saved(state_file.Saved):
    step_offset: int


def latest_checkpoint(model_dir: str) -> Checkpoint | None:
    prefix = tf.train.latest_checkpoint(model_dir)
    return Checkpoint(prefix, int(tf.train.load_variable(prefix, "global_step"))) if prefix else None


def save_state(run: Run, model_dir: str, step_offset: int) -> None:
    state_file.write(
        run, os.path.join(model_dir, state_file.NAME), Saved(run.state_dict(), step_offset), put=_put
    )


def load_state(model_dir: str) -> Saved | None:
    return state_file.read_as(Saved, os.path.join(model_dir, state_file.NAME), get=_get)


def _put(path: str, content: bytes) -> None:
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.getpid()}")
    tf.io.gfile.makedirs(folder)
    with tf.io.gfile.GFile(draft, "wb") as file:
        file.write(content)
    tf.io.gfile.rename(draft, path, overwrite=True)


def _get(path: str) -> bytes:
    if not tf.io.gfile.exists(path):
        raise FileNotFoundError(path)
    with tf.io.gfile.GFile(path, "rb") as file:
        return bytes(file.read())


@contextlib.contextmanager
def as_model_dir(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a temporary folder that holds only this checkpoint, and can be used as a `model_dir`."""
    model_dir, name = os.path.split(checkpoint.prefix)
    # AdaNet rebuilds its ensemble from the architecture files.
    starts = (f"{name}.", "architecture-")
    with tempfile.TemporaryDirectory(prefix="trackhub-") as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        for file in tf.io.gfile.listdir(model_dir):
            if not file.startswith(starts):
                continue
            source = os.path.join(model_dir, file)
            if os.path.isfile(source):
                (folder / file).symlink_to(os.path.abspath(source))
            else:
                tf.io.gfile.copy(source, str(folder / file))
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{name}"\n', encoding="utf-8")
        yield folder
