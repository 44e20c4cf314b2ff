"""`bucketline bench reductions` on two hosts with a slow link. Run it as root on an otherwise idle machine."""

import argparse
import os
import sys

os.environ["OMP_NUM_THREADS"] = "1"

from bucketline._cli.main import main as bucketline
from hosts import has_namespaces, make_site, run_on_hosts
from ranks import free_port


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to that command.")
    parser.add_argument("--rate", default="100mbit")
    (options, others), port = parser.parse_known_args(), free_port()
    if not has_namespaces():
        sys.exit("shaping a link needs root and iproute2")

    def rank(me):
        os.environ.update(RANK=str(me.rank), WORLD_SIZE="2", MASTER_ADDR=site.address(0), MASTER_PORT=str(port))
        return bucketline(["bench", "reductions", *others])

    with make_site(2, rate=options.rate) as site:
        sys.exit(max(run_on_hosts(rank, [0, 1], site, backend=None, patience_s=1800)))


if __name__ == "__main__":
    main()
