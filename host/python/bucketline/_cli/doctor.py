"""`bucketline doctor`: what this machine has of the things that bucketline needs."""

import argparse
import platform

from .. import _native
from .._support.command import Subparsers, add_command

Finding = tuple[str, bool, str]


def add_commands(subparsers: Subparsers) -> None:
    summary = "say what was found of PyTorch, the NVIDIA driver, NCCL and NVRTC"
    description = "Says what was found of PyTorch, the NVIDIA driver, NCCL and NVRTC. The status is 1 without PyTorch."
    add_command(subparsers, "doctor", summary, [""], _run, description)


def _pytorch() -> list[Finding]:
    try:
        # This also loads the NCCL and NVRTC that come with it.
        import torch
    except Exception as error:
        return [("PyTorch", False, f"{error}; run: pip install torch")]
    found = ("PyTorch", True, torch.__version__)
    if torch.version.cuda is None:
        return [found, ("PyTorch's CUDA", False, "this build of PyTorch has none")]
    return [found, ("PyTorch's CUDA", True, torch.version.cuda)]


def _run(_: argparse.Namespace) -> int:
    pytorch, *for_cuda = _pytorch()
    for_cuda += _native.diagnose_cuda()
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name, is_usable, text in [
        ("bucketline", True, _native.__version__),
        ("Python", True, python),
        pytorch,
        *for_cuda,
    ]:
        print(f"{'ok' if is_usable else 'no':<4}{name:<16}{text}")
    lacking = [name for name, is_usable, _ in [pytorch, *for_cuda] if not is_usable]
    print(f"\nTraining on the CPU: {'ready' if pytorch[1] else 'needs PyTorch'}.")
    print(f"Training on CUDA: {'needs ' + ', '.join(lacking) if lacking else 'ready'}.")
    return 0 if pytorch[1] else 1
