import os

import pytest

# Set before PyTorch is imported: ranks are forked, which a pool of threads does not survive.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.pop("BUCKETLINE_DASHBOARD", None)

pytest.register_assert_rewrite("card", "given", "ranks", "reference")
