"""The package and PyTorch can be imported in either order, and the package alone does not import PyTorch."""

import subprocess
import sys

import pytest

USE_THE_BACKEND = """
import torch.distributed as dist
dist.init_process_group("bucketline", store=dist.HashStore(), rank=0, world_size=1)
assert issubclass(bucketline.DistributedDataParallel, torch.nn.parallel.DistributedDataParallel)
assert torch._dynamo.trace_rules.check(bucketline.clip_grad_norm_.__wrapped__), "Dynamo would trace it"
"""


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "imports",
    [
        "import torch._dynamo, bucketline",
        "import importlib.util, bucketline; importlib.util.find_spec('torch'); import torch",
        "from bucketline import GradScaler; import bucketline, torch",
    ],
)
def test_the_backend_is_registered(imports):
    run(f"{imports}\nassert 'bucketline' in torch.distributed.Backend.backend_list{USE_THE_BACKEND}")


def test_a_policy_can_be_checked_without_pytorch():
    check = "from bucketline._cli.main import main; sys.exit(main(['policy', 'check', 'half']))"
    run(f"import sys; sys.modules['torch'] = None; {check}")


def without(library, program):
    command = [sys.executable, "-c", f"import sys; sys.modules[{library!r}] = None; import bucketline; {program}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr.splitlines()


@pytest.mark.parametrize(
    ("library", "program", "requirement"),
    [
        ("lightning", "import bucketline.lightning", "'bucketline[lightning]'"),
        ("pytorch_lightning", "import bucketline.pytorch_lightning", "pytorch-lightning"),
        ("accelerate", "bucketline.accelerate.enable()", "'bucketline[accelerate]'"),
        ("transformers", "import bucketline.transformers", "transformers"),
        ("torch", "bucketline.DistributedDataParallel", "torch"),
    ],
)
def test_a_missing_library_is_named_with_the_command_that_gets_it(library, program, requirement):
    last = without(library, program)[-1]
    assert last.endswith(f"needs {library}, which is not installed; get it with `pip install {requirement}`")


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_a_command_that_needs_pytorch_says_so(command):
    lines = without("torch", f"from bucketline._cli.main import main; sys.exit(main([{command!r}]))")
    assert lines[-1].startswith(f"bucketline {command}: ") and lines[-1].endswith("`pip install torch`")
