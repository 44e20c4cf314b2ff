"""The dashboard's page in Chromium, against a real job of two ranks. The tests share it, and the last one ends it."""

import re
import socket
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

import page_support
from dashboard_client import Client
from page_proxy import Proxy
from page_support import (
    MARKUP,
    VIEW_TOKEN,
    button,
    chart,
    connection,
    drop,
    number_in,
    region,
    rows_of,
    running_job,
    step_heading,
    wait_for_a_later_step,
)
from ranks import TEST_GUESTS, wait_until

browser, page = page_support.browser, page_support.page

JUNK = b"no component"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with running_job(tmp_path_factory.mktemp("job")) as job:
        yield job


def upload(page, guest):
    page.get_by_label("Drop a policy's .wasm file").set_input_files(TEST_GUESTS / f"{guest}.wasm")


def swap_entry(page, number):
    return page.get_by_role("listitem", name=f"Swap {number}", exact=True)


def visit_with_all_sections(page, job):
    """A click is lost if a section that appears above the button moves it."""
    page.goto(job.url)
    expect(region(page, "Rank 0")).to_be_visible()
    expect(region(page, "Gradient norms")).to_contain_text("in step")


def is_closed(url):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0


def test_rows_are_live_and_name_the_late_rank(page, job):
    page.goto(job.url)
    expect(connection(page)).to_have_text("Live")
    for rank in range(2):
        expect(region(page, f"Rank {rank}").get_by_role("listitem")).to_have_count(2)
    wait_for_a_later_step(page)
    expect(region(page, "Headline")).to_contain_text(re.compile(r"\d% of the time is lost to communication"))
    expect(region(page, "Findings")).to_contain_text(re.compile("rank 1", re.IGNORECASE))
    sparse = rows_of(region(page, "Buckets")).filter(has_text="table.weight")
    expect(sparse).to_contain_text("10 rows")
    expect(region(page, "Loss scale")).to_contain_text("2¹")
    expect(region(page, "History")).to_contain_text(re.compile(r"[1-9]\d* of \d+ steps overflowed or skipped"))

    page.get_by_label("Find a parameter").fill("InJected")
    expect(rows_of(region(page, "Buckets"))).to_have_count(1)
    rows_of(region(page, "Buckets")).click()
    expect(region(page, "Buckets").get_by_role("listitem").filter(has_text=MARKUP)).to_be_visible()


def test_pause_holds_a_step_while_the_job_goes_on(page, job):
    page.goto(job.url)
    wait_for_a_later_step(page)
    button(page, "Pause").click()
    expect(region(page, "Headline")).to_contain_text("Paused")
    held, latest = number_in(step_heading(page)), page.get_by_role("banner").get_by_text("step")
    for _ in range(3):
        expect(latest).not_to_have_text(latest.inner_text())
    assert number_in(step_heading(page)) == held
    button(page, "Previous step").click()
    expect(step_heading(page)).to_have_text(f"Step {held - 1:,}")
    chart(page).press("Space")
    wait_for_a_later_step(page)
    assert number_in(step_heading(page)) > held


