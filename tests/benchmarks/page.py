"""The page's frame times on a record of 64 ranks and 500 buckets, beside those on a small one.

Each record is replayed as a live job. A frame's work is the CPU time of Chromium's main thread, which a screen's rate
does not round; the longest frame shows stutter.
"""

import statistics
import tempfile
from pathlib import Path

import records
from page_proxy import Proxy
from page_support import LAPTOP, button, chart, chromium, region, viewing

FRAMES = 240
SIZES = {"small": {"ranks": 3, "buckets": 12, "steps": 40}, "large": {"ranks": 64, "buckets": 500, "steps": 16}}

# Acts on an element once in each frame, and gives the times between the frames.
RUN_FRAMES = """async (element, [action, frames]) => {
    const actions = {
        watch: () => {},
        scroll: (frame) => element.scrollTo({ top: (frame * 40) % (element.scrollHeight - element.clientHeight + 1) }),
        zoom: (frame) => element.dispatchEvent(new KeyboardEvent("keydown", { key: "+-"[frame % 2], bubbles: true })),
    };
    element.scrollIntoView({ block: "center" });
    const times = [];
    for (let frame = 0; frame <= frames; frame++) {
        times.push(await new Promise(requestAnimationFrame));
        actions[action](frame);
    }
    return times.slice(1).map((time, index) => time - times[index]);
}"""


def measure(page):
    """For each activity: the work of a frame, the median frame and the longest, in ms."""
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_ms():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return 1000 * next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    def run(element, action):
        before = busy_ms()
        frames = element.evaluate(RUN_FRAMES, [action, FRAMES])
        return (busy_ms() - before) / FRAMES, statistics.median(frames), max(frames)

    region(page, "Rank 0").wait_for()
    results = {"watching": run(chart(page), "watch"), "zooming": run(chart(page), "zoom")}
    results["scrolling the bucket table"] = run(page.get_by_role("group", name="Bucket table"), "scroll")
    page.get_by_label("Ranks shown").select_option("All ranks")
    region(page, "Rank 1").wait_for()
    results["zooming, all ranks"] = run(chart(page), "zoom")
    results["scrolling, all ranks"] = run(chart(page), "scroll")
    if button(page, "Show names").count():
        button(page, "Show names").click()
    results["scrolling, all ranks by name"] = run(chart(page), "scroll")
    return results


def main():
    results = {}
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for size, options in SIZES.items():
            record = records.write(Path(folder) / f"{size}.jsonl", **options)
            with viewing(record) as url, Proxy(url, as_live=True) as proxy, browser.new_page(viewport=LAPTOP) as page:
                page.goto(proxy.url)
                results[size] = measure(page)
    print(f"{'ms a frame: work / median / longest':<36}{'3 x 12':>22}{'64 x 500':>22}{'work, ratio':>14}")
    for activity, small in results["small"].items():
        large = results["large"][activity]
        cells = "".join(f"{' / '.join(f'{ms:.1f}' for ms in figures):>22}" for figures in (small, large))
        print(f"{activity:<36}{cells}{large[0] / small[0]:>14.1f}")


if __name__ == "__main__":
    main()
