"""Checking the options and their variables. No message quotes the URL, since anyone who has it can post."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from trackhub.plugin import SetupError

URL_VARIABLE = "TRACKHUB_WEBHOOK_URL"
EVENTS = ("failed", "killed", "stalled", "nan", "alert", "finished")
_STALL_SECONDS = 1800.0


def checked_url(given: object) -> str:
    url = str(given or os.environ.get(URL_VARIABLE, "")).strip().strip("\"'")
    if not url:
        raise SetupError(f"webhook needs a URL. Set {URL_VARIABLE}, or give the option url.")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and re.fullmatch("[!-~]+", url)
        ):
            return url
    raise SetupError("The webhook's URL must be an http:// or https:// address in ASCII, without spaces.")


def checked_stall(given: float | str | None) -> float:
    if given is None:
        given = os.environ.get("TRACKHUB_WEBHOOK_STALL", "").strip() or _STALL_SECONDS
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(given, bool) and float(given) > 0:
            return min(float(given), 1e9)
    raise SetupError(
        f"The webhook's stall (TRACKHUB_WEBHOOK_STALL) must be a number of seconds above 0; got {given!r}."
    )


def checked_events(given: Iterable[str] | str | None) -> list[str]:
    if given is None:
        given = os.environ.get("TRACKHUB_WEBHOOK_EVENTS", "").strip() or EVENTS
    words = re.findall(r"""[^\s,;'"\[\]]+""", given) if isinstance(given, str) else given
    events = [str(word).lower() for word in words]
    if unknown := [each for each in events if each not in EVENTS]:
        raise SetupError(f"webhook has no event {unknown[0]!r}. Choose from {', '.join(EVENTS)}.")
    return events