def test_upload_preview_activate_compare_and_roll_back(page, job):
    visit_with_all_sections(page, job)
    buckets = region(page, "Buckets")
    # A comparison needs enough steps before the swap.
    expect(step_heading(page)).not_to_have_text(re.compile(r"Step [12]?\d$"))
    upload(page, "one-each")
    page.get_by_label("reverse").select_option("true")
    button(page, "Preview").click()
    expect(rows_of(region(page, "Preview"))).to_have_count(6)
    expect(rows_of(buckets)).to_have_count(2)

    button(page, "Activate").click()
    expect(rows_of(buckets)).to_have_count(6)
    expect(rows_of(buckets).first).to_contain_text("table.weight")
    expect(region(page, "Rank 1").get_by_role("listitem")).to_have_count(6)
    swap = Client(job.url).swaps()[-1]
    assert (swap["bucketing"]["name"], swap["bucketing"]["config"]) == ("one-each", {"reverse": True})
    expect(swap_entry(page, swap["id"])).to_contain_text("active")
    expect(region(page, "Before and after")).to_contain_text(re.compile("No clear change|Faster|Slower"))

    button(swap_entry(page, 0), "Roll back").click()
    expect(swap_entry(page, swap["id"] + 1)).to_contain_text("active")
    # The second click of a slow double click, on the button that the longer list has moved there.
    button(swap_entry(page, swap["id"]), "Roll back").dispatch_event("click", {"detail": 2})
    expect(rows_of(buckets)).to_have_count(2)
    wait_for_a_later_step(page)
    assert Client(job.url).swaps()[-1]["id"] == swap["id"] + 1
    expect(page.get_by_label("Bucketing policy")).to_have_value("size-cap")


def test_what_was_typed_stays_and_a_preview_goes_when_another_swap_outdates_it(page, job):
    visit_with_all_sections(page, job)
    upload(page, "one-each")
    page.get_by_label("reverse").select_option("false")
    page.get_by_label("Bucketing policy").select_option("by-name")
    upload(page, "one-each")
    expect(page.get_by_label("reverse")).to_have_value("false")
    page.get_by_label("Bucketing policy").select_option("by-name")
    page.get_by_label("Bucketing policy").select_option("one-each")
    expect(page.get_by_label("reverse")).to_have_value("false")

    button(page, "Preview").click()
    expect(region(page, "Preview")).to_be_visible()
    Client(job.url).swap(reduction="mean")
    expect(region(page, "Try a policy")).to_contain_text("has changed since the preview")
    expect(region(page, "Preview")).to_have_count(0)
    expect(swap_entry(page, Client(job.url).swaps()[-1]["id"])).to_contain_text("active")


def test_a_bad_upload_and_a_bad_config_show_their_causes(page, job):
    visit_with_all_sections(page, job)
    swaps, problem = Client(job.url).swaps(), region(page, "Try a policy").get_by_role("alert")
    expect(page.get_by_label("Bucketing policy")).to_have_value("size-cap")
    drop(page, ("notes.wasm", JUNK))
    expect(problem).to_contain_text("notes is not binary WebAssembly")
    drop(page, (f"{MARKUP}.wasm", JUNK))
    expect(problem).to_contain_text(f"{MARKUP} is not binary WebAssembly")
    expect(problem).not_to_contain_text("notes")

    page.get_by_label("cap_mb", exact=True).fill("-1")
    button(page, "Activate").click()
    expect(problem).to_contain_text("expected a size of 0 or more")
    page.get_by_label("Bucketing policy").select_option("by-name")
    page.get_by_label("groups").fill("[[layers")
    button(page, "Preview").click()
    expect(problem).to_contain_text("groups must be a JSON list")
    assert Client(job.url).swaps() == swaps

    page.get_by_label("groups").fill('[["layers.0.*"]]')
    page.get_by_label("cap_mb", exact=True).fill("512 KiB")
    page.get_by_label("Reduction policy").select_option("half")
    button(page, "Preview").click()
    expect(rows_of(region(page, "Preview"))).to_have_count(3)
    expect(region(page, "Preview")).to_contain_text("via bfloat16")
    page.get_by_label("dtype").select_option("float16")
    expect(region(page, "Preview")).to_have_count(0)


