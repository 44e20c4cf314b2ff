import os
import signal

import pytest

# Set before PyTorch is imported: ranks are forked, which a pool of threads does not survive.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for option in ("BUCKETING", "REDUCTION", "DASHBOARD", "RECORD"):
    os.environ.pop(f"BUCKETLINE_{option}", None)
# A shell makes its background jobs ignore Ctrl-C, and the processes that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("card", "given", "ranks", "reference")
