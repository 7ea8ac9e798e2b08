"""Telling from a name and its value whether a param, flag or variable holds a secret.

Some names settle it, such as `password`. Others are as common for data as for credentials: a language model's config
is full of tokens and keys. There the value decides.
"""

from __future__ import annotations

import enum
import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Matched as endings, for names without a separator, such as PGPASSWORD.
_SECRET_ENDINGS = (
    *("apikey", "apitoken", "authorization", "authtoken", "credential", "jwt"),
    *("passphrase", "passwd", "password", "secret", "webhook"),
)
# Words at the end of a name that say nothing about secrecy, as in HF_TOKEN_WRITE.
_ROLES = frozenset({"base", "dev", "new", "old", "prod", "read", "ro", "rw", "staging", "value", "write"})
# After one of these words, "key", "pass" or "token" means a credential.
_SERVICES = frozenset(
    {"access", "account", "admin", "anthropic", "api", "auth", "bearer", "db", "encryption", "github", "hf"}
    | {"hub", "kaggle", "license", "openai", "private", "refresh", "secret", "smtp", "storage", "wandb"}
)
# After one of these words, "key" or "token" means plain data.
_DATA = frozenset(
    {"audio", "blank", "bos", "cache", "class", "cls", "delimiter", "end", "eod", "eos", "eot", "first"}
    | {"image", "last", "mask", "next", "oov", "pad", "padding", "per", "placeholder", "prefix", "public"}
    | {"sep", "separator", "sos", "special", "start", "stop", "suffix", "unk", "unknown", "video", "vision"}
)

_SWITCHES = frozenset({"", "false", "no", "none", "null", "true", "yes"})
_NUMBER = re.compile(r"[-+]?\d[\d.,_]*(?:e[-+]?\d+)?[a-zµ%/]{0,3}")
# Values that look like entries of a tokenizer's vocabulary: "yes", "Answer:", "[Q]", "<|im_start|>".
_SHORT_WORD = re.compile(r".{0,5}|\W*(?:[^\W\d_]?[^\W\d_A-Z]{0,14}|[A-Z]{0,15})\W*|.*[\s(<\[].*", re.DOTALL)

looks_random = re.compile(r"[A-Za-z0-9]{20}|(?=[A-Za-z]{0,11}\d)(?=\d{0,11}[A-Za-z])[A-Za-z0-9]{12}").search
"""Finds a stretch that is too long, or too mixed, to be a word."""


class Secrecy(enum.Enum):
    """Which values are secret under a name."""

    NONE = enum.auto()
    RANDOM_ONES = enum.auto()
    ALL_BUT_WORDS_AND_NUMBERS = enum.auto()
    ALL_BUT_NUMBERS = enum.auto()
    ALL = enum.auto()


@functools.lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    words = ["", "", *(word.lower() for word in _WORD.findall(name[-100:]))]
    while words[-1] in _ROLES or words[-2:] == ["webhook", "url"]:
        words.pop()
    before, last = words[-2], words[-1]
    singular = last.removesuffix("s")
    if singular.endswith(_SECRET_ENDINGS) or (last == "pwd" and before):
        return Secrecy.ALL
    if singular == "token" and before in _SERVICES:
        return Secrecy.ALL_BUT_NUMBERS
    if (singular == "key" or last == "pass") and before in _SERVICES:
        return Secrecy.ALL
    if last in ("auth", "pass") and not before:
        return Secrecy.ALL_BUT_NUMBERS
    if before in _DATA:
        return Secrecy.NONE
    # In capitals, "PASS" is a variable's password. In a param it may be a forward pass.
    if last in ("auth", "token") or (last in ("pass", "pat") and name.isupper()):
        return Secrecy.ALL_BUT_WORDS_AND_NUMBERS
    return Secrecy.RANDOM_ONES if singular == "key" or last in ("pass", "pat") else Secrecy.NONE


def is_secret(name: str, value: str) -> bool:
    level = secrecy(name)
    if level is Secrecy.NONE or value.lower() in _SWITCHES:
        return False
    if level is Secrecy.ALL:
        return True
    if level is Secrecy.RANDOM_ONES:
        return bool(looks_random(value))
    if _NUMBER.fullmatch(value):
        return False
    return level is Secrecy.ALL_BUT_NUMBERS or not _SHORT_WORD.fullmatch(value)
