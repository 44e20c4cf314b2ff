"""Correct programs pass on the stand-in, and each kind of mistake is reported."""

import multiprocessing
import subprocess
import sys
import threading
from ctypes import byref, c_float
from functools import partial

import numpy as np
import pytest

from stand_in_calls import (
    Communicator,
    Device,
    UniqueId,
    call,
    count,
    cubin,
    faults_of,
    library,
    library_path,
    make,
    result_of,
)

NOT_READY = 600
INT32, FLOAT32, BFLOAT16 = 2, 7, 9
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)
TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def fault_of(program):
    def run():
        device = Device()
        program(device)
        device.finish()

    return faults_of(run)[0]


def faults_on_ranks(program, size=3, communicators=1):
    ids = [multiprocessing.RawValue(UniqueId) for _ in range(communicators)]
    assert faults_of(lambda: [call("ncclGetUniqueId", byref(each)) for each in ids]) == [""]

    def run(rank):
        device = Device()
        program(device, *(Communicator(each, rank, size).settle() for each in ids))
        device.finish()

    return faults_of(*(partial(run, rank) for rank in range(size)))


def test_a_correct_program_passes_without_waiting_for_the_device():
    def program(device):
        tensor = np.arange(100_003, dtype=np.float32)
        library().stand_in_hold(1)
        buffer = device.allocate(tensor.nbytes)
        call("cuMemcpyDtoDAsync_v2", buffer, tensor, tensor.nbytes, device.first)
        start = device.record(device.first)
        call("cuStreamWaitEvent", device.second, start, 0)
        device.launch("add_one", buffer, tensor.size, device.second)
        call("cuMemcpyDtoDAsync_v2", tensor, buffer, tensor.nbytes, device.second)
        assert count("live bytes") == tensor.nbytes
        call("cuMemFreeAsync", buffer, device.second)
        end, elapsed = device.record(device.second), c_float()
        assert result_of("cuEventQuery", end) == NOT_READY
        assert result_of("cuEventElapsedTime", byref(elapsed), start, end) == NOT_READY
        library().stand_in_hold(0)
        call("cuStreamWaitEvent", 0, end, 0)
        device.launch("add_one", tensor, tensor.size, 0)
        assert (tensor == np.arange(tensor.size) + 2).all()
        call("cuEventElapsedTime_v2", byref(elapsed), start, end)
        assert elapsed.value > 0
        assert [count(what) for what in ("host waits", "live bytes", "launches", "live events")] == [0, 0, 2, 2]

    assert fault_of(program) == ""


def test_threads_meet_at_barriers_and_exchange_values_in_a_warp():
    def program(device):
        tensor = np.arange(64, dtype=np.float32)
        device.launch("reverse", tensor, 0, 0, blocks=1, threads=64)
        assert tensor.tolist() == [*reversed(range(64))]
        device.launch("ask_the_warp", tensor, 0, 0, blocks=1, threads=64)
        assert tensor[[1, 19, 20, 33, 63]].tolist() == [201101, 201117, 121118, 81133, 41161]

    assert fault_of(program) == ""


def test_a_pageable_copy_waits_and_shows_that_fresh_memory_is_garbage():
    def program(device):
        host = np.zeros(5, np.float32)
        buffer = device.allocate(host.nbytes)
        call("cuMemcpyDtoHAsync_v2", host, buffer, host.nbytes, device.first)
        assert np.isnan(host).all() and count("host waits") == 1
        call("cuMemFreeAsync", buffer, device.second)

    assert fault_of(program) == ""


def test_what_needs_no_event_wait():
    def program(device):
        flags, tensor = make("cuMemHostAlloc", 4, 2), np.zeros(8, np.float32)
        for half, stream in enumerate((device.first, device.second)):
            device.launch("add_one", make("cuMemHostGetDevicePointer_v2", flags, 0), 1, stream)
            device.launch("add_one", tensor[4 * half :], 4, stream)
        for stream in (device.first, device.second):
            event = device.record(stream)
            while result_of("cuEventQuery", event) == NOT_READY:
                pass
        device.launch("add_one", tensor, 8, 0)
        call("cuMemFreeHost", flags)
        assert count("host waits") == 0

    assert fault_of(program) == ""


