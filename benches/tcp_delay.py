#!/usr/bin/env python3
"""Runs `spinlane bench kv` over TCP between two network namespaces, with delay and loss.

Each namespace has a TUN device with an MTU of 1,500, and this program is the wire between them, so
it needs no netem. As with a NIC that offloads segmentation, a packet on it holds up to 64 KiB. It
takes a core's time too, so compare each figure with the first, which has neither delay nor loss.
Run it as root, or under `unshare --map-root-user`.
"""

import argparse
import ctypes
import fcntl
import json
import os
import random
import select
import statistics
import struct
import subprocess
import time
from collections import deque
from pathlib import Path

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TUN_WITH_VNET_HEADER, CHECKSUM_AND_TSO = 0x5001, 0x3
MTU = 1500
# Milliseconds each way, and the share of segments that is lost.
WIRES = [(0, 0), (1, 0), (5, 0), (0, 1e-4), (1, 1e-4)]


def enter_host(address: str) -> int:
    """Moves this process to a new namespace, and returns the other end of its one interface."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise SystemExit("cannot make a network namespace; run it under `unshare --map-root-user`")
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"wire", TUN_WITH_VNET_HEADER))
    fcntl.ioctl(tun, TUNSETOFFLOAD, CHECKSUM_AND_TSO)
    script = f"address add {address}/24 dev wire\nlink set wire up mtu {MTU} txqueuelen 10000\n"
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    return tun


def measure(command: list[str], delay_ms: float, loss: float) -> float:
    tuns, sides = [], []
    for address, role in (("10.0.0.1", "--listen"), ("10.0.0.2", "--connect")):
        tuns.append(enter_host(address))
        sides.append(
            subprocess.Popen(
                [*command, role, "10.0.0.1:7400"],
                env=os.environ | {"SPINLANE_SECRET": "only these two namespaces"},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        )
    flying: deque[tuple[float, int, bytes]] = deque()
    while flying or any(side.poll() is None for side in sides):
        wait_s = max(0, flying[0][0] - time.monotonic()) if flying else 0.1
        for tun in select.select(tuns, [], [], wait_s)[0]:
            packet = os.read(tun, 1 << 17)
            if random.random() >= loss * (1 + len(packet) // MTU):
                flying.append((time.monotonic() + delay_ms / 1e3, sum(tuns) - tun, packet))
        while flying and flying[0][0] <= time.monotonic():
            os.write(*flying.popleft()[1:])
    for tun in tuns:
        os.close(tun)
    report = json.loads([side.communicate()[0] for side in sides][-1])
    if not report["verified"]:
        raise SystemExit(f"the transfer failed: {report}")
    return float(report["gb_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="the spinlane command")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    work = "bench kv --transport tcp --page 32k --total-mib 128 --runs 3 --set spin=0 --json"
    command = [str(options.binary.resolve()), *work.split()]
    turns = [[measure(command, *wire) for wire in WIRES] for _ in range(options.turns)]
    for index, (delay_ms, loss) in enumerate(WIRES):
        speed = statistics.median(turn[index] for turn in turns)
        ratio = statistics.median(turn[index] / turn[0] for turn in turns)
        print(f"{delay_ms} ms each way, {loss:.2%} lost: {speed:.2f} GB/s, {ratio:.2f}")


if __name__ == "__main__":
    main()
