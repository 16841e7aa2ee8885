"""The work: who runs what, and where."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from . import runners
from .runners import Runner, kv_peer, perftest, spinlane

PAGES = (256, 4096, 32768)
PACKED_PAGES = (256, 512, 1024, 2048, 4096, 8192)
UCX_NAMES = ("UCX of Debian", "UCX of conda-forge")
GUEST_NICS = "--nic rxe0 --peer-nic rxe1"


@dataclass(frozen=True)
class Programs:
    binary: Path
    parts: Path
    tests: Path
    ucx: Path


@dataclass(frozen=True)
class Row:
    """Its runners take turns, once for each pair."""

    name: str
    place: Literal["host", "guest", "gpu"]
    runners: list[Runner]
    is_paired: bool = True
    # Its figures swing by more than a target's margin, so it takes three times the pairs.
    is_noisy: bool = False


def kv_work(page: int, mib: int, op: str = "write") -> str:
    return f"--page {page} --total-mib {mib} --op {op} --runs 3"


def messages(programs: Programs) -> list[Row]:
    cores = sorted(os.sched_getaffinity(0))
    cores = [cores[0], cores[-1]]
    pinned = f"--drive inline --core {cores[0]} --peer-core {cores[1]}"
    folders = dict(zip(UCX_NAMES, (Path("/usr/bin"), programs.ucx), strict=True))
    works = [
        ("latency", "shm", 200_000, "ucp_am_lat"),
        ("rate", "shm", 5_000_000, "ucp_am_bw -O 128"),
        ("latency", "tcp", 20_000, "ucp_am_lat -w 2000"),
        ("rate", "tcp", 200_000, "ucp_am_bw -O 128"),
    ]
    return [
        Row(
            f"{kind}-{transport}",
            "host",
            [
                spinlane(programs.binary, f"{kind} --transport {transport} {pinned} --iters {n}"),
                *(
                    runners.ucx(name, folder, transport, f"{test} -n {n}", cores)
                    for name, folder in folders.items()
                ),
            ],
            is_noisy=kind == "latency",
        )
        for kind, transport, n, test in works
    ]


def host(programs: Programs) -> list[Row]:
    def ours(arguments: str, path: str = "") -> Runner:
        return spinlane(programs.binary, arguments, path=path)

    rows = [
        Row("handoff", "host", [ours("handoff")], is_noisy=True),
        Row("mixed", "host", [ours("mixed --transport shm --drive inline")]),
        Row("abort", "host", [ours("abort --transport shm --iters 100")]),
        Row("idle", "host", [runners.idle(programs.parts)]),
        Row("instructions", "host", [runners.callgrind(programs.parts)], is_paired=False),
        Row("parts", "host", [runners.criterion(programs.parts)], is_paired=False),
    ]
    # The peers would take minutes over 320 MiB of the smallest pages.
    for page, mib, tcp_mib in zip(PAGES, (32, 320, 320), (4, 320, 320), strict=True):
        for op in ("write", "read"):
            work = kv_work(page, mib, op)
            both = [
                ours(f"kv --transport shm --memory caller {work}", "packed"),
                kv_peer("NIXL", "nixl-cu12", work),
            ]
            rows.append(Row(f"caller-{op}-{page}", "host", both))
        engine = ours(f"kv --transport shm --memory engine {kv_work(page, 320)}", "mapped")
        rows.append(Row(f"engine-{page}", "host", [engine]))
        work = kv_work(page, tcp_mib)
        over_tcp = [
            ours(f"kv --transport tcp --memory caller {work}"),
            kv_peer("NIXL", "nixl-cu12", work, "UCX_TLS=tcp"),
            kv_peer("Mooncake", "mooncake-transfer-engine-non-cuda", work),
        ]
        rows.append(Row(f"tcp-{page}", "host", over_tcp))
    return rows


def guest(programs: Programs) -> list[Row]:
    def ours(arguments: str, name: str = "spinlane", path: str = "") -> Runner:
        return spinlane(programs.binary, f"{arguments} --drive inline {GUEST_NICS}", name, path)

    def kv(page: int, mib: int) -> str:
        """Soft-RoCE moves packets in kernel threads, which a process that spins would starve."""
        return f"kv {kv_work(page, mib)} --set idle=yield"

    def writes(page: int, mib: int) -> list[Runner]:
        count = (mib << 20) // page
        return [
            ours(kv(page, mib)),
            perftest("ib_write_bw", f"-s {page} -n {count} -N"),
        ]

    rdma = f"{kv_work(4096, 4)} --protocol rdma --nic rxe0 --peer-nic rxe1"
    mooncake = kv_peer("Mooncake", "mooncake-transfer-engine-non-cuda", rdma, "MC_GID_INDEX=1")
    latency = [ours("latency --iters 2000"), perftest("ib_send_lat", "-s 8 -n 2000")]
    rows = [
        Row("verbs-latency", "guest", latency, is_noisy=True),
        Row("verbs-256", "guest", writes(256, 1)),
        Row("verbs-4096", "guest", writes(4096, 8), is_noisy=True),
        Row("verbs-mooncake", "guest", [ours(kv(4096, 4)), mooncake]),
    ]
    for page in PACKED_PAGES:
        work = f"{kv(page, max(1, page // 1024))} --set verbs.pack_below_bytes"
        both = [ours(f"{work}=1MiB", "packed", "packed"), ours(f"{work}=0", "posted", "rdma")]
        rows.append(Row(f"pack-{page}", "guest", both))
    return rows


def gpu(programs: Programs) -> list[Row]:
    def ours(arguments: str, path: str = "") -> Runner:
        return spinlane(programs.binary, f"{arguments} --memory gpu", path=path)

    def nixl(name: str, page: int, op: str = "write", more: str = "") -> Runner:
        """It would take minutes over 320 MiB of the smallest pages."""
        work = f"{kv_work(page, min(320, page // 64), op)} --device cuda {more}".strip()
        return replace(kv_peer("NIXL", "nixl-cu13", work), name=name)

    over_tcp = f"kv --transport tcp {kv_work(4096, 320)}"
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    near, far = ",".join(cores[-4:]), ",".join(cores[-8:-4])
    four = ours(f"{over_tcp} --nic tcp --core {near} --peer-core {far}")
    to_host = [
        nixl(f"NIXL {way}", 32768, op, "--peer-device cpu")
        for way, op in (("out", "write"), ("in", "read"))
    ]
    return [
        Row("gpu-layers", "gpu", [runners.gpu_serving("layers"), nixl("NIXL", 4096)]),
        Row("gpu-host", "gpu", [runners.gpu_serving("host"), *to_host]),
        *(
            Row(
                f"gpu-{page}", "gpu", [ours(f"kv --transport shm {kv_work(page, 320)}", "cuda-ipc")]
            )
            for page in PAGES[:2]
        ),
        Row("gpu-tcp", "gpu", [ours(over_tcp)]),
        Row("gpu-tcp-4", "gpu", [four, replace(ours(over_tcp), name="one")]),
        Row("gpu-latency", "gpu", [ours("latency --transport shm --iters 1000")]),
        Row("gpu-kernels", "gpu", [runners.kernel_speeds(programs.tests)], is_paired=False),
    ]


def every_row(programs: Programs) -> list[Row]:
    return messages(programs) + host(programs) + guest(programs) + gpu(programs)
