"""An input as the journal holds it, whether it comes from the trainer, a capture or an import."""

from __future__ import annotations

import re

from trackhub._base.secrets import mask_text
from trackhub._contract.data import Input
from trackhub._values.params import text_of

# Every bundled tracker stores a text of this length without cutting it.
_LONGEST = 250


def plain_input(name: str | None, type: str, uri: str, digest: str | None) -> Input:
    uri = mask_text(text_of(uri))
    name = name or re.split(r"[?#]", uri)[0].rstrip("/").rpartition("/")[2] or uri
    return Input(
        name=mask_text(text_of(name))[:_LONGEST],
        type=text_of(type)[:_LONGEST],
        uri=uri,
        digest=text_of(digest)[:_LONGEST] if digest else None,
    )
