"""The tags in which trackhub keeps its bookkeeping.

Their keys are the same in every run, since `search_runs()` makes a column of each key that any run has. So
whatever goes by a name is an entry in a ledger: a JSON object in a tag, which continues in `<tag>.2` and so on
when it is full. Only one thread writes to each ledger.

The code knows each tag by its plain name. Where it can, the store has `mlflow.` before that, and MLflow's page
then hides the tag.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

ATTEMPT = "trackhub.attempt"
"""When the newest attempt started."""
SENT = "trackhub.sent"
"""How far the rows of each source have been sent."""
FORGOTTEN = "..."
NOTES = "trackhub.notes"
"""The ledger of names, labels and flags."""
FILES = "trackhub.files"
"""The ledger of each artifact's newest version."""
HAS_MEDIA = "trackhub.has_media"
HAS_OVERFLOW = "trackhub.has_overflow"
"""Set once params or tags have gone to files, since the store had no room for them."""
TAG_LENGTH = "trackhub.tag_length"
TAKES_COLONS = "trackhub.takes_colons"

# The entries of `NOTES`. A key follows those that end in a colon.
CLAIM, LABEL, PAIR, AXIS = "claim:", "label:", "pair:", "axis:"
NAME_HASH, NOTE_WRITER, RETIMED, HAS_GAPS = "name", "noted", "retimed", "has_gaps"

_HIDDEN = "mlflow."
# The other tags are documented, and programs search by them.
_BOOKKEEPING = (ATTEMPT, SENT, NOTES, FILES, HAS_MEDIA, HAS_OVERFLOW, TAG_LENGTH, TAKES_COLONS)


def revealed(stored: Mapping[str, str]) -> dict[str, str]:
    """Where a run has both forms of a tag, the plain one is from a format-1 release, which wrote last."""
    hidden = {key.removeprefix(_HIDDEN): stored[key] for key in stored if key.startswith("mlflow.trackhub.")}
    return hidden | {key: value for key, value in stored.items() if not key.startswith("mlflow.trackhub.")}


def hidden(key: str) -> str:
    return _HIDDEN + key if key.startswith(_BOOKKEEPING) else key


def is_fixed(key: str) -> bool:
    """Whether a key is one of the few that MLflow or trackhub defines, and not made from a name or a number."""
    return bool(re.fullmatch(r"mlflow\..+|trackhub\.\w+:?", key))


def entries(tags: Mapping[str, str], ledger: str) -> dict[str, Any]:
    return {key: value for page in _texts(tags, ledger) for key, value in json.loads(page).items()}


def entry(tags: Mapping[str, str], ledger: str, key: str) -> Any:
    """Return one entry, or None. Only the tags that mention the key are parsed."""
    pages = (json.loads(each) for each in reversed(_texts(tags, ledger)) if text(key) in each)
    return next((page[key] for page in pages if key in page), None)


def section(notes: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in notes.items() if key.startswith(prefix)}


def with_entries(
    tags: Mapping[str, str], ledger: str, changes: Mapping[str, Any], length: int
) -> dict[str, str]:
    """Return the ledger's tags that the changes touch, each up to `length` long. A value of None removes its entry.

    An entry only ever moves to a later tag, and those come first, so that a write that breaks off loses none.
    """
    texts, keys = _texts(tags, ledger) or ["{}"], list(map(text, changes))
    numbers = [n for n, each in enumerate(texts) if n == len(texts) - 1 or any(key in each for key in keys)]
    pages = [json.loads(texts[number]) for number in numbers]
    for key, value in changes.items():
        home = next((page for page in reversed(pages) if key in page), pages[-1])
        if value is not None and home.get(key) == value:
            continue
        for page in pages:
            page.pop(key, None)
        if value is not None:
            roomy = (
                page for page in (home, pages[-1]) if not page or len(text({**page, key: value})) <= length
            )
            if (target := next(roomy, None)) is None:
                pages.append(target := {})
                numbers.append(numbers[-1] + 1)
            target[key] = value
    return {_page_key(ledger, numbers[index]): text(pages[index]) for index in reversed(range(len(pages)))}


def text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _texts(tags: Mapping[str, str], ledger: str) -> list[str]:
    numbers = [
        int(found[1] or 1) for key in tags if (found := re.fullmatch(rf"{ledger}(?:\.(\d{{1,4}}))?", key))
    ]
    return [tags.get(_page_key(ledger, index), "{}") for index in range(max(numbers, default=0))]


def _page_key(ledger: str, index: int) -> str:
    return f"{ledger}.{index + 1}" if index else ledger


def sent_text(positions: Mapping[str, int], length: int) -> str:
    """Return the value of `SENT`. If the sources do not fit, the first give way to the entry `FORGOTTEN`."""
    kept = dict(positions)
    while len(text(kept)) > length:
        del kept[next(source for source in kept if source != FORGOTTEN)]
        kept[FORGOTTEN] = 0
    return text(kept)
