"""Runs the demo under each built-in reduction, and fails if a final loss is more than 10% from that of the mean.

Arguments go to the demo. With its default of two ranks the median is the mean, so also try `--ranks 3`.
"""

import os
import re
import subprocess
import sys


def final_loss(reduction):
    command = [sys.executable, "-m", "bucketline", "demo", *sys.argv[1:], "--reduction", reduction]
    environment = {**os.environ, "BUCKETLINE_DASHBOARD": "127.0.0.1:0"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(re.search(r"^Final loss: (\d+\.\d+)", output, re.MULTILINE)[1])


if __name__ == "__main__":
    mean, worst = final_loss("mean"), 0.0
    print(f"mean: {mean:.4f}", flush=True)
    for reduction in ("half", "top-k", "median"):
        loss = final_loss(reduction)
        worst = max(worst, abs(loss / mean - 1))
        print(f"{reduction}: {loss:.4f} ({loss / mean - 1:+.1%})", flush=True)
    sys.exit(worst > 0.1)
