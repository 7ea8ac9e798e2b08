"""Keras: a callback for each model that is fitted."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trackhub._capture import session
from trackhub.sources import Capture

_ATTRIBUTE = "_trackhub_callback"


def wrap(keras: ModuleType, capture: Capture) -> None:
    if int(keras.__version__.partition(".")[0]) < 3:
        return  # Older Keras has no adapter, but what its TensorBoard callback writes is still captured.
    for name in ("fit", "evaluate"):
        setattr(keras.Model, name, _with_callback(getattr(keras.Model, name), capture))


def _with_callback(method: Callable[..., Any], capture: Capture) -> Callable[..., Any]:
    position = list(inspect.signature(method).parameters).index("callbacks") - 1
    is_fit = method.__name__ == "fit"

    @functools.wraps(method)
    def wrapper(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        attached = None
        with capture.guard("A Keras training"):
            own = args[position] if len(args) > position else kwargs.get("callbacks")
            if attached := _callback_for(model, own, is_fit):
                callbacks = [*(own if isinstance(own, (list, tuple)) else [own] * bool(own)), attached]
                if len(args) > position:
                    args = (*args[:position], callbacks, *args[position + 1 :])
                else:
                    kwargs["callbacks"] = callbacks
        try:
            return method(model, *args, **kwargs)
        except BaseException as error:  # Keras tells its callbacks of no exception.
            if attached and is_fit:
                with capture.guard("The end of a training"):
                    attached.fail(error)
            raise

    return wrapper


def _callback_for(model: Any, own: Any, is_fit: bool) -> Any:
    # If `own` is a `CallbackList`, this is a fit's validation, and the list has the callback already.
    if not session.current() or hasattr(own, "callbacks") or not (is_fit or _ATTRIBUTE in vars(model)):
        return None
    from trackhub._capture.frameworks.keras_callback import AttachedCallback, TrackhubCallback

    if any(isinstance(each, TrackhubCallback) for each in (own if isinstance(own, (list, tuple)) else [own])):
        session.launched().stop_capturing()
        return None
    callback = vars(model)[_ATTRIBUTE] = vars(model).get(_ATTRIBUTE) or AttachedCallback()
    if is_fit:
        callback.announce()
    return callback
