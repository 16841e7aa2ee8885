#!/usr/bin/env python3
"""Times KV transfers as a server makes them, with default settings, between two processes.

layers  GPU to GPU on one GPU, with a tensor for each layer, from each of three allocators
host    between a GPU and host memory, idle and beside back-to-back 8192-cubed bf16 products

A request is 320 MiB of pages, picked at random from twice that on each side. Each figure is timed
from having the page numbers, and its destination is then checked. It needs PyTorch and spinlane.
"""

import argparse
import ctypes
import json
import multiprocessing as mp
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.multiprocessing

import spinlane
from spinlane.mooncake import TransferEngine

TOTAL = 320 << 20
Pages = npt.NDArray[np.uint32]
Work = Callable[[], object]
RANDOM = np.random.default_rng(1)


def from_pool(words: int) -> torch.Tensor:
    """Memory of CUDA's stream-ordered pool, which no other process can map."""
    address = ctypes.c_uint64()
    if ctypes.CDLL("libcuda.so.1").cuMemAllocAsync(
        ctypes.byref(address), ctypes.c_size_t(8 * words), None
    ):
        raise MemoryError("the pool gave no memory")
    interface = {"shape": (words,), "typestr": "<i8", "data": (address.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class Side:
    """One process's engine, and the cache that it uses now."""

    def __init__(self) -> None:
        self.engine = spinlane.Engine(listen="127.0.0.1:0")
        self.caches: list[object] = []

    def listen(self, transport: str) -> str | None:
        self.engine.close()
        self.engine = spinlane.Engine(listen="127.0.0.1:0", transport=transport)
        return self.engine.address

    def accept(self) -> None:
        self.peer = self.engine.accept()

    def allocate(self, kind: str, layers: int) -> None:
        words = 2 * TOTAL // layers // 8
        if kind == "engine":
            self.region = self.engine.allocate(2 * TOTAL)
            self.cache = [torch.frombuffer(self.region.view(), dtype=torch.int64)]
            return
        torch.cuda.init()
        torch.cuda.synchronize()
        torch.cuda.memory._set_allocator_settings(f"expandable_segments:{kind == 'expandable'}")
        if kind == "pool":
            self.cache = [from_pool(words) for _ in range(layers)]
        elif kind == "pinned":
            self.cache = [torch.empty(words, dtype=torch.int64, pin_memory=True)]
        else:
            torch.cuda.empty_cache()
            self.cache = [
                torch.empty(words, dtype=torch.int64, device="cuda") for _ in range(layers)
            ]
        # Kept, so that the next allocator does not hand out the same memory.
        self.caches.append(self.cache)
        self.region = self.engine.register(self.cache)

    def grant(self) -> spinlane.Descriptor:
        self.granted = self.peer.grant(self.region, "rw")
        return self.granted.descriptor

    def fill(self, tag: int) -> None:
        """Each word holds its own number plus the tag."""
        for number, layer in enumerate(self.cache):
            first = tag + number * len(layer)
            torch.arange(first, first + len(layer), out=layer)
        if self.cache[0].is_cuda:
            torch.cuda.current_stream().synchronize()

    def holds(self, page: int, source: Pages, destination: Pages, tag: int) -> bool:
        device, words = self.cache[0].device, page // 8
        here, there = (
            torch.as_tensor(p.astype(np.int64), device=device) for p in (destination, source)
        )
        expected = there[:, None] * words + torch.arange(words, device=device) + tag
        return all(
            torch.equal(layer.view(-1, words)[here], expected + number * len(layer))
            for number, layer in enumerate(self.cache)
        )

    def tensors(self) -> list[torch.Tensor]:
        return self.cache

    def drop_in(self) -> tuple[int, list[int]]:
        self.mooncake = TransferEngine()
        addresses = [layer.data_ptr() for layer in self.cache]
        if self.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") or (
            self.mooncake.batch_register_memory(addresses, [layer.nbytes for layer in self.cache])
        ):
            raise RuntimeError("the drop-in did not start")
        return self.mooncake.get_rpc_port(), addresses

    def write_until_revoked(self, descriptor: spinlane.Descriptor, page: int) -> None:
        remote, plan = self.peer.remote(descriptor), Request(1, page).plan()
        try:
            while True:
                remote.write(self.region, plan).wait()
        except spinlane.RevokedFault:
            pass


def serve(pipe: "Connection[Any, Any]") -> None:
    side = Side()
    while call := pipe.recv():
        pipe.send(getattr(side, call[0])(*call[1:]))
    os._exit(0)


class Request:
    def __init__(self, layers: int, page: int) -> None:
        self.layers, self.page, count = layers, page, TOTAL // layers // page
        self.source, self.destination = (
            RANDOM.permutation(2 * count)[:count].astype(np.uint32) for _ in range(2)
        )

    def plan(self) -> spinlane.Plan:
        stride = 2 * TOTAL // self.layers
        return spinlane.Plan.pages(
            self.page,
            self.source,
            self.destination,
            layers=self.layers,
            layer_strides=(stride, stride),
        )


class Products(threading.Thread):
    """Keeps the GPU busy, and notes when each few products end."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.ends: list[float] = []
        self.is_wanted = True

    def run(self) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
            out, before = square @ square, torch.cuda.current_stream().record_event()
            while self.is_wanted:
                for _ in range(8):
                    torch.matmul(square, square, out=out)
                before, last = torch.cuda.current_stream().record_event(), before
                last.synchronize()
                self.ends.append(time.perf_counter())
            before.synchronize()

    def per_second(self, since: float) -> float:
        ends = [end for end in self.ends if end >= since]
        return 8 * (len(ends) - 1) / (ends[-1] - ends[0])


class Bench:
    def __init__(self) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, far_end = mp.Pipe()
        context.Process(target=serve, args=(far_end,), daemon=True).start()
        self.near, self.tag = Side(), 0
        self.products: Products | None = None
        self.figures: dict[str, Any] = {"verified": True}

    def far(self, *call: object) -> Any:
        self.pipe.send(call)
        return self.pipe.recv()

    def connect(self, transport: str) -> None:
        self.near.peer = self.near.engine.connect(self.far("listen", transport))
        self.far("accept")

    def allocate(self, near: str, far: str, layers: int) -> None:
        self.near.allocate(near, layers)
        self.far("allocate", far, layers)
        self.remote = self.near.peer.remote(self.far("grant"))

    def note(self, name: str, value: float) -> None:
        self.figures[name] = float(f"{value:.4g}")
        print(name, self.figures[name], flush=True)

    def time(self, name: str, work: Work, pause_s: float = 0) -> None:
        """The median of as many runs as fit in half a second, after others that set the path up."""
        start = time.perf_counter()
        while time.perf_counter() < start + 0.3:
            work()
        work()
        seconds: list[float] = []
        since = time.perf_counter()
        while len(seconds) < 5 or time.perf_counter() < since + 0.5:
            if pause_s:
                time.sleep(pause_s)
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        self.note(f"{name}_gb_per_s", TOTAL / statistics.median(seconds) / 1e9)
        if self.products:
            self.note(f"{name}_products_per_s", self.products.per_second(since))

    def check(
        self, name: str, request: Request, work: Work, ends: list[Any], pause_s: float = 0
    ) -> None:
        """`ends` call a method of the source's side and of the destination's."""
        self.tag += 1 << 40
        ends[0]("fill", self.tag)
        self.time(name, work, pause_s)
        if not ends[1]("holds", request.page, request.source, request.destination, self.tag):
            self.figures["verified"] = False
            print(name, "moved a wrong byte", flush=True)

    def here(self, method: str, *arguments: object) -> Any:
        return getattr(self.near, method)(*arguments)

    def transfer(self, name: str, op: str, request: Request, pause_s: float = 0) -> None:
        call, ends = getattr(self.remote, op), [self.here, self.far][:: 1 if op == "write" else -1]
        self.check(
            name, request, lambda: call(self.near.region, request.plan()).wait(), ends, pause_s
        )

    def copy(
        self, name: str, source: torch.Tensor, destination: torch.Tensor, pause_s: float = 0
    ) -> None:
        def work() -> None:
            destination.copy_(source, non_blocking=True)
            torch.cuda.current_stream().synchronize()

        self.time(name, work, pause_s)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.products = products = Products()
        products.start()
        while len(products.ends) < 50:
            time.sleep(0.05)
        since = time.perf_counter()
        time.sleep(0.5)
        self.note("alone_products_per_s", products.per_second(since))
        yield
        products.is_wanted, self.products = False, None
        products.join()

    def layers(self) -> None:
        self.connect("shm")
        ours, other = (torch.ones(TOTAL, dtype=torch.uint8, device="cuda") for _ in range(2))
        self.copy("copy", ours, other)
        self.copy("copy_apart", ours, other, pause_s=0.1)
        self.allocate("default", "default", 160)
        request = Request(160, 4096)
        self.transfer("write", "write", request)
        self.transfer("read", "read", request)
        self.transfer("apart", "write", request, pause_s=0.1)
        self.transfer("small", "write", Request(160, 256))
        self.alternatives(request)
        with self.busy():
            self.transfer("busy_read", "read", request)
        for kind in ("expandable", "pool"):
            self.allocate(kind, kind, 160)
            self.transfer(kind, "write", request)
            self.transfer(f"{kind}_read", "read", request)
        # As the vLLM connector: decode reads blocks that hold a layer's keys and values.
        self.allocate("expandable", "expandable", 80)
        self.transfer("connector", "read", Request(80, 65536))
        self.allocate("default", "default", 1)
        for page in (256, 4096, 32768):
            self.transfer(f"flat_{page}", "write", Request(1, page))

    def alternatives(self, request: Request) -> None:
        ends, words = [self.here, self.far], request.page // 8
        pairs = [
            (ours.view(-1, words), theirs.view(-1, words))
            for ours, theirs in zip(self.near.cache, self.far("tensors"), strict=True)
        ]

        def by_indexing() -> None:
            here, there = (
                torch.as_tensor(pages.astype(np.int64), device="cuda")
                for pages in (request.source, request.destination)
            )
            for ours, theirs in pairs:
                theirs[there] = ours[here]
            torch.cuda.synchronize()

        self.check("torch", request, by_indexing, ends)
        (_, ours), (port, theirs) = self.near.drop_in(), self.far("drop_in")
        arrays: list[Any] = [
            (np.array(bases, np.uint64)[:, None] + pages.astype(np.uint64) * request.page).ravel()
            for bases, pages in ((ours, request.source), (theirs, request.destination))
        ]
        arrays.append(np.full(len(arrays[0]), request.page, np.uint64))
        lists, target, engine = (
            [a.tolist() for a in arrays],
            f"127.0.0.1:{port}",
            self.near.mooncake,
        )
        self.check("lists", request, lambda: engine.batch_transfer_sync_write(target, *lists), ends)
        by_arrays = engine.batch_transfer_sync_write_arrays
        ours_at, theirs_at, lengths = (array.data for array in arrays)
        self.check("arrays", request, lambda: by_arrays(target, ours_at, theirs_at, lengths), ends)

    def local(self, prefix: str, host: Side) -> None:
        """Our own pinned memory holds the pages one after another."""
        out, back = Request(1, 32768), Request(1, 32768)
        out.destination = back.source = np.arange(len(out.source), dtype=np.uint32)
        gpu, pinned = self.near.region, host.region
        ends = [self.here, lambda method, *arguments: getattr(host, method)(*arguments)]
        self.check(f"{prefix}gather", out, lambda: spinlane.copy(gpu, pinned, out.plan()), ends)
        self.check(
            f"{prefix}scatter", back, lambda: spinlane.copy(pinned, gpu, back.plan()), ends[::-1]
        )

    def revocations(self) -> None:
        seconds = []
        for _ in range(100):
            self.pipe.send(("write_until_revoked", self.near.grant(), 32768))
            time.sleep(RANDOM.uniform(0.004, 0.012))
            start = time.perf_counter()
            self.near.granted.revoke().wait()
            seconds.append(time.perf_counter() - start)
            self.pipe.recv()
        self.note("revoke_p99_us", 1e6 * sorted(seconds)[-2])
        self.note("revoke_bound_us", 2e6 / self.figures["alone_products_per_s"] + 1e3)

    def host(self) -> None:
        self.connect("shm")
        self.allocate("default", "engine", 1)
        host, request = Side(), Request(1, 32768)
        host.allocate("pinned", 1)
        self.copy("engine", self.near.cache[0][: TOTAL // 8], host.cache[0][: TOTAL // 8])

        def both_ways(name: str) -> None:
            self.transfer(f"{name}_out", "write", request)
            self.transfer(f"{name}_in", "read", request)

        both_ways("peer")
        self.transfer("peer_in_small", "read", Request(1, 4096))
        with self.busy():
            self.local("busy_", host)
            both_ways("busy_peer")
            self.revocations()
        self.connect("tcp")
        self.far("allocate", "engine", 1)
        self.remote = self.near.peer.remote(self.far("grant"))
        both_ways("tcp")
        with self.busy():
            both_ways("busy_tcp")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", choices=["layers", "host"])
    work, bench = parser.parse_args().work, Bench()
    getattr(bench, work)()
    print(json.dumps(bench.figures), flush=True)
    bench.pipe.send(None)
    os._exit(0 if bench.figures["verified"] else 1)  # PyTorch's IPC complains in teardown


if __name__ == "__main__":
    main()
