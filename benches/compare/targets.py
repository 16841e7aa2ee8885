"""The targets. Each is the median, over a row's pairs, of one of our figures over a yardstick."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from .results import Result
from .rows import PAGES, UCX_NAMES

Series = Callable[[Result], list[float]]


@dataclass(frozen=True)
class Target:
    work: str
    row: str
    key: str
    against: str
    yardstick: Series
    bound: float
    is_ceiling: bool = False

    def ratios(self, result: Result) -> list[float]:
        ours = result.figures["spinlane"][self.key]
        return [one / other for one, other in zip(ours, self.yardstick(result), strict=True)]

    def is_met(self, result: Result) -> bool:
        ratio = median(self.ratios(result))
        return ratio <= self.bound if self.is_ceiling else ratio >= self.bound


def of(runner: str, key: str, scale: float = 1, plus: float = 0) -> Series:
    return lambda result: [scale * figure + plus for figure in result.figures[runner][key]]


def own(key: str, scale: float = 1, plus: float = 0) -> Series:
    return of("spinlane", key, scale, plus)


def faster_ucx(key: str) -> Series:
    """The version whose median is the better one."""
    best = max if key == "msgs_per_s" else min
    return lambda result: best((result.figures[name][key] for name in UCX_NAMES), key=median)


def size(page: int) -> str:
    return f"{page} B" if page < 1024 else f"{page // 1024} KiB"


def speed(work: str, row: str, peer: str, bound: float) -> Target:
    return Target(work, row, "gb_per_s", peer, of(peer, "gb_per_s"), bound)


def floor(work: str, row: str, against: str, bound: float, key: str = "gb_per_s") -> Target:
    return Target(work, row, key, against, own("floor_gb_per_s"), bound)


def ceiling(work: str, row: str, key: str, against: str, yardstick: Series, bound: float) -> Target:
    return Target(work, row, key, against, yardstick, bound, is_ceiling=True)


def small_messages() -> list[Target]:
    latency, rate = faster_ucx("p50_us"), faster_ucx("msgs_per_s")
    return [
        ceiling("8 B one way, shared memory", "latency-shm", "p50_us", "UCX", latency, 0.9),
        Target("8 B rate, shared memory", "rate-shm", "msgs_per_s", "UCX", rate, 1.5),
        ceiling("8 B one way, TCP", "latency-tcp", "p50_us", "UCX", latency, 0.95),
        Target("8 B rate, TCP", "rate-tcp", "msgs_per_s", "UCX", rate, 5),
    ]


def engine_costs() -> list[Target]:
    line = "two round trips of a cache line, plus 150 ns"
    return [
        ceiling(
            "Submit to completion", "handoff", "round_trip_ns", line, own("floor_ns", 2, 150), 1
        ),
        ceiling("Submit", "handoff", "submit_ns", "a channel's send", own("channel_send_ns"), 2),
        # "The same", within the noise of timing one call.
        ceiling(
            "Submit of 1,000,000 pages",
            "handoff",
            "submit_1m_pages_ns",
            "one page",
            own("submit_1_page_ns"),
            1.1,
        ),
        ceiling(
            "A page on verbs",
            "instructions",
            "instructions",
            "the budget",
            own("instructions", 0, 60),
            1,
        ),
        ceiling(
            "Round trip under load, p99", "mixed", "p99_us", "memcpy of 512 KiB", own("floor_us"), 1
        ),
        Target("That load", "mixed", "gb_per_s", "the load alone", own("unloaded_gb_per_s"), 0.9),
        ceiling(
            "Revocation in mid-transfer, p99",
            "abort",
            "revoke_p99_us",
            "the whole transfer",
            own("request_ms", 1e3),
            0.01,
        ),
        ceiling("Idle engine", "idle", "core_percent", "the budget", own("core_percent", 0, 1), 1),
    ]


def host_kv() -> list[Target]:
    return [
        *(
            speed(f"Caller's memory, {op}, {size(page)}", f"caller-{op}-{page}", "NIXL", bound)
            for op in ("write", "read")
            for page, bound in zip(PAGES, (30, 6, 1.5), strict=True)
        ),
        *(
            floor(f"Engine memory, {size(page)}", f"engine-{page}", "the plan by memcpy", 0.85)
            for page in PAGES
        ),
        speed("TCP, 4 KiB", "tcp-4096", "NIXL", 6),
        speed("TCP, 4 KiB", "tcp-4096", "Mooncake", 15),
        floor("TCP, 4 KiB", "tcp-4096", "a raw socket", 0.85),
    ]


def verbs() -> list[Target]:
    latency = of("ib_send_lat", "p50_us")
    return [
        ceiling("8 B one way", "verbs-latency", "p50_us", "ib_send_lat", latency, 1.1),
        speed("4 KiB pages", "verbs-4096", "ib_write_bw", 0.95),
        speed("4 KiB pages", "verbs-mooncake", "Mooncake", 1.5),
        speed("256 B pages", "verbs-256", "ib_write_bw", 5),
    ]


def gpu() -> list[Target]:
    def share(work: str, key: str, bound: float) -> Target:
        return Target(work, "gpu-kernels", key, "a contiguous copy", own(key, 0, 1), bound)

    def layers(work: str, name: str, against: str, other: str, bound: float) -> Target:
        yardstick = own(f"{other}_gb_per_s")
        return Target(work, "gpu-layers", f"{name}_gb_per_s", against, yardstick, bound)

    copy, torch, default = (
        "a contiguous copy",
        "PyTorch's IPC and indexing",
        "the default allocator",
    )
    nixl, message = of("NIXL", "gb_per_s"), own("p50_us", 0, 30)
    return [
        layers("160 tensors, 4 KiB pages, write", "write", copy, "copy", 0.65),
        layers("The same, read", "read", copy, "copy", 0.65),
        layers("The write", "write", torch, "torch", 1),
        Target("The write", "gpu-layers", "write_gb_per_s", "NIXL", nixl, 1000),
        layers("The write, 100 ms apart", "apart", copy, "copy", 0.5),
        layers("The write, 256 B pages", "small", copy, "copy", 0.15),
        layers("The read, beside the products", "busy_read", "PyTorch on an idle GPU", "torch", 1),
        layers("Expandable segments, write", "expandable", default, "write", 0.9),
        layers("The stream-ordered pool, write", "pool", default, "write", 0.3),
        layers(
            "The vLLM connector's shape: 80 tensors, 64 KiB, read", "connector", copy, "copy", 0.65
        ),
        layers("Drop-in, Python lists", "lists", torch, "torch", 1),
        layers("Drop-in, arrays", "arrays", torch, "torch", 3),
        floor("One region with every page listed, 4 KiB", "gpu-4096", copy, 0.65),
        floor("The same, 256 B", "gpu-256", copy, 0.15),
        ceiling(
            "8 B one way between GPU buffers", "gpu-latency", "p50_us", "the budget", message, 1
        ),
        floor("GPU to GPU over TCP, 4 KiB", "gpu-tcp", "a raw socket", 0.8),
        Target(
            "The same with four pollers", "gpu-tcp-4", "gb_per_s", "one", of("one", "gb_per_s"), 3
        ),
        share("Gather to pinned memory, 4 KiB", "gather to host, 4096 B pages", 0.85),
        share("The slowest of 40 reductions", "slowest reduction", 0.8),
    ]


def gpu_and_host() -> list[Target]:
    def against(work: str, name: str, label: str, other: str, bound: float) -> Target:
        return Target(work, "gpu-host", f"{name}_gb_per_s", label, own(f"{other}_gb_per_s"), bound)

    def engine(work: str, name: str, bound: float) -> Target:
        return against(work, name, "a copy engine", "engine", bound)

    def nixl(work: str, way: str) -> Target:
        yardstick = of(f"NIXL {way}", "gb_per_s")
        return Target(work, "gpu-host", f"peer_{way}_gb_per_s", "NIXL", yardstick, 1)

    def products(work: str, name: str) -> Target:
        key, alone = f"busy_{name}_products_per_s", own("alone_products_per_s")
        return Target(f"The products, {work}", "gpu-host", key, "alone", alone, 0.95)

    bound = "two products and 1 ms"
    return [
        engine("Gather into our own pinned memory, busy", "busy_gather", 0.8),
        engine("Scatter from it, busy", "busy_scatter", 0.8),
        engine("From another process's engine memory, idle", "peer_in", 0.85),
        nixl("The same", "in"),
        engine("The same, busy", "busy_peer_in", 0.5),
        engine("To that memory, idle", "peer_out", 0.2),
        nixl("The same", "out"),
        engine("The same, busy", "busy_peer_out", 0.2),
        against("Out over TCP, busy", "busy_tcp_out", "idle", "tcp_out", 0.9),
        against("In over TCP, busy", "busy_tcp_in", "idle", "tcp_in", 0.9),
        products("during the gather", "gather"),
        products("during the scatter", "scatter"),
        products("from another process", "peer_in"),
        products("to another process", "peer_out"),
        products("out over TCP", "tcp_out"),
        products("in over TCP", "tcp_in"),
        ceiling(
            "Revocation, busy, p99", "gpu-host", "revoke_p99_us", bound, own("revoke_bound_us"), 1
        ),
    ]


SECTIONS = {
    "messages": small_messages(),
    "engine": engine_costs(),
    "kv": host_kv(),
    "verbs": verbs(),
    "gpu": gpu(),
    "gpu_and_host": gpu_and_host(),
}
