"""What happens where CUDA is missing or broken, that every kernel compiles, and what a device's own thread may do."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from bucketline._ddp.backward import BackwardWatch
from bucketline._support import cuda
from ranks import on_ranks

KERNELS = Path(__file__).parents[2] / "host" / "cuda" / "kernels"


def has_driver():
    return (
        subprocess.run(
            [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], capture_output=True
        ).returncode
        == 0
    )


without_a_driver = pytest.mark.skipif(has_driver(), reason="this machine has an NVIDIA driver")


@without_a_driver
@on_ranks()
def test_a_cuda_tensor_gets_a_plain_error_and_the_cpu_still_works(me):
    device = cuda.Device(torch.device("cpu"), 0, lambda: 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "device_of", lambda _: device)
        for use in (
            lambda: dist.all_reduce(torch.ones(1)),
            lambda: bucketline.DistributedDataParallel(nn.Linear(2, 2)),
        ):
            with pytest.raises(RuntimeError, match=r"rank 0 cannot use CUDA: no NVIDIA driver .*bucketline doctor"):
                use()
    dist.all_reduce(total := torch.ones(1))
    assert total == me.size


@without_a_driver
def test_the_doctor_says_what_was_found():
    environment = {**os.environ, "BUCKETLINE_NCCL_LIBRARY": "/no/such/library"}
    report = subprocess.check_output([sys.executable, "-m", "bucketline", "doctor"], env=environment, text=True)
    assert re.search(r"^ok +PyTorch +2\.", report, re.MULTILINE) and re.search(
        r"^ok +NVRTC +1\d\.", report, re.MULTILINE
    )
    assert re.search(r"^no +NCCL +BUCKETLINE_NCCL_LIBRARY names /no/such/library", report, re.MULTILINE)
    assert report.endswith("Training on the CPU: ready.\nTraining on CUDA: needs driver, NCCL.\n")


@without_a_driver
def test_the_driver_is_preferred_to_a_toolkits_stub(tmp_path):
    # What a stub says to cuInit, the only function that this one has.
    source = b'extern "C" int cuInit(unsigned) { return 34; }'
    subprocess.run(["g++", "-shared", "-x", "c++", "-", "-o", tmp_path / "libcuda.so"], input=source, check=True)
    driver = subprocess.check_output([Path(__file__).parents[1] / "stand_in" / "build"], text=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{tmp_path}:{Path(driver).parent}"}
    program = "import bucketline; print(bucketline._native.diagnose_cuda()[0])"
    report = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert report == "('driver', True, 'for CUDA 13.0')\n"


@pytest.mark.parametrize("architecture", [75, 80, 90, 100])
@on_ranks(1, backend=None)
def test_every_kernel_compiles_without_spills_and_packing_moves_16_bytes_at_a_time(me, architecture):
    """In a process of its own, as NVRTC starts the driver."""
    source = b"".join(path.read_bytes() for path in [*sorted(KERNELS.glob("*.cuh")), *sorted(KERNELS.glob("*.cu"))])
    listing = subprocess.check_output(["g++", "-E", "-x", "c++", "-DKERNEL(name,_)=@name", "-"], input=source)
    names = re.findall(rb"@(\w+)", listing)
    assert {b"move_f64_bf16", b"sort_by_digit", b"count_below"} <= {*names}

    nvrtc, program = ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.split('.')[0]}"), ctypes.c_void_p()
    source += b"".join(b"ENTRY(%s)\n" % name for name in names)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"all.cu", 0, None, None)
    flags = f"-arch=sm_{architecture} --std=c++17 --fmad=false --diag-suppress=177 --ptxas-options=-v".encode().split()
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    nvrtc.nvrtcGetProgramLog(program, text := ctypes.create_string_buffer(16 << 20))
    assert status == 0 and b"warning" not in text.value, text.value.decode()
    in_memory = dict(re.findall(rb"Function properties for (\w+)\n.*?(\d+ bytes stack frame.*)", text.value))
    assert in_memory == dict.fromkeys(names, b"0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")

    nvrtc.nvrtcGetPTX(program, text)
    entries = dict(entry.split("(", 1) for entry in text.value.decode().split(".entry ")[1:])
    assert sorted(entries) == sorted(name.decode() for name in names)
    for name, body in entries.items():
        if name.startswith(("move_", "sum_parts_", "store_chain")):
            for access in ("ld", "st"):
                assert re.search(rf"{access}(\.global)?\.(v[48]\.\w32|v[24]\.\w64)", body), (
                    f"{name} has no wide {access}"
                )


@on_ranks(1, backend=None)
def test_a_forward_waits_while_a_devices_thread_drops_a_failed_backward(me):
    class Listener:
        def backward_began(self):
            events.append("began")

        def backward_failed(self):
            is_dropping.set()
            time.sleep(0.3)
            events.append("failed")

    def backward():
        loss = torch.ones((), requires_grad=True) * 2
        loss.grad_fn.register_prehook(watch.enter)
        loss.grad_fn.register_prehook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            loss.backward()

    events, is_dropping, listener = [], threading.Event(), Listener()
    watch = BackwardWatch(listener)
    threading.Thread(target=backward).start()
    is_dropping.wait()
    watch.fail_if_cut_short()
    assert events == ["began", "failed"]
