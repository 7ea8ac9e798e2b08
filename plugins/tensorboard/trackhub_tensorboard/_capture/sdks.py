"""Where each SDK is wrapped. The rest of capture is loaded only with the script's first writer."""

from __future__ import annotations

import weakref
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

from trackhub.sources import Capture

if TYPE_CHECKING:
    from trackhub_tensorboard._capture.home import ScriptWriter
    from trackhub_tensorboard._capture.tensorflow import Follower
    from trackhub_tensorboard._capture.writers import ScriptWriters


class Sdks:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._known: weakref.WeakKeyDictionary[Any, ScriptWriter] = weakref.WeakKeyDictionary()

    @cached_property
    def _writers(self) -> ScriptWriters:
        from trackhub_tensorboard._capture.writers import ScriptWriters

        return ScriptWriters(self._capture)

    @cached_property
    def _follower(self) -> Follower:
        from trackhub_tensorboard._capture.tensorflow import Follower

        return Follower(self._writers)

    def attach(self, module: ModuleType) -> None:
        if module.__name__.endswith("summary_ops_v2"):
            self._follow_tensorflow(module)
        elif module.__name__.startswith("tensorflow."):
            from tensorflow.core.util.event_pb2 import Event

            self._wrap_file_writer(module.EventFileWriter, Event, takes_step=False)
        else:
            self._wrap_file_writer(module.FileWriter, module.Event, takes_step=True)
            self._wrap_summary_writer(module.SummaryWriter)

    def _wrap_file_writer(self, cls: type, event_class: Any, *, takes_step: bool) -> None:
        """Wrap `add_event`, through which every value passes, even in scripts that bypass `add_scalar`."""

        def opened(_: None, own: Any, /, *args: Any, **kwargs: Any) -> ScriptWriter:
            from trackhub_tensorboard._capture.home import ScriptWriter

            writer = self._known[own] = ScriptWriter(str(own.get_logdir()), weakref.ref(own), event_class)
            self._writers.opened(writer)
            return writer

        def added(_: None, own: Any, /, event: Any, step: Any = None, *args: Any, **kwargs: Any) -> None:
            has_step = step is not None or not takes_step or event.step != 0
            # In a notebook, the writer can be older than the capture.
            self._writers.take(self._known.get(own) or opened(None, own), event, has_step=has_step)

        def closed(_: None, own: Any) -> None:
            if writer := self._known.get(own):
                self._writers.closed(writer)

        self._capture.wrap(cls, "__init__", opened)
        self._capture.wrap(cls, "add_event", added)
        self._capture.wrap(cls, "close", closed)

    def _wrap_summary_writer(self, cls: type) -> None:
        def made(_: None, own: Any, /, *args: Any, **kwargs: Any) -> None:
            # tensorboardX holds on to a file writer after the script has dropped its SummaryWriter.
            if own.file_writer in self._known:
                self._known[own.file_writer].owner = weakref.ref(own)

        self._capture.wrap(cls, "__init__", made)
        self._capture.wrap(cls, "add_embedding", lambda *_, **__: self._capture.leave_out("embeddings"))

    def _follow_tensorflow(self, module: ModuleType) -> None:
        """Wrap the writer classes, not the function that makes them, which `tf.summary` may have imported already."""

        def opened(_: None, own: Any, /, *args: Any, **kwargs: Any) -> None:
            self._follower.follow(own, (kwargs.get("init_op_fn") or args[1]).keywords)

        for name in ("_ResourceSummaryWriter", "_LegacyResourceSummaryWriter"):
            cls = getattr(module, name)
            self._capture.wrap(cls, "__init__", opened)
            for method in ("flush", "close"):
                self._capture.wrap(cls, method, lambda *_: self._follower.read())
