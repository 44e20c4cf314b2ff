"""The page and `bucketline report` against a real job with planted causes. The last test kills one of its ranks."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

import page_support
import records
from bucketline._cli.main import main
from dashboard_client import Client, policy
from page_causes_job import PLANTED, SPIKE_STEP, STEERED
from page_proxy import Proxy
from page_support import (
    HANG_TIMEOUT_S,
    VIEW_TOKEN,
    button,
    connection,
    number_in,
    region,
    rows_of,
    running_job,
    saved_trace_steps,
    step_heading,
    viewing,
    wait_for_a_later_step,
)
from ranks import TEST_GUESTS

browser, page = page_support.browser, page_support.page


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with running_job(tmp_path_factory.mktemp("job"), "page_causes_job.py") as job:
        yield job


def url_of(job, cause=None):
    number = STEERED if cause is None else list(PLANTED).index(cause)
    return job.url.replace("#", f"?model={number}#")


def show(page, cause):
    page.get_by_label("Model", exact=True).select_option(str(list(PLANTED).index(cause)))
    expect(step_heading(page)).to_have_text(f"Step {PLANTED[cause].steps - 1}")


def pause(page):
    """Returns the held step, once the steps around it have come."""
    expect(step_heading(page)).not_to_have_text(re.compile(r"Step 1?\d$"))
    with page.expect_response("**/trace?*") as trace:
        button(page, "Pause").click()
    trace.value.finished()
    return number_in(step_heading(page))


def test_each_planted_cause_is_named(page, job):
    page.goto(url_of(job))
    findings = region(page, "Findings")
    show(page, "every third")
    ticks = Client(job.url).get("models/0/history")[1:]
    share = sum(tick["exposed_us"] for tick in ticks) / sum(tick["step_us"] for tick in ticks)
    assert float(region(page, "Headline").locator("h2 strong").inner_text()[:-1]) == pytest.approx(100 * share, abs=1)
    # Rank 0 waits in every third step, and in that step alone.
    assert all(tick["step_us"] > 150_000 for tick in ticks if tick["step"] % 3 == 0)
    expect(findings).not_to_contain_text("Communication costs little")

    show(page, "every eighth")
    expect(findings).to_contain_text(re.compile(r"Rank 1 is last in \d+% of steps"))
    for cause in ("one slow layer", "two slow layers"):
        show(page, cause)
        for layer in PLANTED[cause].slow_layers:
            expect(findings).to_contain_text(f"just before the gradient of {layer}.")

    button(findings.get_by_role("listitem").filter(has_text="gradient of 4."), re.compile("Show bucket")).first.click()
    table = page.get_by_role("group", name="Bucket table")
    table.scroll_into_view_if_needed()
    expect(rows_of(table).filter(has=page.get_by_role("button", pressed=True))).to_be_in_viewport()

    show(page, "spike")
    plot = region(page, "Step time").locator(".u-over")
    ticks = Client(job.url).get(f"models/{list(PLANTED).index('spike')}/history")
    assert ticks[SPIKE_STEP]["step_us"] > 500_000
    plot.click(position={"x": plot.bounding_box()["width"] * SPIKE_STEP / ticks[-1]["step"], "y": 20})
    expect(step_heading(page)).to_have_text(f"Step {SPIKE_STEP}")


def test_the_choice_of_model_keeps_the_focus_fits_a_phone_and_is_in_the_url(page, job):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(url_of(job, "every third"))
    picker = page.get_by_label("Model", exact=True)
    picker.press("ArrowDown")
    expect(step_heading(page)).to_have_text(f"Step {PLANTED['every eighth'].steps - 1}")
    expect(picker).to_be_focused()
    assert picker.bounding_box()["width"] > 300
    assert page.url == url_of(job, "every eighth")


def test_a_zoom_beyond_the_end_of_a_shorter_step_moves_into_it(page, job):
    page.goto(url_of(job, "spike"))
    for step in range(PLANTED["spike"].steps - 1, SPIKE_STEP, -1):
        expect(step_heading(page)).to_have_text(f"Step {step}")
        button(page, "Previous step").click()
    expect(step_heading(page)).to_have_text(f"Step {SPIKE_STEP}")
    first_tick = page.get_by_role("group", name="Time", exact=True).locator("span").first
    button(page, "Zoom in").click()
    expect(first_tick).not_to_have_text("0")
    button(page, "Next step").click()
    expect(first_tick).to_have_text("0")


def test_more_tabs_than_the_browser_has_connections_all_follow_the_job(page, job):
    others = [page.context.new_page() for _ in range(6)]
    for tab in others:
        # A model that takes no more steps is followed all the same, and costs little to draw.
        tab.goto(url_of(job, "spike"))
    page.goto(url_of(job))
    wait_for_a_later_step(page)
    for tab in others:
        expect(region(tab, "Headline")).to_contain_text("of the time is lost")


def test_a_hang_outside_bucketline_and_a_frozen_rank_0_are_not_called_live(page, job, capsys):
    page.goto(url_of(job))
    wait_for_a_later_step(page)
    rank_0 = int((job.folder / "pid").read_text())
    (job.folder / "hang").touch()
    try:
        expect(page.get_by_role("banner")).to_contain_text(re.compile(r"step [\d,]+, [\d.]+ s ago"))
        os.kill(rank_0, signal.SIGSTOP)
        try:
            expect(connection(page)).to_have_text("No answer")
            expect(page).to_have_title(re.compile("^No answer"))
        finally:
            os.kill(rank_0, signal.SIGCONT)
        expect(region(page, "Stall")).to_contain_text("No step has ended for")
        expect(connection(page)).to_have_text("Stalled")
        assert main(["report", url_of(job)]) == 0
        assert "! The job is stalled. No step has ended for" in capsys.readouterr().out
    finally:
        (job.folder / "hang").unlink()
    expect(connection(page)).to_have_text("Live")


def test_a_fault_is_at_the_top_and_its_removal_is_not_praised(page, job):
    client = Client(job.url)
    client.upload("rogue", TEST_GUESTS / "rogue.wasm")
    page.goto(url_of(job))
    fault = region(page, "Fault")
    client.swap(reduction=policy("rogue", behaviour="refuse", rank=1, fallback="raise"))
    expect(fault).to_contain_text(re.compile(r"rogue failed \d\d+ times.*Backward raises each time.*told to refuse"))
    expect(fault).to_be_in_viewport()
    expect(region(page, "Swaps").get_by_text("failed on rank")).to_have_count(1)

    client.swap(reduction=policy("rogue", behaviour="refuse", rank=1))
    expect(fault).to_contain_text("It was taken out")
    expect(region(page, "Before and after")).to_contain_text(re.compile("followed a fault.*a lower time is no gain"))
    client.swap(reduction="mean")
    expect(fault).to_have_count(0)


def test_a_proxys_404_is_not_the_end_and_another_run_is_not_mixed_in(page, job, tmp_path):
    first, second = (records.write(tmp_path / f"{steps}.jsonl", steps=steps) for steps in (15, 18))
    with Proxy(job.url) as proxy, viewing(first) as first_url, viewing(second) as second_url:
        page.goto(f"{proxy.url.partition('#')[0]}?model=0#token={VIEW_TOKEN}")
        button(page, "Pause").click()
        expect(region(page, "Headline")).to_contain_text("Paused")
        proxy.status_when_cut, proxy.is_cut = 404, True
        expect(page.get_by_role("main")).to_contain_text("a proxy or another server answered HTTP 404")
        expect(connection(page)).to_have_text("Disconnected")
        proxy.is_cut = False
        for url, last_step in ((first_url, 14), (second_url, 17)):
            proxy.point_at(url)
            expect(step_heading(page)).to_have_text(f"Step {last_step}")
            expect(page.get_by_role("banner")).to_contain_text(f"Generatedstep {last_step}")
            expect(region(page, "Buckets")).to_contain_text("tokens.weight")


def test_a_held_step_can_be_saved_after_the_job_has_forgotten_it_and_after_a_crash(page, job):
    client = Client(job.url)
    page.goto(url_of(job))
    held = pause(page)
    expect(region(page, "Headline")).to_contain_text("Paused")
    (job.folder / "hurry").touch()
    deadline = time.monotonic() + HANG_TIMEOUT_S
    while client.get("models")[STEERED]["first_step"] <= held:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    page.context.set_offline(True)
    expect(connection(page)).to_have_text("Disconnected")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.context.set_offline(False)
    expect(connection(page)).to_have_text("Live")
    assert saved_trace_steps(page) == list(range(held - 9, held + 1))
    assert [url for url in asked if "/summary?until" in url] == []
    expect(rows_of(region(page, "Ranks"))).not_to_have_count(0)

    command = [sys.executable, "-m", "bucketline", "report", job.folder / "run.jsonl", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert watcher.stdout.readline().startswith("Sequential, step ")
            (job.folder / "die").touch()
            assert "! The job failed. Rank 1 died" in watcher.stdout.read()
            assert watcher.wait() == 0
        finally:
            watcher.kill()

    failure = page.get_by_role("alert", name="Failure")
    expect(button(page, "Resume")).to_be_disabled()
    expect(connection(page)).to_have_text("Job failed")
    expect(failure).to_contain_text("Rank 1 died")
    button(page, "Previous step").click()
    expect(step_heading(page)).to_have_text(f"Step {held - 1:,}")
    assert saved_trace_steps(page)[-1] == held - 1

    with viewing(job.folder / "run.jsonl") as url:
        page.goto(url)
        expect(connection(page)).to_have_text("Record")
        expect(failure).to_contain_text("Rank 1 died")
