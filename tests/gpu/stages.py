"""A pytest plugin for `run`. It orders the tests from the simplest to the hardest, and sums up each stage."""

import os
from collections import Counter

STAGES = ["kernels", "one rank", "several ranks", "policies", "faults"]
BY_FILE = {
    "test_gpu_kernels": "kernels",
    "test_gpu_programs": "policies",
    "test_gpu_policies": "policies",
    "test_gpu_faults": "faults",
}

stage_of, outcomes = {}, {}


def pytest_collection_modifyitems(items):
    for item in items:
        is_alone = hasattr(item, "callspec") and item.callspec.params.get("size") == 1
        stage_of[item.nodeid] = BY_FILE.get(item.path.stem, "one rank" if is_alone else "several ranks")
    items.sort(key=lambda item: STAGES.index(stage_of[item.nodeid]))


def pytest_collection_finish(session):
    outcomes.update((item.nodeid, "not run") for item in session.items)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish():
    with open(os.environ["BUCKETLINE_TEST_SUMMARY"], "a") as summary:
        for stage in STAGES:
            own = {name: outcome for name, outcome in outcomes.items() if stage_of[name] == stage}
            if counts := Counter(own.values()):
                print(f"{stage}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), file=summary)
            for name in (name for name, outcome in own.items() if outcome == "failed"):
                print(f"  FAILED {name}", file=summary)
