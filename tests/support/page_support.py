"""A browser, and the servers that the page's tests point it at."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

# Only turns a hang into a failure: the ranks and the browser may share two cores.
HANG_TIMEOUT_S = 90
VIEW_TOKEN = "only-looking"
MARKUP = "<b id=injected>bold</b><img src=x>"
LAPTOP = {"width": 1280, "height": 800}

_DROP = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    return !document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""

expect.set_options(timeout=HANG_TIMEOUT_S * 1000)


@contextmanager
def chromium():
    path = shutil.which("chromium")
    if path is None:
        pytest.fail("chromium is not on PATH; on Debian, install it with `sudo apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails its test on an uncaught exception, a breach of the Content-Security-Policy or live MARKUP."""
    errors, messages = [], []
    with browser.new_context(viewport=LAPTOP) as context:
        context.set_default_timeout(HANG_TIMEOUT_S * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: messages.append(message.text))
        yield page
        assert page.locator("#injected").count() == 0
    assert errors + [message for message in messages if "Content Security Policy" in message] == []


def region(within, name):
    return within.get_by_role("region", name=name, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def connection(page):
    return page.get_by_role("status", name="Connection")


def step_heading(page):
    return region(page, "Waterfall").get_by_role("heading", level=2)


def chart(page):
    return page.get_by_role("group", name="Buckets over time")


def drop(page, *files):
    """Drops files, each a name and its bytes. Says whether the page kept the browser from opening them in its place."""
    return page.evaluate(_DROP, [[name, list(content)] for name, content in files])


def rows_of(within):
    """The rows of a table's body that exist now."""
    return within.locator("tbody").get_by_role("row")


def saved_trace_steps(page):
    """Saves a trace, and returns the steps in it."""
    with page.expect_download() as saved:
        button(page, "Trace").click()
    events = json.loads(saved.value.path().read_text())["traceEvents"]
    return sorted({event["args"]["step"] for event in events if event["ph"] == "X"})


def number_in(locator):
    return int(re.sub(r"\D", "", locator.inner_text()))


def wait_for_a_later_step(page):
    heading = step_heading(page)
    earlier = number_in(heading)
    expect(heading).not_to_have_text(f"Step {earlier:,}")
    assert number_in(heading) > earlier


@contextmanager
def _serving(arguments, output, find_url):
    """Runs Python until the block ends, and yields the address that `find_url` finds once the server is up."""
    environment = {**os.environ, "BUCKETLINE_VIEW_TOKEN": VIEW_TOKEN, "PYTHONUNBUFFERED": "1"}
    with output.open("wb") as file:
        # Not by `setsid`, after which Linux would give a build of the lowest priority as much time as the job.
        process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=file, stderr=file, preexec_fn=os.setpgrp
        )
    try:
        deadline = time.monotonic() + HANG_TIMEOUT_S
        while (url := find_url()) is None:
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"no dashboard came up:\n{output.read_text()}")
            time.sleep(0.05)
        yield url
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass(frozen=True)
class Job:
    url: str
    folder: Path
    """The job's script says which files in it steer the job."""


@contextmanager
def running_job(folder, script="page_job.py"):
    url = folder / "url"
    arguments = [Path(__file__).with_name(script), folder]
    with _serving(arguments, folder / "output", lambda: url.read_text() if url.exists() else None) as address:
        yield Job(address, folder)


def viewing(record):
    """Yields the address at which `bucketline view` shows the record."""
    output = record.with_suffix(".output")

    def find_url():
        found = re.search(r"(http://\S+#token=\S+)\s", output.read_text())
        return found and found[1]

    return _serving(["-m", "bucketline", "view", record, "--address", "127.0.0.1:0"], output, find_url)
