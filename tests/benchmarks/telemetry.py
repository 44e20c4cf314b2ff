"""What timings and health cost a step: `tests/benchmarks/run telemetry`, which needs `perf`.

They cannot be turned off, and cost less than the noise between two runs. So `perf` samples rank 0 of two, and this adds
up the functions that take, send and keep them, together with those that they are inlined into. The norms are summed in
the loop that copies a gradient into its bucket. `cargo bench --workspace --bench kernels filling` sets that beside a
plain copy.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from torch import nn

import bucketline
from ranks import run_ranks

SECONDS, SAMPLES_A_SECOND = 8, 5000
FUNCTIONS = re.compile(
    r"bucketline_telemetry|::(timings|gaps|between_steps|wait_clock|records|squares)|Executor::(carry_out|close)"
    r"|Reducer::arrive|FilledBucket::(reduce|measure)|Outcome::new|Later<|postcard|serde|::time::|clock_gettime"
)
# Each with its batch size.
MODELS = {
    "16 layers of 1 MiB, a bucket each": (128, lambda: [nn.Linear(512, 512) for _ in range(16)]),
    "400 small parameters": (128, lambda: [each for _ in range(100) for each in (nn.Linear(64, 64), nn.LayerNorm(64))]),
}


def measure(me, batch, layers):
    def step():
        wrapped.zero_grad()
        wrapped(inputs).square().mean().backward()

    wrapped = bucketline.DistributedDataParallel(nn.Sequential(*layers()), bucket_cap_mb=1, record=me.folder / "run")
    inputs, samples = torch.randn(batch, wrapped.module[0].in_features), me.folder / "perf.data"
    for _ in range(20):
        step()
    counts = [round(SECONDS * 1e6 / wrapped.summary()["step_us"]["p50"])]
    torch.distributed.broadcast_object_list(counts)
    record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", str(SAMPLES_A_SECOND), "-o", samples]
    perf = subprocess.Popen([*record, "-p", str(os.getpid())]) if me.rank == 0 else None
    start = time.perf_counter()
    for _ in range(counts[0]):
        step()
    if perf is None:
        return None
    step_s = (time.perf_counter() - start) / counts[0]
    perf.send_signal(signal.SIGINT)
    perf.wait()
    lines = subprocess.check_output(["perf", "script", "-i", samples, "-F", "ip,sym,dso"], text=True).splitlines()
    own = [line for line in lines if re.search(r"_native|vdso", line) and FUNCTIONS.search(line)]
    return step_s, len(own) / len(lines)


if __name__ == "__main__":
    if shutil.which("perf") is None:
        sys.exit("perf is not on PATH; on Debian, install it with `sudo apt-get install linux-perf`")
    for name, model in MODELS.items():
        step_s, share = run_ranks(lambda me, model=model: measure(me, *model), 2)[0]
        print(f"{name}: {share:.2%} of rank 0's processor time, in steps of {1e3 * step_s:.1f} ms")
