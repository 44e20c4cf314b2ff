"""Calls the stand-in from Python, for its own tests."""

import ctypes
import multiprocessing
import os
import subprocess
import sysconfig
import time
import traceback
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

KERNELS = Path(__file__).parent / "kernels"
IN_PROGRESS = 7
UNDEFINED = -(2**31)


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int), ("cluster", c_int))


class CallFailed(Exception):
    pass


@cache
def library_path():
    environment = {**os.environ, "STAND_IN_KERNELS": str(KERNELS)}
    return subprocess.check_output([KERNELS.parent / "build"], env=environment, text=True).strip()


@cache
def library():
    """Only for forked processes: in pytest's own, it would be the driver of every later test."""
    loaded = ctypes.CDLL(library_path())
    loaded.stand_in_fault.restype = c_char_p
    loaded.stand_in_count.restype = c_uint64
    return loaded


@cache
def cubin(architecture=90):
    folder = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "lib"
    # NVRTC 13.0 does not look beside itself for this.
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.13"))
    source = (KERNELS / "common.cuh").read_bytes() + (KERNELS / "probes.cu").read_bytes()
    program, size = c_void_p(), c_size_t()
    assert nvrtc.nvrtcCreateProgram(byref(program), source, b"probes.cu", 0, None, None) == 0
    assert nvrtc.nvrtcCompileProgram(program, 1, (c_char_p * 1)(b"-arch=sm_%d" % architecture)) == 0
    nvrtc.nvrtcGetCUBINSize(program, byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, image)
    return image


def result_of(name, *arguments):
    def convert(value):
        if isinstance(value, np.ndarray):
            value = value.ctypes.data
        return c_uint64(value) if isinstance(value, int) else value

    return getattr(library(), name)(*map(convert, arguments))


def call(name, *arguments):
    if result := result_of(name, *arguments):
        raise CallFailed(f"{name} returned {result}")


def make(name, *arguments):
    made = c_uint64()
    call(name, byref(made), *arguments)
    return made.value


def count(what):
    return library().stand_in_count(what.encode())


class Device:
    """Device 0, made current, with two streams."""

    def __init__(self):
        call("cuInit", 0)
        call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0))
        self.first, self.second = (make("cuStreamCreateWithPriority", 1, 0) for _ in range(2))
        self.pool = make("cuMemPoolCreate", (c_int * 22)(1, 0, 1, 0))
        self.module = make("cuModuleLoadData", cubin())

    def allocate(self, size):
        return make("cuMemAllocFromPoolAsync", size, self.pool, self.first)

    def launch(self, name, address, elements, stream, blocks=3, threads=32):
        arguments = (c_uint64 * 1024)(address.ctypes.data if isinstance(address, np.ndarray) else address, elements)
        function = make("cuModuleGetFunction", self.module, name.encode())
        parameters = (c_void_p * 1)(ctypes.addressof(arguments))
        call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, None)

    def record(self, stream, flags=0):
        event = make("cuEventCreate", flags)
        call("cuEventRecord", event, stream)
        return event

    def finish(self):
        for stream in (self.first, self.second):
            call("cuStreamSynchronize", stream)


class Communicator:
    def __init__(self, unique_id, rank, size, magic=0xCAFEBEEF):
        self.rank, self.size, self.handle = rank, size, c_void_p()
        config = Config(ctypes.sizeof(Config), magic, 21700, 0, UNDEFINED)
        if result_of("ncclCommInitRankConfig", byref(self.handle), size, unique_id, rank, byref(config)) != IN_PROGRESS:
            raise CallFailed("ncclCommInitRankConfig")

    def settle(self, result=IN_PROGRESS):
        status = c_int(result)
        while status.value == IN_PROGRESS:
            time.sleep(0.0005)
            call("ncclCommGetAsyncError", self.handle, byref(status))
        if status.value:
            raise CallFailed(f"NCCL returned {status.value}")
        return self

    def __call__(self, name, *arguments, stream=0):
        self.settle(result_of(name, *arguments, self.handle, stream))


def _main(program, pipe):
    try:
        try:
            program()
        except CallFailed:
            if library().stand_in_fault() is None:
                raise
            assert result_of("cuEventCreate", byref(c_void_p()), 0) != 0
        pipe.send(((library().stand_in_fault() or b"").decode(), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()


def faults_of(*programs):
    """Runs each in a process of its own, and returns each one's fault, or "" if it had none."""
    library_path()
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in programs]
    processes = [
        context.Process(target=_main, args=(each, end)) for each, (_, end) in zip(programs, pipes, strict=True)
    ]
    for process, (_, end) in zip(processes, pipes, strict=True):
        process.start()
        end.close()
    try:
        answers = [pipe.recv() if pipe.poll(60) else (None, "it hung") for pipe, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert not any(error for _, error in answers), "\n".join(error or "" for _, error in answers)
    return [fault for fault, _ in answers]
