"""usage: serving_program.py TRANSPORT host|cuda|vmm

The data path of the serving connectors between two processes, with no server. Prefill's one rank
sends layer by layer to decode's two. Then it freezes with writes under way, decode aborts and
reuses the blocks, and prefill wakes. It fails on a wrong byte, and prints figures as JSON.

The cache is laid out as vLLM's LBHNC. `cuda` allocates it in one piece, as vLLM does for the
connector. `vmm` maps each layer into one reserved range, as its exportable extensible cache does.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import spinlane
from spinlane.serving import Layout, Node, Part

TRANSPORT, MEMORY = sys.argv[1:]
HEADS, HEAD_BYTES = 8, 16 * 256 * 2
LAYERS, BLOCKS, USED, TURNS = (4, 16, 8, 3) if MEMORY == "host" else (32, 512, 256, 5)
if MEMORY != "host":
    import torch


def mapped(layer_bytes):
    cuda, u64 = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64
    torch.zeros(1, device="cuda")
    base, handle, size = u64(), u64(), u64(layer_bytes)
    # CUmemAllocationProp: pinned, exported as a descriptor, on device 0, fit for GPUDirect.
    properties = (ctypes.c_int * 8)(1, 1, 1, 0, 0, 0, 1 << 8, 0)
    # CUmemAccessDesc: device 0 reads and writes.
    access = (ctypes.c_int * 3)(1, 0, 3)
    # vLLM commits only the start of each layer's range.
    total = u64(2 * LAYERS * layer_bytes)
    assert cuda.cuMemAddressReserve(ctypes.byref(base), total, u64(0), u64(0), u64(0)) == 0
    for layer in range(LAYERS):
        at = u64(base.value + 2 * layer * layer_bytes)
        assert cuda.cuMemCreate(ctypes.byref(handle), size, properties, u64(0)) == 0
        assert cuda.cuMemMap(at, size, u64(0), handle, u64(0)) == 0
        assert cuda.cuMemSetAccess(at, size, access, u64(1)) == 0
        array = {"shape": (layer_bytes,), "typestr": "|u1", "data": (at.value, False), "version": 3}
        yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device="cuda")


def start(rank, size):
    shape = BLOCKS, HEADS // size, HEAD_BYTES
    if MEMORY == "host":
        layers = list(np.zeros((LAYERS, *shape), np.uint8))
    elif MEMORY == "cuda":
        layers = list(torch.zeros((LAYERS, *shape), dtype=torch.uint8, device="cuda"))
    else:
        layers = [layer.view(shape).zero_() for layer in mapped(int(np.prod(shape)))]
    parts = [
        Part(
            name=str(number),
            group=0,
            address=layer.ctypes.data if MEMORY == "host" else layer.data_ptr(),
            blocks=BLOCKS,
            block_stride=shape[1] * HEAD_BYTES,
            shape=shape[1:],
            strides=(HEAD_BYTES, 1),
            allocation=number if MEMORY == "vmm" else 0,
        )
        for number, layer in enumerate(layers)
    ]
    return Node(Layout({}, parts, rank, size), layers, "127.0.0.1", transport=TRANSPORT), layers


def contents(turn, layer):
    values = (np.arange(USED * HEADS).reshape(USED, HEADS, 1) * 7 + turn + 3 * layer) % 250 + 1
    return values.astype(np.uint8) if MEMORY == "host" else torch.tensor(values).byte().cuda()


def blocks(seed):
    return np.random.default_rng(seed).permutation(BLOCKS)[:USED].tolist()


def settle():
    if MEMORY != "host":
        torch.cuda.synchronize()


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def prefill(pipe):
    node, layers = start(0, 1)
    pipe.send(node.engine.address)
    for turn, way in iter(pipe.recv, None):
        offer, ours = node.offer(str(turn)), blocks(turn)
        lease = offer.lend([ours], last=True)
        values = [contents(turn, number) for number in range(LAYERS)]
        rows = ours if MEMORY == "host" else torch.tensor(ours).cuda()
        time.sleep(0.2)  # Decode asks meanwhile.
        for number, layer in enumerate(layers):
            if way == "by layer" and MEMORY != "host":
                torch.cuda._sleep(2_000_000)  # The GPU runs well behind this thread.
            layer[rows] = values[number]
            if way == "by layer":
                after = None if MEMORY == "host" else spinlane.Event(torch.cuda.current_stream())
                lease.ready([str(number)], after)
        if way != "by layer":
            settle()
            lease.ready()
        if way == "frozen":
            time.sleep(0.002)
            os.kill(os.getpid(), signal.SIGSTOP)
        until(lambda offer=offer: offer.done)
        pipe.send(node.take_reports()[-1])
    node.close()


@dataclass(frozen=True)
class At:
    address: str

    def addresses(self):
        return [[self.address]]


def decode(pipe, pid):
    there, ranks = At(pipe.recv()), [start(rank, 2) for rank in range(2)]
    seconds, revoking, paths = [], [], set()
    for turn, way in enumerate(
        ["by layer"] * 2 + ["at once"] * TURNS + ["frozen", "by layer"] * TURNS
    ):
        ours = blocks(1000 + turn)
        for layer in (layer for _, layers in ranks for layer in layers):
            layer[:] = 0
        settle()
        loads = [node.expect(str(turn), there) for node, _ in ranks]
        # If rank 1 never asks, prefill cannot have finished when it freezes.
        for load in loads[:1] if way == "frozen" else loads:
            load.start([ours])
        pipe.send((turn, way))
        if way == "frozen":
            os.waitpid(pid, os.WUNTRACED)
            began = time.monotonic()
            for load in loads:
                load.abort()
        until(lambda loads=loads: all(load.done for load in loads))
        if way == "frozen":
            revoking.append(time.monotonic() - began)
            for layer in ranks[0][1]:
                layer[:] = 255
            settle()
            os.kill(pid, signal.SIGCONT)
            pipe.recv()
            time.sleep(0.2 if TRANSPORT != "verbs" else 3)  # Links that were cut come back.
            assert all((layer == 255).all() for layer in ranks[0][1])
            continue
        assert [load.failure for load in loads] == [None, None]
        for rank, (_, layers) in enumerate(ranks):
            for number, layer in enumerate(layers):
                assert (layer[ours] == contents(turn, number)[:, 4 * rank : 4 * rank + 4]).all()
                layer[ours] = 0
                assert not layer.any()
        report = pipe.recv()
        paths.update(report.nbytes)
        seconds += [report.seconds] * (way == "at once")
    pipe.send(None)
    nbytes = LAYERS * USED * HEADS * HEAD_BYTES
    return {
        "paths": sorted(paths),
        "MiB": nbytes >> 20,
        "GB/s": round(nbytes / statistics.median(seconds) / 1e9, 2),
        "ms until safe, with prefill frozen": [round(each * 1e3, 1) for each in revoking],
    }


if __name__ == "__main__":
    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=prefill, args=[there])
    child.start()
    try:
        print(json.dumps(decode(here, child.pid)))
        child.join()
    finally:
        child.kill()
