"""The dashboard's page on generated records, whose timings are known."""

import json
import re

import pytest
from playwright.sync_api import expect

import page_support
import records
from page_support import MARKUP, button, chart, connection, drop, region, rows_of, step_heading, viewing

browser, page = page_support.browser, page_support.page

STEPS, SWAP_AT, LATE_RANK = 1000, 900, 2

# For each rank, the leftmost pixel of a colour of the theme, as a share of the canvas's width.
LEFT_EDGES = """(canvas, [name, ranks]) => {
    const ink = getComputedStyle(canvas).getPropertyValue(name).match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
    const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    const edges = Array(ranks).fill(1);
    for (let pixel = 0; pixel < width * height; pixel++) {
        const rank = Math.floor(pixel / ((width * height) / ranks));
        if (ink.every((part, index) => data[4 * pixel + index] === part))
            edges[rank] = Math.min(edges[rank], (pixel % width) / width);
    }
    return edges;
}"""


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Rank 2 starts 31 ms late. The swap halves the transfers, which are too short to show in the step time."""
    path = tmp_path_factory.mktemp("record") / "run.jsonl"
    records.write(path, steps=STEPS, late_rank=LATE_RANK, swap_at=SWAP_AT, skipped=(950, 951))
    with viewing(path) as url:
        yield url


def left_edges(page, colour):
    return chart(page).locator("canvas").evaluate(LEFT_EDGES, [colour, 3])


def test_the_top_of_the_page_says_how_much_is_lost_and_why(page, url):
    page.goto(url)
    expect(connection(page)).to_have_text("Record")
    # Two ranks of three wait 31 ms in a step of 53 ms.
    expect(region(page, "Headline")).to_contain_text("39% of the time is lost")
    expect(region(page, "Findings")).to_contain_text("Rank 2 is last in 100% of steps")
    for name in ("Headline", "Findings", "History"):
        expect(region(page, name)).to_be_in_viewport(ratio=1)
    expect(region(page, "History")).to_contain_text("2 of 300 steps overflowed or skipped")
    expect(region(page, "Loss scale")).to_contain_text("2¹⁴")
    expect(region(page, "Try a policy")).to_have_count(0)

    button(page, "Show rank 2").click()
    expect(region(page, "Rank 0")).to_have_count(0)
    expect(region(page, "Rank 2")).to_be_visible()


def test_ranks_line_up_without_a_common_clock(page, url):
    page.goto(url)
    expect(region(page, "Rank 2")).to_be_visible()
    transferring, filling = left_edges(page, "--transferring"), left_edges(page, "--filling")
    assert 0.8 < transferring[0] < 1
    assert transferring == pytest.approx([transferring[0]] * 3, abs=0.002)
    assert filling[0] < 0.05
    assert 0.8 < filling[LATE_RANK] < transferring[0]


def test_the_waterfall_works_by_keyboard(page, url):
    page.goto(url)
    for key in ("ArrowLeft", "ArrowLeft", "ArrowRight"):
        chart(page).press(key)
    expect(step_heading(page)).to_have_text(f"Step {STEPS - 2}")
    for _ in range(5):
        chart(page).press("ArrowDown")
    readout = page.get_by_role("tooltip")
    expect(readout).to_contain_text("Bucket 0 on rank 1")
    expect(readout).to_contain_text(re.compile(r"7\d\d rows, gathered.*Waiting for peers3[01]\.\d ms"))

    first_tick = page.get_by_role("group", name="Time", exact=True).locator("span").first
    chart(page).press("+")
    expect(first_tick).to_have_text("10 ms")
    chart(page).press("Shift+ArrowRight")
    expect(first_tick).to_have_text("14 ms")
    chart(page).press("0")
    expect(first_tick).to_have_text("0")


def test_dragging_zooms_and_a_double_click_undoes_it(page, url):
    page.goto(url)
    canvas = chart(page).locator("canvas")
    canvas.scroll_into_view_if_needed()
    whole, box = left_edges(page, "--transferring")[0], canvas.bounding_box()
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.95 * box["width"], box["y"] + 40, steps=3)
    page.mouse.up()
    expect(button(page, "Zoom out")).to_be_enabled()
    assert left_edges(page, "--transferring")[0] == pytest.approx((whole - 0.8) / 0.15, abs=0.02)
    canvas.dblclick()
    expect(button(page, "Zoom out")).to_be_disabled()


def test_any_step_of_a_record_can_be_seen_with_its_own_plan(page, url):
    page.goto(url)
    buckets = region(page, "Buckets")
    expect(buckets).to_contain_text("via bfloat16")
    page.get_by_role("slider", name="Step").fill("400")
    expect(step_heading(page)).to_have_text("Step 400")
    expect(buckets).to_contain_text("plan 0")
    expect(buckets).not_to_contain_text("via bfloat16")
    expect(region(page, "History")).to_contain_text("0 of 300 steps")

    region(page, "Exposed time").locator(".u-over").click(position={"x": 1, "y": 20})
    expect(step_heading(page)).to_have_text(re.compile(r"Step 25\d"))
    with page.expect_download() as saved:
        button(page, "Trace").click()
    assert json.loads(saved.value.path().read_text())["traceEvents"]


def test_tables_sort(page, url):
    page.goto(url)
    ranks = region(page, "Ranks")
    button(ranks, "Late by").click()
    expect(rows_of(ranks).first).to_have_text(re.compile(r"^2100%3[01]\.\d ms"))
    button(ranks, "Exposed").click()
    expect(rows_of(ranks).last).to_have_text(re.compile(r"^2"))
    button(region(page, "Buckets"), "Size").click()
    expect(rows_of(region(page, "Buckets")).first).to_contain_text("tokens.weight")
    button(region(page, "Buckets"), "Size").click()
    expect(rows_of(region(page, "Buckets")).last).to_contain_text("tokens.weight")


def test_the_theme_follows_the_system_until_it_is_chosen(page, url):
    page.emulate_media(color_scheme="dark")
    page.goto(url)
    expect(region(page, "Rank 2")).to_be_visible()
    button(page, "Light theme").click()
    expect(page.locator("html")).to_have_css("color-scheme", "light")
    assert left_edges(page, "--transferring")[0] < 1, "the canvas kept its old colours"
    page.reload()
    expect(button(page, "Dark theme")).to_be_visible()


def test_a_file_dropped_on_a_record_is_refused_in_words(page, url):
    page.goto(url)
    expect(connection(page)).to_have_text("Record")
    assert drop(page, (MARKUP, b""))
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP} was not uploaded")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    button(page, "Dismiss").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_nothing_sticks_out_of_a_narrow_page(page, url):
    page.goto(url)
    expect(region(page, "Before and after")).to_contain_text("Step time")
    expect(region(page, "Rank 2")).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 360)


@pytest.mark.parametrize(
    ("gain_us", "verdict"),
    [(1_000, "No clear change"), (20_000, "Faster: a step takes 20% less"), (-20_000, "Slower: a step takes 20% more")],
)
def test_a_swap_counts_as_a_gain_only_beyond_the_noise(page, tmp_path, gain_us, verdict):
    lines = list(records.lines(steps=60, swap_at=30))
    for step in (line["step"] for line in lines if "step" in line):
        for rank in step["ranks"]:
            rank["interval_us"] = 100_000 + 2_000 * (step["step"] % 5 - 2) - gain_us * step["plan_version"]
    with viewing(write(tmp_path / "run.jsonl", lines)) as url:
        page.goto(url)
        expect(region(page, "Before and after")).to_contain_text(verdict)


def test_a_comparison_reaches_over_short_lived_plans_and_never_waits_for_the_past(page, tmp_path):
    """The first policy changes its plan every 5 steps. Swap 2 is another build of swap 1's, which had 5 steps."""
    header, plan, first, *rest = records.lines(steps=65)
    lines = [header, plan, first]
    for step in (line["step"] for line in rest if "step" in line):
        number = step["step"]
        version = min(number // 5, 7)
        if number == 5 * version > 0:
            lines.append({"plan": {**plan["plan"], "version": version}})
        if number in (30, 35):
            build = {"name": "mine", "sha256": f"{version}" * 64, "config": {}}
            swap = {"id": version - 5, "step": number, "plan_version": version, "reduction": build}
            lines.append({"swap": {**first["swap"], **swap}})
        lines.append({"step": {**step, "plan_version": version}})
    with viewing(write(tmp_path / "run.jsonl", lines)) as url:
        page.goto(url)
        comparison = region(page, "Before and after")
        expect(comparison).to_contain_text("No telling: 5 steps ran before this swap")
        expect(comparison).to_contain_text(re.compile("mine build 66666666.*mine build 77777777"))
        button(page, "Compare").click()
        expect(comparison).to_contain_text(re.compile("5 steps ran under this swap.*Before30 steps"))


def test_a_fault_that_changed_no_plan_is_not_compared_as_a_swap(page, tmp_path):
    *lines, end = records.lines(steps=60, swap_at=30)
    swap = next(line["swap"] for line in reversed(lines) if "swap" in line)
    fault = {"step": 59, "rank": 1, "policy": "half", "error": "it trapped"}
    # The bucketing policy has replanned since the swap.
    replanned = {"plan": {**next(line["plan"] for line in reversed(lines) if "plan" in line), "version": 2}}
    raised = {"swap": {**swap, "id": 2, "step": 60, "plan_version": 2, "fault": fault}}
    with viewing(write(tmp_path / "run.jsonl", [*lines, replanned, raised, end])) as url:
        page.goto(url)
        expect(region(page, "Swaps")).to_contain_text("half failed on rank 1 in step 59")
        expect(region(page, "Before and after")).to_contain_text("Did swap #1 help?")
        expect(region(page, "Before and after")).to_contain_text(
            re.compile("Before30 steps.*mean.*After30 steps.*half")
        )
        expect(button(page, "Compare")).to_have_count(0)


def test_exposed_time_is_explained_even_where_no_finding_does(page, tmp_path):
    runs = [list(records.lines(late_rank=rank)) for rank in range(3)]
    in_turn = [runs[number % 3][number] for number in range(len(runs[0]))]
    with viewing(write(tmp_path / "run.jsonl", in_turn)) as url:
        page.goto(url)
        expect(region(page, "Findings").get_by_role("listitem")).to_have_text(
            [
                re.compile(r"^About 2\d\.\d ms goes to waiting for peers"),
                re.compile(r"^About 3\d\d µs goes to transfers"),
            ]
        )


def test_names_and_logs_stay_text_in_a_record_that_was_cut_off(page, tmp_path):
    lines = list(records.lines(swap_at=10, slow_bucket=1))[:-1]
    path = write(tmp_path / "run.jsonl", lines)
    path.write_text(re.sub(r"Generated|half|layers\.1\.weight|bfloat16 on the wire", MARKUP, path.read_text()))
    with viewing(path) as url:
        page.goto(url)
        expect(page.get_by_role("main")).to_contain_text("This record was not closed")
        expect(page.get_by_role("banner")).to_contain_text(MARKUP)
        for name in ("Findings", "Rank 0", "Buckets", "Before and after", "Swaps"):
            expect(region(page, name)).to_contain_text(MARKUP)
        expect(region(page, "Log")).to_contain_text(f"{MARKUP} {MARKUP}")


def test_a_sharded_models_gathers_are_in_the_bucket_table_and_not_blamed_on_peers(page, tmp_path):
    lines = list(records.lines(steps=14))
    for rank in (rank for line in lines if "step" in line for rank in line["step"]["ranks"]):
        rank["groups"] = [{"gather_us": 77_000, "bytes_gathered": 77 << 20, "bytes_saved": 0} for _ in rank["buckets"]]
        rank.update(exposed_us=rank["exposed_us"] + 5000, wait_before_us=4000)
    with viewing(write(tmp_path / "run.jsonl", lines)) as url:
        page.goto(url)
        expect(region(page, "Findings")).to_contain_text(re.compile("to gathers in backward.*to gathers in forward"))
        expect(region(page, "Buckets").get_by_role("columnheader", name="Gathering")).to_be_visible()
        expect(rows_of(region(page, "Buckets")).first).to_contain_text(re.compile(r"77(\.0)?\sMiB.*77(\.0)?\sms"))
