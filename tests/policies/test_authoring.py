"""From `bucketline policy new` to a policy in a running job."""

import contextlib
import copy
import importlib.util
import io
import json
import logging.handlers
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import bucketline
from bucketline._cli.main import main
from known_gradients import Given, gradients, of_all_ranks, reduce
from ranks import run_ranks, seeded

# A Python policy is compiled at low priority, which takes minutes beside other tests.
pytestmark = pytest.mark.timeout(900)

PROJECTS = [
    ("rust", "bucketing"),
    ("rust", "reduction"),
    ("rust", "custom-reduction"),
    ("python", "bucketing"),
    ("python", "reduction"),
]
# Appended to the class of the Python bucketing project, which takes too long to build for a project of their own.
MISHAPS = """
        print("planned", len(model.parameters), "on", model.ranks, end="")
        if self.count == 12:
            plan.call_again_after(2)
            if model.timed_steps:
                step, first = model.timed_steps[-1], model.parameters[0]
                assert step.ready_us(0) + step.transfer_us(0) > 0 and step.backward_us + step.exposed_us > 0
                raise ValueError(f"{len(model.timed_steps)} {first.usage} {first.bucket} {step.bytes_sent(0) > 0}")
        if self.count == 13:
            raise KeyError(model.parameters[0].name)
"""
# Likewise for the Python reduction project. A size of 7 MiB selects its programs.
COMPRESSOR = """
    def program(self, parameter, step):
        if len(parameter.shape) < 2:
            return None
        residual = step.residual()
        wanted = step.gradient + residual
        sent = wanted.top_k(1, wanted.shape[1])
        residual.store(wanted - sent.unpack())
        step.report("ranks", step.ranks())
        return (parameter.reported("ranks") or 2) * step.gather(sent).fold("sum")

    def call_again_after(self):
        return 3

    wire_recipes = recipes

    def recipes(self, model, buckets):
        return (Reduction.recipes if self.from_mb.bytes == 7 << 20 else HalveLarge.wire_recipes)(self, model, buckets)
"""
ADDITIONS = {("python", "bucketing"): MISHAPS, ("python", "reduction"): COMPRESSOR}


def policy(*arguments, fails=False):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["policy", *map(str, arguments)])
    assert status == int(fails), err.getvalue()
    return err.getvalue() if fails else out.getvalue()


