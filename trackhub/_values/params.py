"""Turning any config into plain JSON values, with its secrets masked."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence, Set
from typing import Any

from trackhub._base import messages
from trackhub._base.messages import encodable
from trackhub._base.secret_names import Secrecy, is_secret, looks_random, secrecy
from trackhub._base.secrets import MASK, mask_arguments, mask_known, mask_named, remember
from trackhub._values.limits import Allowance, TooLarge, Warn, spare_name

_MOST_ARRAY_ITEMS = 1000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def text_of(value: Any) -> str:
    """Return a name or a path as a plain string that UTF-8 can encode."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else value.name
    text = os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)
    return encodable(text)


def plain_params(config: Any, warn: Warn) -> dict[str, Any]:
    if config is None:
        return {}
    # Any object's attributes are read as params, but only at the top level: a nested object may be a whole model.
    params = plain(config, warn)
    if not isinstance(params, dict) and hasattr(config, "__dict__"):
        owners = [config] if isinstance(config, type) else [type(config), config]
        params = plain({
            key: value
            for owner in owners
            for key, value in vars(owner).items()
            if not key.startswith("_") and not (owner is type(config) and hasattr(value, "__get__"))
        }, warn)  # fmt: skip
    if isinstance(params, dict):
        _keep_names_apart(params, warn)
        return params
    warn(f"Params must be a dict, a dataclass or the like; got {type(config).__name__}, which is left out.")
    return {}


def remember_secrets(config: Any) -> None:
    plain_params(config, lambda _: None)


def plain(value: Any, warn: Warn = messages.warn) -> Any:
    """Return JSON values, with their secrets masked."""
    # Masking by value is a second pass, since a secret can appear before the param whose name marks it as one.
    return _without_known_secrets(plain_options(value, warn))


def plain_options(value: Any, warn: Warn = messages.warn) -> Any:
    """Like `plain`, but known secrets are not masked inside other text, so a tracker's paths and URIs stay usable."""
    try:
        return _Converter(warn).plain(value, "", ())
    except TooLarge:
        return f"<{type(value).__name__}>"


class _Converter:
    """Converts one config. `prefix` is the path of keys to a value, and `above` has the ids of its containers."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._allowance = Allowance(warn)

    def plain(self, value: Any, prefix: str, above: tuple[int, ...]) -> Any:
        if id(value) in above:
            return "<cycle>"
        try:
            return self._convert(value, prefix, above)
        except TooLarge:
            raise
        except Exception:
            return f"<{type(value).__name__}>"

    def _convert(self, value: Any, prefix: str, above: tuple[int, ...]) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, enum.Enum):
            return text_of(value)
        if isinstance(value, int):
            return int(value) if -(2**63) <= value < 2**63 else str(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, (str, bytes, os.PathLike)):
            return self._text(os.fspath(value))
        if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
            return f"{value.__module__}.{value.__qualname__}"
        if (fields := _fields(value)) is not None:
            return self._dict(fields, prefix, (*above, id(value)))
        if isinstance(value, (Set, Sequence)) and not isinstance(value, range):
            self._allowance.take_keys(len(value), len(above))
            items = [self.plain(item, prefix, (*above, id(value))) for item in value]
            if isinstance(value, Set):
                return sorted(items, key=lambda item: (type(item).__name__, str(item)))
            return mask_arguments(items) if all(isinstance(item, str) for item in items) else items
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            if math.prod(value.shape) > _MOST_ARRAY_ITEMS:
                return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
            return self.plain(value.tolist(), prefix, above)
        # Drop the memory address from a repr, so that the same config reads the same in every run.
        return _ADDRESS.sub("", self._text(str(value)))

    def _text(self, value: str | bytes) -> str:
        self._allowance.take_text(len(value))
        return mask_named("", text_of(value))

    def _dict(self, fields: Mapping[Any, Any], prefix: str, above: tuple[int, ...]) -> dict[str, Any]:
        allowance, depth = self._allowance, len(above) - 1
        result: dict[str, Any] = {}
        for key, value in allowance.items(fields, depth):
            used, refusals = allowance.used, allowance.refusals
            try:
                allowance.take_name(prefix, key)
                name = text_of(key)
                converted = _masked(name, self.plain(value, f"{prefix}{name}/", above))
            except TooLarge as error:
                allowance.refuse(prefix, key, error, used, depth)
                continue
            if converted == {} and allowance.refusals > refusals:
                continue  # Every key of this dict was refused, and `{}` would say that it was empty.
            if name in result:  # Two keys can have one name, as 1 and "1" do.
                name = spare_name(name, result, self._warn)
            result[name] = converted
        return result


def _masked(key: str, value: Any) -> Any:
    if secrecy(key) is Secrecy.NONE:
        return value
    if not isinstance(value, (dict, list)):
        return mask_named(key, str(value)) if is_secret(key, str(value)) else value
    secrets = [leaf for leaf in _leaves(value) if is_secret(key, leaf)]
    for secret in secrets:
        # A dict of credentials also has ordinary words, such as a region, which must stay readable elsewhere.
        if isinstance(value, list) or looks_random(secret):
            remember(secret)
    return MASK if secrets else value


def _leaves(value: Any) -> list[str]:
    if not isinstance(value, (dict, list)):
        return [str(value)]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]


def _without_known_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_known_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_known_secrets, value))
    return mask_known(value) if isinstance(value, str) else value


def _keep_names_apart(params: dict[str, Any], warn: Warn) -> None:
    """Rename params whose flat names clash, as in `{"opt/lr": 1, "opt": {"lr": 2}}`. Trackers join keys with "/"."""
    leaves: list[tuple[str, dict[str, Any], str]] = []
    levels = [("", params)]
    # Level by level, so that the less nested value keeps the name, whatever the order of the keys.
    for prefix, holder in levels:
        for key, value in holder.items():
            if isinstance(value, dict) and value:
                levels.append((f"{prefix}{key}/", value))
            else:
                leaves.append((prefix, holder, key))
    taken = {prefix + key for prefix, _, key in leaves} | {prefix[:-1] for prefix, _ in levels}
    first: dict[str, Any] = {}
    for prefix, holder, key in leaves:
        value = holder[key]
        if (other := first.setdefault(prefix + key, value)) is not value and other != value:
            taken.add(spare := spare_name(prefix + key, taken, warn))
            holder[spare.removeprefix(prefix)] = holder.pop(key)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.DictConfig):
        # Resolve key by key, so that a missing value or a broken interpolation does not lose the other keys.
        written = omegaconf.OmegaConf.to_container(value, resolve=False)
        return {key: _resolved(value, key, as_written) for key, as_written in written.items()}
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    kind = type(value)
    if hasattr(kind, "model_fields"):
        return dict(value)
    names = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None)
    names = names or [field.name for field in getattr(kind, "__attrs_attrs__", ())]
    if names:
        return {name: getattr(value, name) for name in names}
    if kind.__name__.endswith("Namespace"):
        return dict(vars(value))
    if hasattr(value, "to_dict") and not hasattr(value, "shape"):
        return dict(value.to_dict())
    return None


def _resolved(config: Any, key: Any, as_written: Any) -> Any:
    try:
        return config[key]
    except Exception:
        return as_written
