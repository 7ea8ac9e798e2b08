"""Which of a run's files or rich values a name given to `trackhub fetch` means."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._reading.outline import GROWING_TABLE, LoggedFile, LoggedValue, Outline

_Test = Callable[[LoggedFile], bool]
_IS_BEST: list[_Test] = [lambda each: each.slot == "best", lambda each: "best" in _versions(each)]
_SEVERAL_BEST = "Several are candidates for the best weights"


def default_file(outline: Outline) -> LoggedFile:
    """The best checkpoint, else the model, else the last checkpoint."""
    tests: list[_Test] = [
        *_IS_BEST,
        lambda each: not each.slot and each.file.name == "model",
        lambda each: not each.slot,
        lambda each: each.slot == "last",
    ]
    if found := _first(_models(outline), tests, _SEVERAL_BEST):
        return found
    others = f" Name what to fetch. {suggest('', _names(outline))}" if _names(outline) else ""
    raise SetupError(f"{outline.identity.name} has no checkpoint or model.{others}")


def default_to_serve(outline: Outline) -> LoggedFile:
    """The best weights, in the form that loads anywhere if `log_model()` has exported them.

    An export from another step may have the best weights, loaded again, or worse ones. Only the user knows.
    """
    exports = [each for each in _models(outline) if "exported_with" in each.file.metadata]
    if not exports:
        return default_file(outline)
    best = _first(_models(outline), _IS_BEST, _SEVERAL_BEST)
    if best and all(each.file.step != best.file.step for each in exports):
        raise SetupError(
            f"The best weights are from step {best.file.step:,}, but log_model() was called at step "
            f"{exports[-1].file.step:,}. Name one: {reference(exports[-1])}, which loads anywhere, or "
            f"{reference(best)}, which only your own code can load."
        )
    tests: list[_Test] = [lambda each: best is None or each.file.step == best.file.step]
    return _first(exports, tests, "The run has several models") or default_file(outline)


def named(outline: Outline, name: str) -> LoggedFile | list[LoggedValue] | str:
    """Return a file, the rich values of one name or gallery, or a growing table's name.

    A slot, an alias or a step may follow the name after a colon."""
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
    files, ambiguity = list(outline.files.values()), f"{name!r} can mean several files"
    found = (
        _first(files, tests, ambiguity)
        or next((name for each in outline.media if (each.name, each.kind) == (name, GROWING_TABLE)), None)
        or _values(outline, name, None)
        or _values(outline, stem, version)
        or _first(files, short_forms, ambiguity)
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
    """Return the name that `trackhub fetch` takes for the newest version of this file."""
    return f"{logged.file.name}:{logged.slot}" if logged.slot else logged.file.name


def _models(outline: Outline) -> list[LoggedFile]:
    return [each for each in outline.files.values() if each.file.type == "model"]


def _versions(logged: LoggedFile) -> Sequence[str | int]:
    return (logged.slot,) if logged.slot else logged.file.aliases


def _first(files: Sequence[LoggedFile], tests: Sequence[_Test], ambiguity: str) -> LoggedFile | None:
    """Try the tests in order, and return the newest file that passes. Refuse to guess among several names."""
    for test in tests:
        newest = {each.file.name: each for each in files if test(each)}
        if len({each.file.token for each in newest.values()}) > 1:
            raise SetupError(
                f"{ambiguity}. Name one: {', '.join(map(reference, list(newest.values())[-20:]))}"
            )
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