TENSOR, OTHER = np.zeros(64, np.float32), np.zeros(64, np.float32)


def add(device, address, elements=1):
    device.launch("add_one", address, elements, device.first)


def free(device, address):
    call("cuMemFreeAsync", address, device.first)
    return address


def destroyed(name, handle):
    call(name, handle)
    return handle


def read_beside_a_kernel(device):
    add(device, TENSOR, 64)
    call("cuMemcpyDtoDAsync_v2", OTHER, TENSOR[63:], 4, device.second)


def wait_for_too_early_an_event(device):
    call("cuStreamWaitEvent", device.second, device.record(device.first), 0)
    read_beside_a_kernel(device)


def overwrite_what_stream_0_read(device):
    call("cuMemcpyDtoDAsync_v2", OTHER, TENSOR, 4, 0)
    call("cuMemsetD8Async", TENSOR, 0, 4, device.first)


def free_pinned_memory_in_use(device):
    flags = make("cuMemHostAlloc", 4, 2)
    add(device, flags)
    call("cuMemFreeHost", flags)


def launch_from_an_unloaded_module(device):
    function = make("cuModuleGetFunction", device.module, b"add_one")
    call("cuModuleUnload", device.module)
    call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, None, None)


def use_another_context(device):
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 1))
    device.record(device.first)


def use_no_context(device):
    make("cuCtxPopCurrent_v2")
    make("cuEventCreate", 0)


def join(magic=0xCAFEBEEF):
    unique_id = UniqueId()
    call("ncclGetUniqueId", byref(unique_id))
    return Communicator(unique_id, 0, 1, magic)


def use_an_aborted_communicator(device):
    nccl = join().settle()
    call("ncclCommAbort", nccl.handle)
    nccl.settle()


def record_before_nccl_has_enqueued(device):
    nccl = join().settle()
    result = result_of("ncclAllReduce", TENSOR, TENSOR, 4, FLOAT32, SUM, nccl.handle, device.first)
    event = device.record(device.first)
    nccl.settle(result)
    call("cuStreamWaitEvent", device.second, event, 0)
    device.launch("add_one", TENSOR, 1, device.second)


