"""Where rows run. The peers listen on every interface, so it is never this machine's network."""

import fcntl
import os
import platform
import socket
import struct
import subprocess
import sys
from pathlib import Path

from . import results
from .rows import Row
from .runners import ROOT, BenchError, Command, find

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter(place: str, arguments: list[str], into: Path) -> bool:
    """Runs this program again in a guest or a network namespace, and says whether all went well."""
    again = [sys.executable, "-B", "-m", "benches.compare", *arguments, "--inside", "--results"]
    if place != "guest":
        unshare = [
            "unshare",
            "--net",
            *(["--map-current-user", "--keep-caps"] if os.getuid() else []),
        ]
        return subprocess.call([*unshare, *again, str(into)], cwd=ROOT) == 0
    guest = [str(ROOT / "tests/rxe-vm"), *again, f"/run/out/{into.name}"]
    environment = os.environ | {"VM_OUT": str(into.parent), "VM_TIMEOUT": "3600"}
    return subprocess.call(guest, cwd=ROOT, env=environment) == 0


def raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def describe(place: str) -> str:
    cpu = find(r"^(?:model name|CPU part)\s*: (.+)$", Path("/proc/cpuinfo").read_text())
    cores, kernel = len(os.sched_getaffinity(0)), find(r"^(\d+\.\d+)", platform.release())
    machine = f"{cores} cores of {cpu}, Linux {kernel}"
    if place == "gpu":
        query = Command("nvidia-smi", "-i 0 --query-gpu=name,driver_version --format=csv,noheader")
        return f"{query.output().strip().replace(', ', ', driver ')}; {machine}"
    return f"Soft-RoCE guest: {machine}" if place == "guest" else f"Host: {machine}"


def measure(row: Row, pairs: int) -> results.Result:
    figures: dict[str, dict[str, list[float]]] = {runner.name: {} for runner in row.runners}
    turns = pairs * (3 if row.is_noisy else 1) if row.is_paired else 1
    for pair in range(turns):
        # Nobody always goes first.
        for runner in row.runners[:: -1 if pair % 2 else 1]:
            for key, value in runner.run().items():
                figures[runner.name].setdefault(key, []).append(value)
    if not all(figures.values()):
        raise BenchError("a program printed no figures")
    versions = [version for runner in row.runners if (version := runner.version())]
    commands = [runner.command for runner in row.runners]
    return results.Result(row.name, describe(row.place), versions, commands, figures)
