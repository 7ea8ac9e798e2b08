"""Settings: from arguments, then `TRACKHUB_*` variables, then `[tool.trackhub]` in `pyproject.toml`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._base.secrets import mask_text
from trackhub._setup.home import launch_folder, outside_scratch_copy
from trackhub._values.params import plain, text_of

TrackerOptions = dict[str, dict[str, Any]]


class MadeUpName(str):
    """A name that a framework or an SDK chose, and not the user. It names a new run, and never forks or renames one."""

    __slots__ = ()


class Settings(Struct, frozen=True, kw_only=True):
    project: str | None = None
    name: str | None = None
    made_up_name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] | None = None
    trackers: TrackerOptions | None = None
    """None means that the installed trackers are discovered."""
    file_options: TrackerOptions = {}
    dir: Path
    rank: int | None = None
    strict: bool = False
    timeout: float = 30.0
    disabled: bool = False
    console: bool = True
    send_console: bool | None = None
    """With None, a continued run does as it did before, and a new run does not send its console."""
    send_diff: bool = False


def load(**arguments: Any) -> Settings:
    home = launch_folder()
    path, table = _read_pyproject(home)
    if unknown := sorted(table.keys() - _PARSERS.keys()):
        raise SetupError(
            f"[tool.trackhub] in {path} has no setting {unknown[0]!r}. {suggest(unknown[0], _PARSERS)}"
        )
    from_file = {key: parse(key, value, f"{key} in {path}") for key, value in table.items()}
    if path and "dir" in from_file:
        from_file["dir"] = path.parent / from_file["dir"]

    found = dict(from_file)
    if isinstance(arguments.get("name"), MadeUpName):
        found["made_up_name"] = text_of(str(arguments.pop("name")))
    for key in _PARSERS:
        variable = f"TRACKHUB_{key.upper()}"
        if arguments.get(key) is not None:
            found[key] = parse(key, arguments[key], f"{key}=")
        elif text := os.environ.get(variable, "").strip():
            found[key] = parse(key, text, variable)

    file_options = from_file.get("trackers", {})
    if "trackers" in found:
        found["trackers"] = {
            name: file_options.get(name, {}) | own for name, own in found["trackers"].items()
        }
    found["dir"] = outside_scratch_copy(Path(os.path.abspath(home / found.get("dir", ".trackhub"))))
    return Settings(**found, file_options=file_options)


def parse(key: str, value: Any, origin: str) -> Any:
    parser, expected = _PARSERS[key]
    try:
        return parser(value)
    except (TypeError, ValueError):
        raise SetupError(f"{origin} must be {expected}; got {plain(value)!r}.") from None


def _read_pyproject(here: Path) -> tuple[Path | None, dict[str, Any]]:
    candidates = (folder / "pyproject.toml" for folder in (here, *here.parents))
    path = next((each for each in candidates if os.path.isfile(each) and os.access(each, os.R_OK)), None)
    data = path.read_bytes() if path else b""
    # A file that does not mention trackhub is not parsed, so that its errors cannot stop a run.
    if b"trackhub" not in data.replace(b"\0", b""):
        return None, {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table = tomllib.loads(data.decode("utf-8-sig")).get("tool", {}).get("trackhub", {})
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    if not isinstance(table, dict):
        raise SetupError(f"tool.trackhub in {path} must be a table: [tool.trackhub].")
    return path, table


def _text(value: Any) -> str:
    if isinstance(value, (Mapping, list, tuple, set, bool)) or not text_of(value).strip():
        raise ValueError
    return text_of(value)


def _label(value: Any) -> str:
    return mask_text(_text(value))


def _tags(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise TypeError
    items = value.split(",") if isinstance(value, str) else value
    return tuple(dict.fromkeys(tag for item in items if (tag := mask_text(text_of(item)).strip())))


def _trackers(value: Any) -> TrackerOptions:
    if isinstance(value, str):
        value = [] if value.strip().lower() == "none" else re.findall(r"""[^\s,;'"\[\]]+""", value)
    pairs: Iterable[tuple[Any, Any]]
    pairs = value.items() if isinstance(value, Mapping) else ((name, None) for name in value)
    trackers = {}
    for name, options in pairs:
        if not isinstance(name, str) or not (options is None or isinstance(options, (Mapping, bool))):
            raise TypeError
        if options is not False:
            trackers[name.strip().lower()] = dict(options) if isinstance(options, Mapping) else {}
    return trackers


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError
    return word in ("1", "true", "yes", "on")


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not float(value) >= 0:
        raise ValueError
    return min(float(value), 1e9)


def _rank(value: Any) -> int:
    # Trainers use -1 for "not distributed".
    return max(int(value), 0)


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "project": (_text, "a name"),
    "name": (_label, "a name"),
    "group": (_label, "a name"),
    "tags": (_tags, "a list of words"),
    "trackers": (_trackers, "a list of names, or a dict from name to options (objects go in plugins=)"),
    "dir": (lambda value: Path(value).expanduser(), "a path"),
    "rank": (_rank, "a whole number"),
    "strict": (_switch, "true or false"),
    "timeout": (_seconds, "a number of seconds"),
    "disabled": (_switch, "true or false"),
    "console": (_switch, "true or false"),
    "send_console": (_switch, "true or false"),
    "send_diff": (_switch, "true or false"),
}
