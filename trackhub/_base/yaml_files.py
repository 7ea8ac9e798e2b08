"""Reading untrusted YAML as plain data."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal

from trackhub._base.public import public

_MOST_BYTES = 5_000_000
_MOST_VALUES = 200_000
_DEEPEST = 50
# PyYAML follows YAML 1.1. It reads `1e-3` as text, `no` as a boolean, and `1:30` as a number in base 60.
_EXPONENT = re.compile(r"-?\d+e[-+]\d+")
TEXT_IN_1_2 = re.compile(r"(?i)yes|no|on|off|.*:.*")


@public("trackhub.sources")
def read_yaml(path: Path, *, version: Literal["1.1", "1.2"] = "1.1") -> Any:
    """Return a YAML file as plain data, or raise `ValueError` with its name and the cause.

    No tagged object is constructed: a Python object becomes its fields, and a class its name. The limits are 5 MB,
    50 levels and 200,000 values, counted with aliases expanded.

    `version` is that of the program that wrote the file: 1.1 for PyYAML, and 1.2 for ruamel.yaml. In 1.2, `no` and
    `1:30` are text.
    """
    import yaml

    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES // 10**6} MB")
        data, loader = path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        # The composer recurses and the parser does not, so the depth is checked with the parser first.
        depth = 0
        for event in yaml.parse(data, loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST:
                raise ValueError(f"it is nested more than {_DEEPEST} deep")
        root = yaml.compose(data, loader)
        return root and _Flattener(version).plain(root, ())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path} cannot be read: {' '.join(str(error).split())}") from None


class _Flattener:
    def __init__(self, version: str) -> None:
        from yaml.constructor import SafeConstructor

        self._constructor = SafeConstructor()
        self._version = version
        self._values = 0

    def plain(self, node: Any, above: tuple[Any, ...]) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or len(above) > _DEEPEST:
            raise ValueError(f"its aliases make more than {_MOST_VALUES:,} values or {_DEEPEST} levels")
        if node in above:
            return "<cycle>"
        above = (*above, node)
        if node.id == "sequence":
            return [self.plain(item, above) for item in node.value]
        if node.id == "mapping":
            merged: dict[str, Any] = {}
            own = {}
            for key, inner in node.value:
                value = self.plain(inner, above)
                if key.tag.endswith(":merge"):
                    for base in value if isinstance(value, list) else [value]:
                        merged = (base if isinstance(base, dict) else {}) | merged
                else:
                    own[key.value if key.id == "scalar" else str(self.plain(key, above))] = value
            return merged | own
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if kind == "str" and not node.style and _EXPONENT.fullmatch(node.value):
            return float(node.value)
        if self._version == "1.2" and TEXT_IN_1_2.fullmatch(node.value):
            return node.value
        if kind in ("null", "bool", "int", "float"):
            try:
                return self._constructor.construct_object(node)
            except (LookupError, ValueError):
                return node.value
        return kind.partition(":")[2] if kind.startswith(("python/name:", "python/module:")) else node.value
