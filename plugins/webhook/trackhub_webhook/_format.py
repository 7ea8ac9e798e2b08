"""An event as the JSON that is posted."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from typing import Any, TypedDict

from trackhub.plugin import TrackerRun

_LONGEST_NAME = 200
_LONGEST_MESSAGE = 2000
# Chat programs make mentions and links of these, some even within code. A space without width breaks them up.
_LIVE = re.compile(r"(?<!\w)@(?=\w)|:(?=//)|(?<=www)(?=\.)|\](?=\()")


class Event(TypedDict):
    key: str
    """The same whenever the event is delivered again."""
    event: str
    headline: str
    """What follows the run's name, in the plugin's own words."""
    message: str
    """The user's words."""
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
    """For the inside of a code span, where no markup applies, and which the text must not be able to close."""
    text = _LIVE.sub(lambda found: found[0] + "\N{ZERO WIDTH SPACE}", text.replace("`", "'"))
    return html.escape(text, quote=False)


def _web_links(links: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: {html.escape(link, quote=False)}"
        for name, link in links.items()
        if re.fullmatch(r"https?://\S+", link)
    ]
