"""The package and PyTorch can be imported in either order, and the package alone does not import PyTorch."""

import subprocess
import sys

import pytest

USE_THE_BACKEND = """
import torch.distributed as dist
dist.init_process_group("bucketline", store=dist.HashStore(), rank=0, world_size=1)
assert issubclass(bucketline.DistributedDataParallel, torch.nn.parallel.DistributedDataParallel)
"""


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "imports",
    [
        "import torch, bucketline",
        "import importlib.util, bucketline; importlib.util.find_spec('torch'); import torch",
        "from bucketline import GradScaler; import bucketline, torch",
    ],
)
def test_the_backend_is_registered(imports):
    run(f"{imports}\nassert 'bucketline' in torch.distributed.Backend.backend_list{USE_THE_BACKEND}")


def test_a_policy_can_be_checked_without_pytorch():
    check = "from bucketline._cli import main; sys.exit(main(['policy', 'check', 'half']))"
    run(f"import sys; sys.modules['torch'] = None; {check}")
