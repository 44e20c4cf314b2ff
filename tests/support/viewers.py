"""Stands in for people who watch a job: `python tests/support/viewers.py COUNT`, with the dashboard's URL on stdin.

A viewer asks as much as the page does: it follows the ticks, and every second fetches a summary, the status and a step,
and in every other the norms. Every tenth is stuck: it asks for whole steps and reads none.
"""

import contextlib
import itertools
import subprocess
import sys
import threading
import time

from dashboard_client import Client


@contextlib.contextmanager
def watching(url, count):
    """They are in a process of their own, as a browser is, and are all connected when the block starts."""
    command = [sys.executable, __file__, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            print(url, file=process.stdin, flush=True)
            assert process.stdout.readline() == "watching\n"
            yield process
            assert process.poll() is None, "a viewer failed"
        finally:
            process.kill()


def _poll(client):
    for second in itertools.count():
        for route in ("summary", "status", "steps?last=1", "norms")[: 3 + second % 2]:
            client.get(f"{client.model}/{route}")
        time.sleep(1)


def _follow(events):
    for _ in events:
        pass


def _main(count):
    client, failed, stuck = Client(input()), threading.Event(), []
    threading.excepthook = lambda failure: (print(failure, file=sys.stderr), failed.set())
    for number in range(1, count + 1):
        if number % 10 == 0:
            stuck.append(client.events())
        else:
            threading.Thread(target=_follow, args=(client.events("?brief=true"),), daemon=True).start()
            threading.Thread(target=_poll, args=(client,), daemon=True).start()
    print("watching", flush=True)
    failed.wait()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
