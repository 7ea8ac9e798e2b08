"""Every use of a private name of TensorBoard or TensorFlow, each with its reason.

The modules whose names end in `_pb2` describe the file format, and so count as public. Nothing is imported at the
top, since capture works without TensorBoard.
"""

from __future__ import annotations

from typing import Any


def is_closed(summary_writer: Any) -> bool:
    """TensorFlow's writer has no public sign of `close()`. Without this name, it ends when it is dropped."""
    return bool(getattr(summary_writer, "_closed", False))


def tensor_values(tensor: Any) -> list[Any]:
    """The public way to decode a tensor of any type is TensorFlow's, which an import must not need."""
    from tensorboard.util.tensor_util import make_ndarray

    return list(make_ndarray(tensor).ravel().tolist())
