"""At 64 ranks and 500 buckets the page's work stays bounded. The benchmark `page` measures its frames."""

import math
import time

import pytest
from playwright.sync_api import expect

import page_support
import records
from dashboard_client import Client
from page_proxy import Proxy
from page_support import button, chart, connection, region, rows_of, viewing

browser, page = page_support.browser, page_support.page

RANKS, BUCKETS = 64, 500
MOST_ELEMENTS = 2000
BYTES_A_SECOND = 500_000


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "run.jsonl"
    with viewing(records.write(path, ranks=RANKS, buckets=BUCKETS, steps=3)) as url:
        yield url


def assert_little_is_drawn(page):
    assert page.locator("*").count() < MOST_ELEMENTS
    assert chart(page).locator("canvas").evaluate("canvas => canvas.height") < 1000


def scroll_to_the_end(scroller):
    scroller.evaluate("element => element.scrollTo({ top: element.scrollHeight })")


def test_only_what_is_in_view_is_fetched_and_drawn(page, url):
    with Proxy(url) as proxy:
        page.goto(proxy.url)
        expect(region(page, "Rank 0")).to_be_visible()
        assert proxy.bytes_of("/api/") < 500_000
        assert_little_is_drawn(page)

        page.get_by_label("Ranks shown").select_option("All ranks")
        expect(region(page, "Rank 3")).to_be_visible()
        assert_little_is_drawn(page)
        button(page, "Show names").click()
        expect(region(page, "Rank 3")).to_have_count(0)
        scroll_to_the_end(chart(page))
        expect(region(page, f"Rank {RANKS - 1}")).to_contain_text(f"layers.{BUCKETS - 1}.weight")
        for name, last in (("Bucket table", BUCKETS - 1), ("Rank table", RANKS - 1)):
            table = page.get_by_role("group", name=name)
            scroll_to_the_end(table)
            expect(rows_of(table).last.get_by_role("button")).to_have_text(str(last))
        assert_little_is_drawn(page)


def test_a_live_job_is_asked_for_whole_steps_only_within_the_budget(page, url):
    client = Client(url)
    with client.open("GET", f"{client.model}/steps?last=1") as answer:
        step_bytes = len(answer.read())
    with Proxy(url, as_live=True) as proxy:
        page.goto(proxy.url)
        expect(connection(page)).to_have_text("Live")
        expect(region(page, "Rank 0")).to_be_visible()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        began = time.monotonic()
        page.get_by_label("Ranks shown").select_option("All ranks")
        expect(region(page, "Rank 3")).to_be_visible()
        latest = page.get_by_role("banner").get_by_text("step")
        for _ in range(8):
            expect(latest).not_to_have_text(latest.inner_text())
        affordable = math.ceil((time.monotonic() - began) * BYTES_A_SECOND / step_bytes)
        assert 1 <= sum(address.endswith("/steps?last=1") for address in asked) <= affordable
