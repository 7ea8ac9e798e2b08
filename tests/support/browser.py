"""Opening a file in headless Chromium, with no network."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def chromium():
    found = next(filter(None, map(shutil.which, ["google-chrome", "chromium", "chromium-browser"])), None)
    assert found, "This needs Chrome or Chromium on the path. On Debian, run .ci/install-chromium."
    with sync_playwright() as playwright:
        # As root, Chromium starts only without its sandbox.
        yield playwright.chromium.launch(
            executable_path=found, chromium_sandbox=os.geteuid() != 0, args=["--disable-gpu", *_QUIET]
        )


def open_report(browser, path):
    """Return the page once a chart is drawn, and a list that gathers its errors, dialogs and requests."""
    page, address, faults = (
        browser.new_page(offline=True, viewport={"width": 1400, "height": 1500}),
        Path(path).absolute().as_uri(),
        [],
    )
    page.set_default_timeout(120_000)
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url != address and faults.append(request.url))
    page.goto(address)
    page.wait_for_selector(".scatterlayer .trace", state="attached")
    return page, faults


def traces(page, chart):
    """The x and y of each line that the chart of that name shows now."""
    return page.evaluate(
        """name => [...document.querySelectorAll("figure")]
            .find((each) => each.querySelector("h3").textContent === name)
            .querySelector(".plot").data.map(({x, y, fill}) => ({x, y, fill}))""",
        chart,
    )