def test_files_dropped_together_or_during_an_upload_are_all_taken(page, job):
    held = []
    page.set_viewport_size({"width": 390, "height": 500})
    page.route("**/policies/first", lambda route: held.append(route))
    page.goto(job.url)
    editor = region(page, "Try a policy")
    expect(page.get_by_label("Bucketing policy")).to_have_value("size-cap")
    with page.expect_request("**/policies/first"):
        drop(page, ("first.wasm", JUNK))
    expect(editor).to_contain_text("Uploading and compiling")
    drop(page, ("second.wasm", (TEST_GUESTS / "one-each.wasm").read_bytes()), ("third.wasm", JUNK))
    held[0].continue_()
    expect(editor.get_by_role("alert")).to_have_text(
        re.compile(r"^first\.wasm was not uploaded: .*\sthird\.wasm was not uploaded: ", re.DOTALL)
    )
    expect(editor.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_label("Bucketing policy")).to_have_value("second")
    expect(button(page, "Activate")).to_be_enabled()


def test_a_dropped_folder_is_not_blamed_on_the_job(page, job, tmp_path):
    page.goto(job.url)
    expect(region(page, "Try a policy")).to_be_visible()
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 20, "data": data})
    expect(region(page, "Try a policy").get_by_role("alert")).to_contain_text("it is a folder, or cannot be read")


def test_a_slow_listing_does_not_hide_an_upload_that_overtook_it(page, job):
    earlier, listings = Client(job.url).get("policies"), []
    page.route("**/policies", lambda route: listings.append(route), times=1)
    with page.expect_request("**/policies"):
        page.goto(job.url)
    expect(page.get_by_label("Bucketing policy")).to_have_text("Loading the policies…")
    drop(page, ("overtaker.wasm", (TEST_GUESTS / "one-each.wasm").read_bytes()))
    expect(page.get_by_label("Bucketing policy")).to_have_value("overtaker")
    listings[0].fulfill(json=earlier)
    expect(page.get_by_label("Bucketing policy")).to_contain_text("size-cap")
    expect(page.get_by_label("Bucketing policy")).to_contain_text("overtaker (uploaded)")


def test_a_form_is_made_from_any_schema_and_json_stands_in_where_it_cannot_be(page, job):
    choices = {"oneOf": [{"const": MARKUP}, {"enum": [1, 2]}], "description": MARKUP}
    schemas = {
        "odd": {"additionalProperties": False, "properties": {"__proto__": choices, "any": True, "n": {"type": 7}}},
        "open": {"type": "object"},
        "none": None,
    }
    listed = [
        {"name": name, "sha256": "0", "world": "reduction", "builtin": False, "config_schema": schema}
        for name, schema in schemas.items()
    ]
    page.route("**/policies", lambda route: route.fulfill(json=listed))
    visit_with_all_sections(page, job)

    def previewed_config():
        with page.expect_request("**/preview") as request:
            button(page, "Preview").click()
        return request.value.post_data_json["reduction"]["config"]

    page.get_by_label("Reduction policy").select_option("odd")
    page.get_by_label("__proto__").select_option("2")
    page.get_by_label("any", exact=True).fill("[null]")
    assert previewed_config() == {"__proto__": 2, "any": [None]}
    for name in ("open", "none"):
        page.get_by_label("Reduction policy").select_option(name)
        page.get_by_label("Reduction config as JSON").fill(f'{{"for": "{name}"}}')
        assert previewed_config() == {"for": name}


def test_a_guests_log_and_its_fault_show(page, job):
    visit_with_all_sections(page, job)
    custom = region(page, "Buckets").get_by_role("cell", name="custom")
    upload(page, "rogue")
    page.get_by_label("behaviour").select_option("print")
    page.get_by_label("rank", exact=True).fill("1")
    button(page, "Activate").click()
    expect(custom).to_be_visible()
    expect(region(page, "Log")).to_contain_text("told to print")
    expect(page.get_by_label("rank", exact=True)).to_have_value("1")
    page.get_by_label("behaviour").select_option("trap")
    button(page, "Activate").click()
    expect(region(page, "Swaps")).to_contain_text("rogue failed on rank 1")
    expect(custom).to_have_count(0)


