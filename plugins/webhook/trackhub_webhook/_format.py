"""An event as the JSON that is posted."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from typing import Any, TypedDict

from trackhub.plugin import TrackerRun

_LONGEST_NAME = 200
_LONGEST_MESSAGE = 2000
# Chat programs turn these into mentions and links, some even inside code. A zero-width space prevents that.
_MENTION_OR_LINK = re.compile(r"(?<!\w)@(?=\w)|:(?=//)|(?<=www)(?=\.)|\](?=\()")


class Event(TypedDict):
    key: str
    """Identifies the event, so that it is posted once even if it is delivered again."""
    event: str
    headline: str
    """The words after the run's name, such as "was killed". The plugin writes them, so they are not escaped."""
    message: str
    """Text from the user's run, such as an alert or an error. It is escaped before it is shown."""
    step: int
    time: float


def payload(run: TrackerRun, event: Event) -> dict[str, Any]:
    links = run.links
    name = " ".join(f"{run.project}/{run.name}".split())[:_LONGEST_NAME]
    lines = [f"Run `{_as_text(name)}` {event['headline']} at step {event['step']:,}."]
    if message := event["message"][:_LONGEST_MESSAGE]:
        lines.append(f"```\n{_as_text(message)}\n```")
    return {
        "text": "\n".join([*lines, *_web_links(links), f"`trackhub show {run.id}`"]),
        "event": event["event"],
        "message": message or None,
        "step": event["step"],
        "time": event["time"],
        "run": {
            "id": run.id,
            "name": run.name,
            "project": run.project,
            "group": run.group,
            "tags": run.tags,
            "host": run.environment.get("host"),
        },
        "links": links,
    }


def _as_text(text: str) -> str:
    """Escape text for use inside a code span, so that it cannot close the span or become a mention or a link."""
    text = _MENTION_OR_LINK.sub(lambda found: found[0] + "\N{ZERO WIDTH SPACE}", text.replace("`", "'"))
    return html.escape(text, quote=False)


def _web_links(links: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: {html.escape(link, quote=False)}"
        for name, link in links.items()
        if re.fullmatch(r"https?://\S+", link)
    ]