def checked(*arguments):
    return json.loads(policy("check", *arguments, "--json"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives the component of a new project, which is built once."""
    parent = tmp_path_factory.mktemp("my policies")

    def build(lang, world):
        name = f"{lang}-{world}"
        component = parent / name / f"{name}.wasm"
        if not component.parent.exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(parent)
                policy("new", name, "--lang", lang, "--world", world)
            if addition := ADDITIONS.get((lang, world)):
                with (parent / name / "policy.py").open("a") as source:
                    source.write(addition)
            assert str(component) in policy("build", parent / name)
        return component

    return build


@pytest.mark.parametrize(
    "name", ["", "../up", "a/b", "Mine", "7up", "a--b", "a-", "a_b", "a\n", "é", "a" * 65, "serde"]
)
def test_a_bad_name_writes_nothing(name):
    assert policy("new", name, "--lang", "rust", fails=True).count("\n") == 1
    assert not os.listdir()


def test_python_cannot_be_a_custom_reduction():
    assert "use --lang rust" in policy("new", "mine", "--lang", "python", "--world", "custom-reduction", fails=True)
    assert not os.listdir()


def test_nothing_is_overwritten():
    policy("new", "mine", "--lang", "python")
    Path("mine/policy.py").write_text("edited")
    assert "exists already" in policy("new", "mine", "--lang", "python", fails=True)
    assert Path("mine/policy.py").read_text() == "edited"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, "no Cargo.toml or policy.py"),
        ("class A(Bucketing:", "not valid Python"),
        ("class A: ...", "one class that derives from Bucketing or Reduction, not 0"),
        ("class A(Bucketing): ...\nclass B(bucketline_policy.Reduction): ...", "not 2"),
        ("import bucketline_policy as bp\nclass A(bp.Bucketing): ...\nclass B(bp.Reduction): ...", "not 2"),
    ],
)
def test_what_is_no_project_is_not_built(source, expected):
    if source is not None:
        Path("policy.py").write_text(source)
    assert expected in policy("build", fails=True)


def test_a_missing_tool_is_named_with_its_remedy(monkeypatch, tmp_path):
    policy("new", "in-rust", "--lang", "rust")
    policy("new", "in-python", "--lang", "python")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("BUCKETLINE_CACHE", str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "rustup" in policy("build", "in-rust", fails=True)
    assert "pip install 'bucketline[python-policies]'" in policy("build", "in-python", fails=True)


def test_projects_of_one_name_are_kept_apart(built):
    first = built("rust", "bucketing")
    shutil.copytree(first.parent, "second")
    source = Path("second/src/lib.rs")
    source.write_text(source.read_text().replace("ByCount", "Second"))
    for folder, title in [(Path("second"), "Second"), (first.parent, "ByCount")]:
        policy("build", folder)
        assert checked(folder / first.name)["policy"]["config_schema"]["title"] == title
    source.write_text("not Rust")
    assert "did not build" in policy("build", "second", fails=True)


@pytest.mark.parametrize("lang", ["rust", "python"])
def test_a_bucketing_project_plans_a_saved_model(built, lang):
    types = ["float32", "float32", "float32", "float16"]
    saved = [
        {"name": name, "shape": [4], "dtype": dtype, "layout": "dense"}
        for name, dtype in zip("abcd", types, strict=True)
    ]
    Path("model.json").write_text(json.dumps(saved))
    report = checked(built(lang, "bucketing"), "--model", "model.json", "--set", "count=2")
    assert [bucket["parameters"] for bucket in report["plan"]["buckets"]] == [["d"], ["c", "b"], ["a"]]
    count = report["policy"]["config_schema"]["properties"]["count"]
    assert (count["type"], count["default"], count["description"]) == ("integer", 8, "The most parameters in a bucket.")
    assert "`count`" in policy("check", built(lang, "bucketing"), "--set", "count=0", fails=True)
    assert "did you mean `count`?" in policy("check", built(lang, "bucketing"), "--set", "cuont=2", fails=True)


@pytest.mark.parametrize("lang", ["rust", "python"])
def test_a_reduction_project_gives_recipes(built, lang):
    buckets = checked(built(lang, "reduction"), "--model", "recommender", "--set", "from_mb=2\xa0MB")["plan"]["buckets"]
    wires = [bucket["recipe"]["wire"] for bucket in buckets]
    assert wires == ["bfloat16" if it["layout"] == "dense" and it["bytes"] >= 2 << 20 else None for it in buckets]
    assert set(wires) == {"bfloat16", None}


def test_a_python_policy_gives_programs(built):
    reduction = bucketline.Policy(built("python", "reduction"), from_mb=7)

    def train(me):
        shapes = [(6, 9), (5,)]
        wrapped, residuals = bucketline.DistributedDataParallel(Given(shapes), reduction=reduction), 0
        for step in range(3):
            matrices, vectors = of_all_ranks(me, step, shapes)
            wanted = matrices + residuals
            sent = wanted * (wanted.abs() == wanted.abs().amax(2, keepdim=True))
            residuals = wanted - sent
            results = reduce(wrapped, gradients(me.rank, step, shapes))
            torch.testing.assert_close(results, [2 * sent.sum(0), vectors.mean(0)])
        # Once the policy has read its report, that takes the place of the 2.
        own = [torch.eye(6, 9) * 1e6, torch.zeros(5)]
        while (factor := round(reduce(wrapped, own)[0][0, 0].item() / me.size / 1e6)) == 2:
            pass
        assert factor == me.size

    run_ranks(train)


def test_a_python_policy_can_print_and_raise(built):
    component = built("python", "bucketing")
    assert "planned 76 on 5" in policy("check", component, "--ranks", 5)
    line = len((component.parent / "policy.py").read_text().splitlines())
    assert f"KeyError: 'head.weight' (at policy.py:{line})" in policy(
        "check", component, "--set", "count=13", fails=True
    )


def test_a_python_policy_is_called_again_with_timings(built):
    bucketing = bucketline.Policy(built("python", "bucketing"), count=12)

    def train(me):
        logging.getLogger("bucketline").addHandler(logged := logging.handlers.BufferingHandler(1000))
        model = bucketline.DistributedDataParallel(nn.Linear(4, 4), bucketing=bucketing)
        while model.plan().bucketing != "fallback":
            model(torch.ones(4)).sum().backward()
        return [record.getMessage() for record in logged.buffer]

    assert any("it refused: 2 1.0 0 True" in line for line in run_ranks(train, 2)[0])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["size-cap", "--set", "cap_mb=1000"], "0 134.7 MiB float32 dense mean head.weight, 74 more, tokens.weight"),
        (["size-cap", "--set", "cap_mb=7"], "cap_mb number or string"),
        (["mean"], "Config: no keys"),
        (["half", "--model", "mixed-precision"], "float32 dense mean, bfloat16 on the wire"),
        (["median", "--model", "recommender"], "dense custom, else mean"),
    ],
)
def test_the_report_is_readable(arguments, expected):
    assert expected in " ".join(policy("check", *arguments).split())


@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        (["missing.wasm"], "", "missing.wasm"),
        (["size-cap", "--set", "cap=1"], "", "did you mean `cap_mb`"),
        (["size-cap", "--model", "gpt"], "", "neither a file nor one of transformer"),
        (["size-cap", "--model", "."], "", "Is a directory"),
        (["size-cap", "--model", "saved"], "PK", "is not JSON"),
        (["size-cap", "--model", "saved"], "{}", "must hold a JSON list"),
        (["size-cap", "--model", "saved"], '[{"name": "a"}]', "entry 0 of the model's list is not valid: missing"),
    ],
)
def test_a_failed_check_is_one_line(arguments, text, expected):
    Path("saved").write_text(text)
    error = policy("check", *arguments, fails=True)
    assert expected in error
    assert error.count("\n") == 1


def train_while_pushing(me, component, settings):
    """Returns what the command printed, the plan after it, and the gradient's error relative to its largest value."""
    net = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1))
    inputs = [torch.randn(4, 16, generator=seeded(rank)) for rank in range(me.size)]
    twin = copy.deepcopy(net)
    local = torch.stack([parameters_to_vector(torch.autograd.grad(twin(x).sum(), twin.parameters())) for x in inputs])
    model = bucketline.DistributedDataParallel(net, dashboard="127.0.0.1:0")
    if me.rank == 0:
        command = [sys.executable, "-m", "bucketline", "policy", "push", component, "--url", model.dashboard_url]
        push = subprocess.Popen([*command, *settings], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    pushing = torch.ones(1)
    while pushing.item():
        if me.rank == 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                push.wait(0.2)
            pushing[0] = push.returncode is None
        dist.broadcast(pushing, 0)
        model.zero_grad()
        model(inputs[me.rank]).sum().backward()
    reduced = parameters_to_vector(parameter.grad for parameter in net.parameters())
    error = (reduced - local.mean(0)).abs().max() / local.abs().max()
    plan = model.plan()
    summary = {"bucketing": plan.bucketing, "reduction": plan.reduction, "buckets": len(plan.buckets)}
    return me.rank == 0 and push.stdout.read(), summary, error.item()


@pytest.mark.parametrize(("lang", "world"), PROJECTS)
def test_a_project_runs_in_a_job(built, lang, world):
    component = built(lang, world)
    setting = {"bucketing": "count=1", "reduction": "from_mb=0", "custom-reduction": "fallback=raise"}[world]
    results = run_ranks(lambda me: train_while_pushing(me, component, ["--set", setting]))
    role = world.removeprefix("custom-")
    assert f"{component.stem} is the {role} policy of model 0 from step" in results[0][0]
    for _, plan, error in results:
        assert plan[role] == component.stem
        if world == "bucketing":
            assert plan["buckets"] == 4
            assert error < 1e-6
        else:
            assert 1e-5 < error < 1e-2