MISTAKES = [
    ("missing event wait", read_beside_a_kernel),
    ("missing event wait", wait_for_too_early_an_event),
    ("missing event wait", overwrite_what_stream_0_read),
    ("missing event wait", record_before_nccl_has_enqueued),
    ("missing event wait", lambda d: call("cuMemsetD8Async", d.allocate(4), 0, 4, d.second)),
    ("missing event wait", lambda d: call("cuMemFreeAsync", d.allocate(4), d.second)),
    ("use after free", lambda d: add(d, free(d, d.allocate(4)))),
    ("use after free", lambda d: add(d, destroyed("cuMemFreeHost", make("cuMemHostAlloc", 4, 2)))),
    ("use after free", free_pinned_memory_in_use),
    ("double free", lambda d: free(d, free(d, d.allocate(4)))),
    ("out of bounds", lambda d: add(d, d.allocate(4096), 1025)),
    ("out of bounds", lambda d: add(d, d.allocate(8) - 4)),
    ("out of bounds", lambda d: add(d, make("cuMemHostAlloc", 7, 2), 2)),
    ("out of bounds", lambda d: call("cuMemsetD8Async", d.allocate(4), 0, 5, d.first)),
    ("unmapped", lambda d: add(d, 64)),
    ("misaligned", lambda d: add(d, d.allocate(8) + 2)),
    ("misaligned", lambda d: d.launch("copy_four", d.allocate(64) + 8, 0, d.first)),
    ("destroyed or unknown stream", lambda d: d.record(destroyed("cuStreamDestroy_v2", d.first))),
    ("destroyed or unknown event", lambda d: call("cuEventQuery", destroyed("cuEventDestroy_v2", d.record(0)))),
    ("destroyed or unknown module", launch_from_an_unloaded_module),
    ("destroyed or unknown communicator", use_an_aborted_communicator),
    ("another device's", use_another_context),
    ("no current context", use_no_context),
    ("zero bytes", lambda d: d.allocate(0)),
    ("grid of 0", lambda d: d.launch("add_one", TENSOR, 1, 0, blocks=0)),
    ("block of 1025", lambda d: d.launch("add_one", TENSOR, 1, 0, threads=1025)),
    ("4112 bytes of arguments", lambda d: d.launch("too_large", TENSOR, 1, 0)),
    ("its block has not written", lambda d: d.launch("reverse", TENSOR, 1, 0, blocks=1, threads=64)),
    ("that others never reach", lambda d: d.launch("reverse", TENSOR, 3, 0, blocks=1, threads=64)),
    ("shared memory", lambda d: d.launch("reverse", TENSOR, 2, 0, blocks=1, threads=64)),
    ("a race in shared memory", lambda d: d.launch("overwrite_while_read", TENSOR, 0, 0, blocks=1, threads=64)),
    ("without timing", lambda d: make("cuEventElapsedTime", d.record(0), d.record(0, flags=2))),
    ("not a cubin", lambda d: make("cuModuleLoadData", b".version 9.0")),
    ("for sm_80", lambda d: make("cuModuleLoadData", cubin(80))),
    ("no function absent", lambda d: d.launch("absent", TENSOR, 1, 0)),
    ("magic", lambda d: join(magic=1)),
    ("before ncclCommGetAsyncError", lambda d: join()("ncclAllReduce", TENSOR, TENSOR, 1, FLOAT32, SUM)),
    ("overlap", lambda d: join().settle()("ncclAllReduce", TENSOR, TENSOR[1:], 2, FLOAT32, SUM)),
    ("in one group", lambda d: join().settle()("ncclSend", TENSOR, 1, FLOAT32, 0)),
]


@pytest.mark.parametrize(("expected", "program"), MISTAKES)
def test_a_mistake_is_reported(expected, program):
    assert expected in fault_of(program)


