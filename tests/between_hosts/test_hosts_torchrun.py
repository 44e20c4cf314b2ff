"""A job under one torchrun agent a host comes through its faults with the weights of an undisturbed one."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
from torch.distributed import run as torchrun

import hosts_job
from hosts import has_namespaces, make_site, run_on_hosts
from ranks import PATIENCE_S, free_port, run_ranks

LINK_TIMEOUT_S = 3
# For each fault: what the ranks that it did not hit must say, and how soon.
VERDICTS = {
    "kill": ("rank {rank} died", 8),
    "freeze": ("rank {rank} did not arrive", hosts_job.TIMEOUT.seconds + 5),
    "partition": ("cannot be reached", LINK_TIMEOUT_S + 6),
}
# The ranks of each host, the rendezvous, and each fault with its rank and step.
JOBS = {
    "2 by 2": ([2, 2], "static", [("kill", 2, 2), ("freeze", 3, 4), ("partition", 2, 6)]),
    "3 unequal": ([1, 3, 2], "static", [("kill", 3, 2), ("freeze", 4, 4), ("partition", 1, 6)]),
    "elastic": ([2, 2], "c10d", [("kill", 0, 3)]),
}


def agent(site, host, options):
    os.setsid()
    site.enter(host)
    os.environ["BUCKETLINE_LINK_TIMEOUT"] = str(LINK_TIMEOUT_S)
    # Forked workers need not import PyTorch again.
    torchrun.main(["--start-method=fork", "--run-path", "--max-restarts=9", *options])


@contextlib.contextmanager
def agents(site, counts, rendezvous, arguments):
    port = free_port()
    started = []
    try:
        for host, count in enumerate(counts):
            options = [f"--nnodes={len(counts)}", f"--nproc-per-node={count}", f"--local-addr={site.address(host)}"]
            options += [f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint={site.address(0)}:{port}", "--rdzv-id=job"]
            options += [f"--node-rank={host}" if rendezvous == "static" else f"--rdzv-conf=is_host={host == 0}"]
            options += [f"--log-dir={arguments[0]}/agent-{host}", hosts_job.__file__, *arguments]
            started.append(multiprocessing.get_context("fork").Process(target=agent, args=(site, host, options)))
            started[-1].start()
        yield started
    finally:
        for process in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def read_when_written(path: Path):
    deadline = time.monotonic() + PATIENCE_S
    while not path.exists():
        assert time.monotonic() < deadline, f"there is no {path.name}"
        time.sleep(0.02)
    return path.read_text().split(maxsplit=1)


def witness(fault, rank, step, site, layout, folder):
    pid, began = read_when_written(folder / f"{fault}.began")
    if fault == "partition":
        site.cut(layout[rank])
        (folder / "partition.made").touch()
    words, within_s = VERDICTS[fault]
    for other in range(len(layout)):
        if other != rank or fault == "partition":
            when, error = read_when_written(folder / f"step-{step}-rank-{other}.error")
            assert words.format(rank=rank) in error and float(when) - float(began) < within_s, (other, error)
    if fault == "partition":
        site.heal(layout[rank])
    elif fault == "freeze":
        os.kill(int(pid), signal.SIGCONT)


def restart_through(counts, rendezvous, faults, folder):
    # Loopback cannot be cut.
    faults = [fault for fault in faults if fault[0] != "partition" or has_namespaces()]
    layout = [host for host, count in enumerate(counts) for _ in range(count)]
    undisturbed, disturbed = folder / "undisturbed", folder / "disturbed"
    undisturbed.mkdir()
    disturbed.mkdir()
    with make_site(len(counts)) as site:
        run_on_hosts(lambda me: hosts_job.train(undisturbed), layout, site)
        arguments = [str(disturbed), *(":".join(map(str, fault)) for fault in faults)]
        with agents(site, counts, rendezvous, arguments) as started:
            for fault in faults:
                witness(*fault, site, layout, disturbed)
            for process in started:
                process.join(PATIENCE_S)
                assert process.exitcode == 0
    (steps, weights), (_, expected) = (torch.load(each / "checkpoint.pt") for each in (disturbed, undisturbed))
    assert steps == hosts_job.STEPS
    assert all(weights[name].numpy().tobytes() == expected[name].numpy().tobytes() for name in expected)


@pytest.fixture(scope="module")
def failures(request):
    """The jobs mostly wait, so they run side by side."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]

    def run_job(me):
        try:
            restart_through(*JOBS[names[me.rank]], Path(tempfile.mkdtemp(dir=me.folder)))
        except BaseException:
            return traceback.format_exc()

    return dict(zip(names, run_ranks(run_job, len(names), backend=None, patience_s=280), strict=True))


@pytest.mark.parametrize("name", JOBS)
def test_a_job_restarts_from_its_checkpoint(name, failures):
    assert failures[name] is None, failures[name]
