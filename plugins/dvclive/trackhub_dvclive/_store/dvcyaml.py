"""A folder's entries in a dvc.yaml that also belongs to the user.

The SDK's own writer drops every entry that mentions the folder, the user's too, and writes in place.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trackhub.plugin import write_atomically

_SECTIONS = {"params": list, "metrics": list, "plots": list, "artifacts": dict}
_OUTPUTS = re.compile(r"params\.yaml|metrics\.json|plots/(metrics|images|(custom|sklearn)/.*)")


class Entries(NamedTuple):
    """Paths are within the run's folder."""

    params: list[str]
    metrics: list[str]
    plots: dict[str, dict[str, Any] | None]
    artifacts: dict[str, dict[str, Any]]


class UnreadableError(Exception):
    pass


def declare(dvcyaml: Path, folder: Path, entries: Entries, *, prune: bool) -> None:
    """Add the entries. With `prune`, also drop those for files that an earlier run had and this one lacks."""
    text = dvcyaml.read_bytes().decode(errors="surrogateescape") if dvcyaml.exists() else ""
    yaml = _yaml_like(text)
    try:
        document = yaml.load(text)
    except YAMLError as error:
        raise UnreadableError(" ".join(str(error).split())) from error
    comments = text.rstrip("\n") + "\n" if document is None and text.strip() else ""
    document = {} if document is None else document
    if not isinstance(document, dict) or not all(
        isinstance(document.get(section) or kind(), kind) for section, kind in _SECTIONS.items()
    ):
        raise UnreadableError("its sections are not those of a dvc.yaml")
    before = _dump(yaml, document)

    relative = Path(os.path.relpath(folder, dvcyaml.parent)).as_posix()
    prefix = "" if relative == "." else f"{relative}/"
    for section, paths in (("params", entries.params), ("metrics", entries.metrics)):
        _add_to_list(document, section, {prefix + path: None for path in paths})
    _add_to_list(document, "plots", {prefix + path: _escaped(each) for path, each in entries.plots.items()})
    _set_artifacts(document, prefix, folder, entries.artifacts, prune=prune)
    if prune:
        _prune(document, prefix, folder)

    after = _dump(yaml, document)
    if after != before:
        dvcyaml.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(dvcyaml.resolve(), (comments + after).encode(errors="surrogateescape"))


def list_model(dvcyaml: Path, name: str, definition: dict[str, Any]) -> None:
    text = dvcyaml.read_bytes().decode(errors="surrogateescape") if dvcyaml.exists() else ""
    yaml = _yaml_like(text)
    document = yaml.load(text) or {}
    _section(document, "artifacts")[name] = definition
    dvcyaml.write_bytes(_dump(yaml, document).encode(errors="surrogateescape"))


def _yaml_like(text: str) -> YAML:
    """Return a reader and writer that keeps the file's comments, quotes and indentation."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1_000_000
    nested = re.search(r"^[^\s#-].*:\s*\n( +)[^\s#-]", text, re.MULTILINE)
    listed = re.search(r"^( *)[^\s#-].*:\s*\n\1( *)- ", text, re.MULTILINE)
    offset = len(listed[2]) if listed else 0
    yaml.indent(mapping=len(nested[1]) if nested else 2, sequence=offset + 2, offset=offset)
    return yaml


def _dump(yaml: YAML, document: Any) -> str:
    stream = io.StringIO()
    yaml.dump(document, stream)
    return stream.getvalue()


def _section(document: Any, section: str) -> Any:
    if not document.get(section):
        document[section] = _SECTIONS[section]()
    return document[section]


def _split(entry: Any) -> tuple[str, Any]:
    path, definition = next(iter(entry.items())) if isinstance(entry, dict) and entry else (entry, None)
    return os.path.normpath(str(path)), definition


def _add_to_list(document: Any, section: str, definitions: Mapping[str, dict[str, Any] | None]) -> None:
    listed = dict(map(_split, reversed(document.get(section) or [])))
    for path, definition in definitions.items():
        if path not in listed:
            _section(document, section).append({path: definition} if definition else path)
        # An entry that differs in more than its labels is the user's own styling.
        elif (
            definition
            and isinstance(other := listed[path], dict)
            and _without_labels(other) == _without_labels(definition)
        ):
            other.update(definition)


def _without_labels(definition: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key not in ("x_label", "y_label")}


def _set_artifacts(
    document: Any, prefix: str, folder: Path, artifacts: dict[str, dict[str, Any]], *, prune: bool
) -> None:
    def within_folder(entry: Any) -> str | None:
        path = str(entry.get("path")) if isinstance(entry, dict) else ""
        return path.removeprefix(prefix) if path.startswith(f"{prefix}artifacts/") else None

    own_paths = {definition["path"] for definition in artifacts.values()}
    written = set()
    for key, definition in artifacts.items():
        section = _section(document, "artifacts")
        # An entry for a file elsewhere is the user's. One for a copy in the folder may be an earlier run's.
        while key in section and within_folder(section[key]) is None:
            key = f"dvclive/{key}"
        entry = section.setdefault(key, {})
        if entry and "step" not in (entry.get("meta") or {}):
            entry.clear()  # DVCLive wrote it by itself, and it describes other weights.
        if "labels" not in definition:
            entry.pop("labels", None)
        for field, value in _escaped({**definition, "path": prefix + definition["path"]}).items():
            if entry.get(field) != value:
                entry[field] = value
        written.add(key)
    for key, entry in list((document.get("artifacts") or {}).items()):
        path = within_folder(entry)
        # An entry left with a path that is now another version's would give its labels to the wrong file.
        is_superseded = path in own_paths and "step" in (entry.get("meta") or {})
        is_gone = (
            path is not None and (prune or key.rpartition("-")[0] in written) and not _exists(folder, path)
        )
        if key not in written and (is_superseded or is_gone):
            del document["artifacts"][key]
            if not document["artifacts"]:
                del document["artifacts"]


def _exists(folder: Path, artifact: str) -> bool:
    return os.path.lexists(folder / artifact) or os.path.lexists(folder / f"{artifact}.dvc")


def _prune(document: Any, prefix: str, folder: Path) -> None:
    for section in ("params", "metrics", "plots"):
        for index, entry in reversed(list(enumerate(document.get(section) or []))):
            path, definition = _split(entry)
            within = path.removeprefix(prefix)
            is_output = path.startswith(prefix) and _OUTPUTS.fullmatch(within)
            is_styled = within == "plots/metrics" and definition != {"x": "step"}
            if is_output and not is_styled and not (folder / within).exists():
                del document[section][index]
                if not document[section]:
                    del document[section]


def _escaped(value: Any) -> Any:
    """DVC expands "${...}" in dvc.yaml, and one unknown name there stops all of its commands."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