@pytest.mark.parametrize("size", [2, 3])
def test_collectives(size):
    def program(device, nccl):
        rank = nccl.rank
        rows = np.arange(size * size * 2).reshape(size, -1) % 5 + 1
        for code, name in enumerate(TYPES):
            for op, expected in enumerate([rows.sum(0), rows.prod(0), rows.max(0), rows.min(0), rows.mean(0)]):
                own = rows[rank].astype(name)
                nccl("ncclAllReduce", own, own, own.size, code, op)
                np.testing.assert_allclose(own, expected.astype(name), rtol=2e-3 if op == AVERAGE else 0)
        own = (rows[rank].astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        nccl("ncclAllReduce", own, own, own.size, BFLOAT16, SUM)
        assert ((own.astype(np.uint32) << 16).view(np.float32) == rows.sum(0)).all()

        own = rows[rank].astype(np.int32)
        call("cuStreamWaitEvent", device.first, device.record(0), 0)
        nccl("ncclReduceScatter", own, own[2 * rank :], 2, INT32, SUM, stream=device.first)
        nccl("ncclAllGather", own[2 * rank :], own, 2, INT32, stream=device.first)
        nccl("ncclReduce", own, own if rank == 1 else 0, own.size, INT32, SUM, 1, stream=device.first)
        nccl("ncclBroadcast", own if rank == 1 else 0, own, own.size, INT32, 1, stream=device.first)
        device.finish()
        assert (own == size * rows.sum(0)).all()

        sent, received = np.arange(size, dtype=np.int32) + 10 * rank, np.zeros(size, np.int32)
        call("ncclGroupStart")
        for peer in range(size):
            nccl("ncclSend", sent[peer:], 1, INT32, peer)
            nccl("ncclRecv", received[peer:], 1, INT32, peer)
        nccl.settle(result_of("ncclGroupEnd"))
        assert (received == 10 * np.arange(size) + rank).all()

        nccl.settle(result_of("ncclCommFinalize", nccl.handle))
        call("ncclCommDestroy", nccl.handle)
        assert count("live communicators") == 0

    assert faults_on_ranks(program, size) == [""] * size


def test_the_order_of_a_sum_depends_on_the_offset():
    def program(device, nccl):
        own = np.full(3, [1e30, -1e30, 1][nccl.rank], np.float32)
        nccl("ncclAllReduce", own, own, 3, FLOAT32, SUM)
        assert own.tolist() == [0, 0, 1]

    assert faults_on_ranks(program) == [""] * 3


ALL_REDUCE = ("ncclAllReduce", TENSOR, TENSOR, 4, FLOAT32, SUM)


@pytest.mark.parametrize(
    "calls",
    [
        [ALL_REDUCE, ("ncclAllGather", TENSOR, OTHER, 4, FLOAT32)],
        [ALL_REDUCE, ("ncclAllReduce", TENSOR, TENSOR, 5, FLOAT32, SUM)],
        [ALL_REDUCE, ("ncclAllReduce", TENSOR, TENSOR, 4, INT32, SUM)],
        [ALL_REDUCE, ("ncclAllReduce", TENSOR, TENSOR, 4, FLOAT32, MAX)],
        [ALL_REDUCE, ("ncclSend", TENSOR, 4, FLOAT32, 0)],
        [("ncclBroadcast", TENSOR, TENSOR, 4, FLOAT32, root) for root in (0, 1)],
        [("ncclSend", TENSOR, 4, FLOAT32, peer) for peer in (1, 0)],
        [("ncclSend", TENSOR, 4, FLOAT32, 1), ("ncclRecv", TENSOR, 5, FLOAT32, 0)],
    ],
    ids=["kind", "count", "type", "op", "send", "root", "both send", "count of a send"],
)
def test_ranks_that_differ_are_reported(calls):
    faults = faults_on_ranks(lambda device, nccl: nccl(*calls[nccl.rank]), size=2)
    assert all("ranks differ" in fault for fault in faults)


def test_communicators_used_in_different_orders_are_reported():
    def program(device, one, other):
        one(*ALL_REDUCE)
        turns = [(one, OTHER, device.first), (other, OTHER[8:], device.second)]
        for nccl, buffer, stream in turns[:: 1 if one.rank else -1]:
            nccl("ncclAllReduce", buffer, buffer, 4, FLOAT32, SUM, stream=stream)

    assert any("different orders" in fault for fault in faults_on_ranks(program, size=2, communicators=2))


def test_a_missing_peer_hangs_the_stream_until_another_thread_aborts():
    def program(device, nccl):
        if nccl.rank == 2:
            return call("ncclCommAbort", nccl.handle)
        nccl(*ALL_REDUCE, stream=device.first)
        event, seen = device.record(device.first), []

        def watchdog():
            seen.append(result_of("cuEventQuery", event))
            call("ncclCommAbort", nccl.handle)

        threading.Timer(0.2, watchdog).start()
        call("cuStreamWaitEvent", 0, event, 0)
        assert seen == [NOT_READY] and TENSOR[:4].all() and np.isfinite(TENSOR).all()

    assert faults_on_ranks(program) == [""] * 3


def test_it_is_found_as_the_driver_but_pytorch_sees_no_gpu():
    script = f"""
import ctypes, torch
assert ctypes.CDLL({library_path()!r})._handle == ctypes.CDLL("libcuda.so.1")._handle
assert not torch.cuda.is_available()
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)
