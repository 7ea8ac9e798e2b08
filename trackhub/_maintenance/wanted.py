"""Which of a run's files or rich values a name given to `trackhub fetch` means."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._reading.outline import GROWING_TABLE, LoggedFile, LoggedValue, Outline

_Test = Callable[[LoggedFile], bool]


def default_file(outline: Outline) -> LoggedFile:
    """The best checkpoint, else the model, else the last checkpoint."""
    models = [each for each in outline.files.values() if each.file.type == "model"]
    tests: list[_Test] = [
        lambda each: each.slot == "best",
        lambda each: "best" in _versions(each),
        lambda each: not each.slot and each.file.name == "model",
        lambda each: not each.slot,
        lambda each: each.slot == "last",
    ]
    if found := _first(models, tests, "Several are candidates for the best weights"):
        return found
    others = f" Name what to fetch. {suggest('', _names(outline))}" if _names(outline) else ""
    raise SetupError(f"{outline.identity.name} has no checkpoint or model.{others}")


def newest_export(outline: Outline) -> LoggedFile | None:
    """The model that `log_model()` logged last."""
    files = list(outline.files.values())
    return _first(files, [lambda each: "exported_with" in each.file.metadata], "The run has several models")


def named(outline: Outline, name: str) -> LoggedFile | list[LoggedValue] | str:
    """A file, or a rich value, or all those of a gallery, or the name of a growing table.

    After a colon may come a slot, an alias or a step."""
    stem, _, version = name.rpartition(":")
    tests: list[_Test] = [
        lambda each: each.file.name == name and not each.slot,
        lambda each: each.file.name == name and each.slot == "best",
        lambda each: each.file.name == name,
        lambda each: each.file.name == stem and version in (*_versions(each), str(each.file.step)),
    ]
    short_forms: list[_Test] = [
        lambda each: each.slot == name,
        lambda each: name in _versions(each),
        lambda each: each.file.filename == name and each.slot in (None, "newest"),
    ]
    files, doubt = list(outline.files.values()), f"{name!r} can mean several files"
    found = (
        _first(files, tests, doubt)
        or next((name for each in outline.media if (each.name, each.kind) == (name, GROWING_TABLE)), None)
        or _values(outline, name, None)
        or _values(outline, stem, version)
        or _first(files, short_forms, doubt)
    )
    if found:
        return found
    own = [
        version for each in files if each.file.name == stem for version in _versions(each) or [each.file.step]
    ]
    own += [each.step for each in _gallery(outline, stem)]
    if versions := list(dict.fromkeys(map(str, own))):
        raise SetupError(f"{stem!r} has no version {version!r}. Its newest are: {', '.join(versions[-20:])}.")
    raise SetupError(
        f"{outline.identity.name} has no file or rich value {name!r}. {suggest(name, _names(outline))}"
    )


def reference(logged: LoggedFile) -> str:
    """What to type for the newest version of this file."""
    return f"{logged.file.name}:{logged.slot}" if logged.slot else logged.file.name


def _versions(logged: LoggedFile) -> Sequence[str | int]:
    return (logged.slot,) if logged.slot else logged.file.aliases


def _first(files: Sequence[LoggedFile], tests: Sequence[_Test], doubt: str) -> LoggedFile | None:
    """The newest file to pass the first test that any passes. To pick among several names would be a guess."""
    for test in tests:
        newest = {each.file.name: each for each in files if test(each)}
        if len({each.file.token for each in newest.values()}) > 1:
            raise SetupError(f"{doubt}. Name one: {', '.join(map(reference, list(newest.values())[-20:]))}")
        if newest:
            return newest.popitem()[1]
    return None


def _gallery(outline: Outline, name: str) -> list[LoggedValue]:
    member = re.compile(rf"{re.escape(name)}/\d+")
    own = [each for each in outline.media if each.name == name]
    return own or [each for each in outline.media if member.fullmatch(each.name)]


def _values(outline: Outline, name: str, step: str | None) -> list[LoggedValue]:
    values = _gallery(outline, name)
    step = str(max((each.step for each in values), default=0)) if step is None else step
    return list({each.name: each for each in values if str(each.step) == step}.values())


def _names(outline: Outline) -> set[str]:
    return {*map(reference, outline.files.values()), *(each.name for each in outline.media)}
