"""The manual's Python code runs as written, and its links lead somewhere."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketline
from known_gradients import Given, gradients, of_all_ranks, reduce
from python_sdk import import_sdk, run_as_policy_module
from ranks import TEST_GUESTS, on_ranks
from reference import batch, small_net

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Code that other tests run, or that cannot run here.
ELSEWHERE = {
    "trainers.md": "test_lightning.py and test_accelerate.py run it",
    "fsdp2.md": "test_hsdp.py runs it",
    "gpu.md": "it needs a GPU",
}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def block_with(page, words, language="python"):
    (code,) = [code for code in blocks(ROOT / "docs" / page, language) if words in code]
    return code


def wrap_under(policy, shape):
    """Runs a Python policy's program through a test guest, which saves building a component."""
    operations = [
        {"name": each.name, "inputs": each.inputs, "numbers": each.numbers, "label": each.label}
        for each in import_sdk().record_program(policy, shape).operations
    ]
    reduction = bucketline.Policy(TEST_GUESTS / "program.wasm", operations=operations)
    return bucketline.DistributedDataParallel(Given([shape]), reduction=reduction)


def test_the_example_policy_is_the_one_that_a_new_project_gets():
    example = block_with("writing-a-policy.md", "class ByCount")
    template = Path(bucketline.__file__).parent / "_authoring" / "kit" / "templates" / "bucketing.py"
    assert example[example.index("    count:") :] in template.read_text()


def test_the_example_program_in_rust_is_a_test_guest():
    guest = ROOT / "guest-policies" / "testing" / "majority-sign" / "src" / "lib.rs"
    assert block_with("programs.md", "MajoritySign", "rust") in guest.read_text()


@on_ranks()
def test_the_example_program_in_python_keeps_a_matrix_of_low_rank(me):
    wrapped = wrap_under(run_as_policy_module(block_with("programs.md", "class LowRank")).LowRank(), (70, 90))
    parts = [batch(0, 1, 70, 4) @ batch(rank, 2, 4, 90) for rank in range(me.size)]
    torch.testing.assert_close(reduce(wrapped, [parts[me.rank]]), [sum(parts) / me.size], rtol=0, atol=1e-2)


@on_ranks()
def test_the_tutorial_compresses_to_signs_with_error_feedback(me):
    source, unit_test = block_with("writing-a-policy.md", "class Signs"), {}
    assert len(source.splitlines()) < 30
    wrapped, residuals = wrap_under(run_as_policy_module(source).Signs(), (16, 256)), 0
    for step in range(3):
        wanted = of_all_ranks(me, step, [(16, 256)])[0] + residuals
        sent = wanted.sign() * wanted.abs().mean(2, keepdim=True).bfloat16()
        residuals = wanted - sent
        torch.testing.assert_close(reduce(wrapped, gradients(me.rank, step, [(16, 256)])), [sent.mean(0)])
    exec(block_with("writing-a-policy.md", "def test_"), unit_test)
    unit_test["test_only_large_tensors_are_compressed"]()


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
        if not dist.is_initialized():
            start("bucketline")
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
