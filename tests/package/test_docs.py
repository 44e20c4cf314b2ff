"""The manual's Python code runs as written, and its links lead somewhere."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketline
from ranks import TEST_GUESTS, on_ranks
from reference import batch, small_net

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Code that other tests run, or that cannot run here.
ELSEWHERE = {
    "trainers.md": "test_lightning.py and test_accelerate.py run it",
    "gpu.md": "it needs a GPU",
}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_example_policy_is_the_one_that_a_new_project_gets():
    (example,) = [code for code in blocks(ROOT / "docs" / "writing-a-policy.md") if "bucketline_policy" in code]
    template = Path(bucketline.__file__).parent / "_authoring" / "kit" / "templates" / "bucketing.py"
    assert example[example.index("    count:") :] in template.read_text()


@on_ranks(backend=None)
def test_the_code_runs(me):
    def start(backend):
        dist.destroy_process_group() if dist.is_initialized() else None
        init_process_group(
            backend, store=dist.FileStore(str(me.folder / f"store-{next(numbers)}")), rank=me.rank, world_size=me.size
        )

    numbers, init_process_group, patch = iter(range(100)), dist.init_process_group, pytest.MonkeyPatch()
    (me.folder / str(me.rank) / "mine").mkdir(parents=True)
    patch.chdir(me.folder / str(me.rank))
    patch.setattr(dist, "init_process_group", start)
    patch.setattr("bucketline._support.address.DEFAULT_DASHBOARD", "127.0.0.1:0")
    shutil.copy(TEST_GUESTS / "one-each.wasm", "mine.wasm")
    start("bucketline")

    ran = 0
    for page in (page for page in PAGES if page.name not in ELSEWHERE):
        # What the text around the code takes as given.
        names = {"torch": torch, "bucketline": bucketline, "Path": Path, "json": json}
        names |= {"model": small_net(), "loader": [batch(me.rank, number).half() for number in range(2)]}
        names["loss_of"] = lambda model, inputs: model(inputs).float().mean()
        # The policy that writing-a-policy.md has its reader build is tried in test_authoring.py.
        for code in (code for code in blocks(page) if "bucketline_policy" not in code and "mine/mine.wasm" not in code):
            exec(compile(code, page.name, "exec"), names)
            ran += 1
    assert ran >= 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