def test_it_works_under_a_path_prefix_and_reconnects_by_itself(page, job):
    with Proxy(job.url) as proxy:
        page.goto(proxy.url)
        wait_for_a_later_step(page)
        page.get_by_label("Bucketing policy").select_option("by-name")
        proxy.is_cut = True
        expect(connection(page)).to_have_text("Disconnected")
        expect(region(page, "Rank 0")).to_be_visible()
        expect(button(page, "Activate")).to_have_count(0)
        assert drop(page, ("mine.wasm", JUNK))
        expect(page.get_by_role("alert")).to_contain_text("mine.wasm was not uploaded")
        proxy.is_cut = False
        expect(connection(page)).to_have_text("Live")
        expect(page.get_by_label("Bucketing policy")).to_have_value("by-name")
        wait_for_a_later_step(page)
        assert proxy.strays == []


@pytest.mark.parametrize(("fragment", "heading"), [("#token=wrong", "Wrong token"), ("", "Token needed")])
def test_without_the_token_the_page_asks_for_it(page, job, fragment, heading):
    address, token = job.url.split("#token=")
    page.goto(address + fragment)
    expect(page.get_by_role("heading", name=heading)).to_be_visible()
    expect(region(page, "Buckets")).to_have_count(0)
    page.get_by_label("Token").fill(job.url if fragment else unquote(token))
    button(page, "Connect").click()
    expect(connection(page)).to_have_text("Live")


def test_the_view_token_sees_everything_and_is_offered_no_change(page, job):
    Client(job.url).swap(reduction="mean")
    page.goto(f"{job.url.split('#')[0]}#token={VIEW_TOKEN}")
    expect(page.get_by_role("banner")).to_contain_text("View only")
    expect(region(page, "Before and after")).to_be_visible()
    expect(region(page, "Rank 1")).to_be_visible()
    expect(region(page, "Try a policy")).to_have_count(0)
    expect(button(page, "Roll back")).to_have_count(0)


def test_a_stalled_job_says_who_waits_for_whom(page, job):
    (job.folder / "stall").touch()
    try:
        page.goto(job.url)
        expect(connection(page)).to_have_text("Stalled")
        expect(region(page, "Stall")).to_contain_text("Rank 0: waiting")
        expect(region(page, "Stall")).to_contain_text("Rank 1: not waiting")
        expect(region(page, "Rank 0")).to_be_visible()
    finally:
        (job.folder / "stall").unlink()
    expect(connection(page)).to_have_text("Live")
    expect(region(page, "Stall")).to_have_count(0)


def test_a_second_model_can_be_chosen_before_its_first_step(page, job):
    page.goto(job.url)
    (job.folder / "second").touch()
    page.get_by_label("Model", exact=True).select_option("1: Linear")
    expect(page.get_by_role("heading", name="No step yet")).to_be_visible()
    expect(rows_of(region(page, "Buckets"))).to_have_count(1)
    expect(region(page, "Waterfall")).to_have_count(0)


def test_an_ended_model_stays_on_show_until_another_trains(page, job):
    [first, *_] = Client(job.url).get("models")
    listed = [first, {**first, "number": 1, "last_step": None}]
    page.route("**/models", lambda route: route.fulfill(json=listed))
    page.goto(job.url)
    picker = page.get_by_label("Model", exact=True)
    expect(picker).to_have_value("0")
    listed[0]["ended"] = True
    expect(picker).to_contain_text("(ended)")
    assert picker.input_value() == "0"
    listed[1]["last_step"] = 0
    expect(picker).to_have_value("1")


def test_when_the_job_ends_the_page_says_so_and_keeps_the_last_step(page, job):
    page.goto(job.url)
    wait_for_a_later_step(page)
    (job.folder / "end").touch()
    expect(connection(page)).to_have_text("Job ended")
    (job.folder / "exit").touch()
    wait_until(lambda: is_closed(job.url))
    expect(connection(page)).to_have_text("Job ended")
    expect(button(page, "Pause")).to_be_disabled()
    expect(region(page, "Rank 0")).to_be_visible()
