"""Recognising secrets in a text: by the name before them, by their place in a URI, or by their shape."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from trackhub._base.secret_names import Secrecy, is_secret, looks_random, secrecy

# How the tokens of well-known services begin.
_PREFIXES = (
    *("AIza", "AKIA", "ASIA", "dapi", "ghp_", "gho_", "ghr_", "ghs_", "ghu_", "github_pat_", "glpat-", "gsk_"),
    *("hf_", "npm_", "nvapi-", "pypi-", "sk-", "sk_live_", "wandb_v1_", "xai-", "xoxb-", "xoxp-"),
)  # fmt: skip
# A token may also follow the `\n` of a string that was printed with `repr`.
_TOKEN = rf"(?a)(?:(?<![\w-])|(?<=\\n))(?:{'|'.join(_PREFIXES)})([\w-]{{16,}})"
# Each pattern comes with a cue, a string that every match contains. The pattern's group is the secret.
# Few texts have a cue, so a pattern is compiled only when it is needed.
_PLACES = [
    # A database's password may hold a slash, but `host:8080/a@b` has no password.
    ("://", r"://[^/\s:@]*:([^\s/]+|(?!\d*/)[^\s@]+)@"),
    ("://", r"https?://([\w-]{20,})@"),
    ("://", r"://(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"),
    ("://", r"[?&;](?i:sig|(?:[a-z-]{1,20}-)?signature)=([^\s&\"']+)"),
    ("eyJ", r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"),
    ("Bearer ", r"Bearer ([\w.~+/-]{16,}=*)"),
    ("PRIVATE KEY", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(.+?)(?:-----END|\Z)"),
]

# A name before its value: `a=b`, `"a": b`, `a: b` or `--a b`.
_NAME = re.compile(r"""(?<![\w.-])(?:(--[\w.-]+) +(?!-)|([\w.-]+)(?:["']? *(=) *|["'] *: *| *: +))""")
_QUOTED = r"""(?:"([^"]*)"|'([^']*)'|(\[[^\]]*\])|"""
_SCHEME = r"(?:(?i:bearer|basic|token) )?"
_ASSIGNED = rf"""{_QUOTED}({_SCHEME}[^\s&;,"'=][^\s&;,"']*))"""
_LABELLED = rf"{_QUOTED}({_SCHEME}[^\s,]+))"

_NO_PART_OF_A_WORD = b"0123456789" + bytes(range(128, 256))
_SHAPE_CUES = {*(cue for cue, _ in _PLACES), *(prefix.replace("1", "") for prefix in _PREFIXES)}
# Each cue is part of a secret's name. It comes with a pattern for the rest of such a name, up to its `=` or `:`.
_NAME_CUES = [
    (word, rf"{word}{rest}(?:[_.-][a-z]{{2,7}})?[^a-z=:]{{0,20}}[=:]")
    for word, rest in [
        *((word, "s?") for word in ("key", "token", "pwd", "secret", "credential", "jwt", "webhook", "pat")),
        ("pass", "(?:phrase|word|wd)?s?"),
        ("auth", "(?:orization)?"),
    ]
]


def secret_spans(text: str) -> list[tuple[int, int]]:
    """Return where the secrets are, in order. Spans may overlap."""
    if not _has_cue(text):
        return []
    spans = [
        found.span(1)
        for cue, place in _PLACES
        if cue in text
        for found in re.finditer(place, text, re.DOTALL)
    ]
    spans += [found.span() for found in re.finditer(_TOKEN, text) if looks_random(found[1])]
    offset = 0
    for line in text.split("\n"):
        if _has_cue(line):
            spans += [(offset + start, offset + end) for start, end in _named_spans(line)]
        offset += len(line) + 1
    return sorted(spans)


def _named_spans(line: str) -> Iterator[tuple[int, int]]:
    for named in _NAME.finditer(line):
        flag, name, equals = named.groups()
        if secrecy(flag or name) is Secrecy.NONE:
            continue
        if found := re.compile(_ASSIGNED if equals else _LABELLED).match(line, named.end()):
            group = found.lastindex or 0
            # An unquoted value may stand last in a call or a dict.
            value = found[group].rstrip(")}]") if group == 4 else found[group]
            if is_secret(flag or name, value):
                yield found.start(group), found.start(group) + len(value)


def _has_cue(text: str) -> bool:
    """Whether a text may hold a secret at all. This check is quick enough to run on every `print`."""
    # Without their digits and progress bars, the lines of a training loop are all the same, so the answer is cached.
    shape = text.encode("utf-8", "surrogatepass").translate(None, _NO_PART_OF_A_WORD)
    return _shape_has_cue(shape) if len(shape) < 500 else _shape_has_cue.__wrapped__(shape)


@functools.lru_cache(maxsize=256)
def _shape_has_cue(shape: bytes) -> bool:
    text = shape.decode()
    low = text.lower()
    # A loop of `in` is several times quicker than one search for all the words.
    for word, pattern in _NAME_CUES:
        if word in low and ("--" in low or re.search(pattern, low)):
            return True
    return any(map(text.__contains__, _SHAPE_CUES))
