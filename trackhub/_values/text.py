"""Plain text."""

from __future__ import annotations

from typing import Any

from trackhub._base.messages import encodable
from trackhub._base.public import public
from trackhub._base.secrets import mask_text
from trackhub._values.base import Content, Value, refuse_past

MAX_CHARACTERS = 20_000_000


class TextContent(Content, frozen=True):
    text: str


@public("trackhub")
class Text(Value):
    """Text that is shown as it is, never as Markdown or HTML."""

    __content_type__ = TextContent

    def __init__(self, text: str) -> None:
        self._fill(_convert, text)

    @property
    def _own(self) -> TextContent:
        content: TextContent = self._checked()
        return content

    @property
    def text(self) -> str:
        return self._own.text

    def _describe(self) -> str:
        return repr(self.text[:40])


def _convert(text: Any) -> TextContent:
    if not isinstance(text, str):
        raise ValueError(f"its input is of type {type(text).__name__}. Pass a string, or use a Table.")
    refuse_past(MAX_CHARACTERS, len(text), "characters", "Write it to a file for run.log_artifact().")
    return TextContent(text=mask_text(encodable(text)))
