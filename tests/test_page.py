"""The dashboard's page in Chromium, against a real training job."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from dashboard_client import Client, policy
from ranks import TEST_GUESTS

RANKS = 3
# Only turns a hang into a failure: the ranks and the browser may share two cores.
PATIENCE_S = 180

expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def running_demo(folder: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """The demo's process and its dashboard's address."""
    command = [sys.executable, "-m", "bucketline", "demo", "--ranks", str(RANKS), "--steps", "100000"]
    environment = {**os.environ, "BUCKETLINE_DASHBOARD": "127.0.0.1:0", "PYTHONUNBUFFERED": "1"}
    # A pipe would stall the demo once its progress lines had filled it.
    output = folder / "stdout"
    with output.open("wb") as stdout:
        demo = subprocess.Popen(command, env=environment, stdout=stdout)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not (line := re.search(rb"^bucketline dashboard: (http://\S+)\s", output.read_bytes(), re.MULTILINE)):
            if demo.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the demo printed no dashboard address:\n{output.read_text()}")
            time.sleep(0.1)
        yield demo, line[1].decode()
    finally:
        demo.terminate()
        try:
            demo.wait(PATIENCE_S)
        finally:
            demo.kill()


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.fail("chromium is not on PATH; on Debian, install it with `sudo apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """A page that fails its test on an uncaught exception or a breach of the Content-Security-Policy."""
    errors: list[str] = []
    messages: list[str] = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: messages.append(message.text))
        yield page
    assert errors + [message for message in messages if "Content Security Policy" in message] == []


def region(page: Page, name: str) -> Locator:
    return page.get_by_role("region", name=name, exact=True)


def wait_for_a_later_step(page: Page) -> None:
    figure = region(page, "Step").locator("strong")
    earlier = figure.inner_text()
    expect(figure).not_to_have_text(earlier)
    assert int(figure.inner_text().replace(",", "")) > int(earlier.replace(",", ""))


class TestWhileTheJobRuns:
    @pytest.fixture(scope="class")
    @staticmethod
    def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
        with running_demo(tmp_path_factory.mktemp("demo")) as (_, url):
            yield url

    def test_every_rank_has_live_rows(self, page: Page, url: str) -> None:
        page.goto(url)
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.get_by_role("region", name=re.compile(r"^Rank \d+$"))).to_have_count(RANKS)
        for rank in range(RANKS):
            row = region(page, f"Rank {rank}").get_by_role("listitem").first
            row.scroll_into_view_if_needed()
            expect(row.locator(".reducing")).to_be_visible()
            timings = row.get_attribute("title")
            assert timings is not None
            assert timings.startswith("Bucket 0: ready at")
            expect(row).not_to_have_attribute("title", timings)

    def test_the_step_number_advances(self, page: Page, url: str) -> None:
        page.goto(url)
        wait_for_a_later_step(page)

    def test_the_embedding_is_a_sparse_bucket(self, page: Page, url: str) -> None:
        page.goto(url)
        row = region(page, "Buckets").get_by_role("row").filter(has_text="embedding.weight")
        expect(row.get_by_role("cell", name="sparse", exact=True)).to_be_visible()

    def test_pause_holds_the_waterfall_while_the_job_goes_on(self, page: Page, url: str) -> None:
        page.goto(url)
        page.get_by_role("button", name="Pause").click()
        resume = page.get_by_role("button", name="Resume")
        expect(resume).to_be_visible()
        heading = region(page, "Waterfall").get_by_role("heading", level=2)
        paused_at = heading.inner_text()
        wait_for_a_later_step(page)
        assert heading.inner_text() == paused_at
        resume.click()
        expect(heading).not_to_have_text(paused_at)

    @pytest.mark.parametrize(("fragment", "heading"), [("#token=wrong", "Wrong token"), ("", "Token needed")])
    def test_without_the_token_the_page_asks_for_it(self, page: Page, url: str, fragment: str, heading: str) -> None:
        address, token = url.split("#token=")
        page.goto(address + fragment)
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
        expect(region(page, "Buckets")).to_have_count(0)
        page.get_by_label("Token").fill(unquote(token))
        page.get_by_role("button", name="Connect").click()
        expect(page.get_by_role("status")).to_have_text("Live")

    def test_a_swap_and_a_fault_show_with_the_guests_log(self, page: Page, url: str) -> None:
        page.goto(url)
        client, swaps = Client(url), page.get_by_role("list", name="Swaps")
        client.upload("rogue", TEST_GUESTS / "rogue.wasm")
        client.swap(reduction=policy("rogue", behaviour="print", rank=1))
        expect(region(page, "Buckets").get_by_role("cell", name="custom").first).to_be_visible()
        expect(page.get_by_role("list", name="Log")).to_contain_text("told to print")
        client.swap(reduction=policy("rogue", behaviour="trap", rank=2))
        expect(swaps).to_contain_text("told to trap")
        expect(region(page, "Buckets").get_by_role("cell", name="custom")).to_have_count(0)

    def test_the_page_reconnects_by_itself(self, page: Page, url: str) -> None:
        page.route("**/events", lambda route: route.abort())
        page.goto(url)
        expect(page.get_by_role("status")).to_have_text("Disconnected")
        page.unroute("**/events")
        expect(page.get_by_role("status")).to_have_text("Live")
        wait_for_a_later_step(page)


def test_when_the_job_stops_the_page_says_so_and_keeps_the_last_step(page: Page, tmp_path: Path) -> None:
    with running_demo(tmp_path) as (demo, url):
        page.goto(url)
        wait_for_a_later_step(page)
        demo.terminate()
        # Which of the two depends on whether rank 0 lives long enough to end its streams.
        expect(page.get_by_role("status")).to_have_text(re.compile("Disconnected|Job ended"))
        expect(region(page, "Rank 0")).to_be_visible()
