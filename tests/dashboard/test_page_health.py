"""The page, the metrics and the record of a real job with waits before backward, and with unhealthy gradients."""

import re
import socket
import time

import pytest
from playwright.sync_api import expect

import page_support
from bucketline._cli.main import main
from dashboard_client import Client
from page_health_job import LATE_S, NAN_STEP, PLANTED, STEPS, STEPS_A_SIDE
from page_proxy import Proxy
from page_support import MARKUP, VIEW_TOKEN, button, chart, region, rows_of, running_job, step_heading

browser, page = page_support.browser, page_support.page

# For each rank, how many of the canvas's pixels have the stripes' colour.
STRIPES = """(canvas) => {
    const ink = getComputedStyle(canvas).getPropertyValue("--waiting").match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const counts = [0, 0, 0];
    for (let at = 0; at < data.length; at += 4)
        counts[Math.floor((3 * at) / data.length)] += ink.every((part, index) => Math.abs(data[at + index] - part) < 9);
    return counts;
}"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with running_job(tmp_path_factory.mktemp("job"), "page_health_job.py") as job:
        yield job


def number_of(cause):
    return list(PLANTED).index(cause)


def show(page, job, cause):
    """Returns the findings."""
    page.goto(job.url.replace("#", f"?model={number_of(cause)}#"))
    return region(page, "Findings")


def get(job, cause, route):
    return Client(job.url).get(f"models/{number_of(cause)}/{route}")


def metric(job, cause, name, **labels):
    more = "".join(f',{key}="{value}"' for key, value in labels.items())
    pattern = rf'^bucketline_{name}{{model="{number_of(cause)}",name="Sequential"{more}}} (\S+)$'
    return float(re.search(pattern, Client(job.url).metrics(), re.MULTILINE)[1])


def test_a_job_with_no_planted_cause_has_no_finding(job):
    summary = get(job, "nothing", "summary")
    assert (summary["steps"], summary["findings"], summary["unseen_share"]) == (STEPS, [], 0)
    others = ["buffers", "barrier", "one large bucket", "lossy"]
    assert {finding["topic"] for cause in others for finding in get(job, cause, "summary")["findings"]} == {"time"}


def test_a_rank_that_the_others_wait_for_before_forward_is_named(page, job):
    for cause in ("buffers", "barrier", "background"):
        summary = get(job, cause, "summary")
        assert [finding["rank"] for finding in summary["findings"] if finding["kind"] == "late-rank"] == [1]
        # Two ranks of three wait.
        assert summary["mean"]["wait_before_us"] > 1e6 * LATE_S / 2
        assert metric(job, cause, "wait_before_seconds_total") > (STEPS - 1) * LATE_S / 2

    expect(show(page, job, "buffers")).to_contain_text(re.compile("Rank 1 is last in .* wait for it before backward"))
    share = get(job, "buffers", "summary")["lost_share"]
    expect(region(page, "Headline")).to_contain_text(f"{share:.0%} of the time is lost")
    expect(region(page, "Headline")).to_contain_text(re.compile(r"Waiting before\d\d+(\.\d)? ms"))
    expect(region(page, "Waiting before backward")).to_be_visible()
    expect(region(page, "Rank 0")).to_contain_text("waited before")
    first, late, last = chart(page).locator("canvas").evaluate(STRIPES)
    assert late < min(first, last)
    waits = [each for each in get(job, "buffers", "trace")["traceEvents"] if each["name"] == "waiting before backward"]
    assert sum(each["dur"] for each in waits if each["pid"] == 1) > 1e6 * (STEPS - 1) * LATE_S / 2


def test_a_barrier_on_gloo_is_never_called_well(page, job):
    findings = show(page, job, "sleeps on gloo")
    expect(findings).to_contain_text(re.compile("Ranks are idle for .* collectives that bucketline cannot time"))
    expect(findings).not_to_contain_text(re.compile("costs little|works meanwhile"))
    expect(region(page, "Headline")).to_contain_text("At least")
    # A rank that computes is idle too while a busy host keeps it from running.
    (finding,) = [each for each in get(job, "computes on gloo", "summary")["findings"] if each["kind"] == "unseen-wait"]
    assert finding["rank"] in (1, None)
    steps = get(job, "computes on gloo", "steps")[1:]
    idle = [sum(step["ranks"][rank]["idle_us"] for step in steps) for rank in range(3)]
    assert idle[1] < min(idle[0], idle[2])


def test_the_first_nan_is_named_on_the_page_in_the_metrics_and_in_the_record(page, job, capsys):
    text = f"The first gradient that was infinite or NaN is that of 1.weight, on rank 2 in step {NAN_STEP}."
    first = show(page, job, "nan").get_by_role("listitem").first
    expect(first).to_contain_text(f"{text} This has happened in {STEPS - NAN_STEP} steps")
    expect(first).to_be_in_viewport()
    expect(region(page, "Findings")).not_to_contain_text("loss scale")
    expect(region(page, "Gradient norms")).to_contain_text(re.compile(f"in step {NAN_STEP}Rank 0: \\d.*Rank 2: \u2013"))
    button(first, f"Show step {NAN_STEP}").click()
    expect(step_heading(page)).to_have_text(f"Step {NAN_STEP}")
    expect(region(page, "Rank 2")).to_contain_text("overflowed")
    assert metric(job, "nan", "nonfinite_steps_total") == STEPS - NAN_STEP
    assert metric(job, "nan", "findings", kind="nonfinite-gradient") == 1
    assert get(job, "nan", f"summary?until={NAN_STEP - 1}")["findings"] == []

    assert main(["report", str(job.folder / "run.jsonl")]) == 0
    report = capsys.readouterr().out
    assert f"* {text}" in report
    assert f"  {socket.gethostname()}\n" in report


def test_figures_from_before_a_nan_do_not_pass_for_the_last_word(page, job):
    # As if the page had last asked before that step.
    page.route("**/summary", lambda route: route.continue_(url=f"{route.request.url}?until={NAN_STEP - 1}"))
    show(page, job, "nan")
    expect(region(page, "Findings")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert", name="Later incident")).to_contain_text("a gradient was not finite")


def test_a_hidden_tab_still_renews_its_figures(page, job):
    page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")
    page.clock.install()
    page.route("**/summary", lambda route: route.abort(), times=1)
    show(page, job, "nan")
    expect(page.get_by_role("main")).to_contain_text("The figures cannot be fetched")
    page.clock.fast_forward(30_000)
    expect(region(page, "Findings")).to_contain_text("infinite or NaN")


def test_a_rank_whose_norm_is_far_from_the_others_is_named_and_drawn(page, job):
    finding = show(page, job, "large loss").get_by_role("listitem").first
    expect(finding).to_contain_text(re.compile(r"The norm of rank 1's gradient is [45]\d times as large"))
    norms = region(page, "Gradient norms")
    expect(norms).to_contain_text(f"All buckets in step {STEPS - 1}")
    bucket = get(job, "large loss", "summary")["findings"][0]["bucket"]
    button(finding, f"Show bucket {bucket}").click()
    expect(norms).to_be_in_viewport()
    own = get(job, "large loss", f"norms?bucket={bucket}")[-1]["ranks"][1]
    expect(norms).to_contain_text(re.compile(f"Bucket {bucket} in step {STEPS - 1}.*Rank 1: {own:.3g}"))
    assert metric(job, "large loss", "gradient_norm", rank=1) > 25 * metric(job, "large loss", "gradient_norm", rank=0)


def test_replicas_that_differ_and_skipped_batches_are_named(page, job):
    expect(show(page, job, "replicas")).to_contain_text(f"0.{MARKUP} was not the same on rank 2")
    assert metric(job, "replicas", "replica_differences_total") == 1
    expect(show(page, job, "skips")).to_contain_text(f"Rank 2 skipped 2 batches in {STEPS} steps, last in step 8.")
    expect(rows_of(region(page, "Ranks")).last).to_have_text(re.compile(f"2{re.escape(socket.gethostname())}$"))
    assert metric(job, "skips", "skipped_batches_total") == 2


def test_exposed_transfers_come_with_a_policy_that_one_click_previews(page, job):
    findings = get(job, "one large bucket", "summary")["findings"]
    (suggestion,) = [finding["suggestion"] for finding in findings if finding["kind"] == "exposed-transfer"]
    role, policy = suggestion["role"], suggestion["policy"]
    shown = show(page, job, "one large bucket")
    expect(shown).to_contain_text(re.compile(rf"Try the {role} policy {policy}.*gain (up to|about) [\d.]+ ms"))
    button(shown, f"Preview {policy}").click()
    expect(region(page, "Preview")).to_contain_text("This would give")
    expect(page.get_by_label(f"{role.title()} policy")).to_have_value(policy)
    expect(button(page, "Activate")).to_be_in_viewport()
    assert len(get(job, "one large bucket", "swaps")) == 1


def test_a_lossy_policys_bytes_and_error_are_in_the_comparison_and_the_preview(page, job):
    show(page, job, "lossy")
    comparison = region(page, "Before and after")
    assert get(job, "lossy", "summary?swap=0")["plan_steps"] < STEPS_A_SIDE
    expect(comparison).to_contain_text(re.compile(f"Before{STEPS_A_SIDE} steps.*After{STEPS_A_SIDE} steps"))
    expect(comparison).not_to_contain_text(re.compile("Measuring|No telling"))
    expect(comparison).to_contain_text(re.compile(r"Sent by a rank4\d\.\d KiB.*Greatest error\u2013[\d.]+%"))
    lossy = re.compile(r"1\d\.\d KiB[\d.]+%")
    expect(rows_of(page.get_by_role("group", name="Lossy buckets")).filter(has_text=lossy)).to_have_count(2)
    expect(rows_of(region(page, "Buckets")).filter(has_text=lossy)).to_have_count(2)
    matrix = max(get(job, "lossy", "summary")["buckets"], key=lambda row: row["bytes_saved"] or 0)
    assert metric(job, "lossy", "bucket_saved_bytes", bucket=matrix["bucket"]) == matrix["bytes_saved"]
    assert metric(job, "lossy", "bucket_error", bucket=matrix["bucket"]) == pytest.approx(matrix["error"])

    page.get_by_label("Reduction policy").select_option("half")
    button(page, "Preview").click()
    expect(region(page, "Preview")).to_contain_text("A rank would send 21.7 KiB less in a step")
    expect(rows_of(region(page, "Preview")).filter(has_text="1.weight")).to_contain_text(
        re.compile(r"10\.7 KiB0\.2\d%")
    )


def test_steps_have_the_time_of_day(job):
    started = get(job, "nothing", "summary")["job"]["started_unix_us"]
    times = [tick["ended_unix_us"] for tick in get(job, "nothing", "history")]
    assert time.time() - 3600 < started / 1e6 < times[0] / 1e6 < times[-1] / 1e6 < time.time()


def test_a_tab_that_is_paused_across_a_restart_starts_afresh(page, job, tmp_path):
    with Proxy(job.url) as proxy, running_job(tmp_path) as restarted:
        page.goto(f"{proxy.url.partition('#')[0]}?model=0#token={VIEW_TOKEN}")
        expect(step_heading(page)).to_have_text(f"Step {STEPS - 1}")
        button(page, "Pause").click()
        expect(region(page, "Headline")).to_contain_text("Paused")
        proxy.point_at(restarted.url)
        expect(region(page, "Buckets")).to_contain_text("table.weight")
        expect(region(page, "Headline")).not_to_contain_text("Paused")
        expect(rows_of(region(page, "Ranks"))).to_have_count(2)
