"""Passes too much to every kind of argument, with little memory left. Each call must raise."""

import resource
from pathlib import Path

import numpy as np
import pytest

import spinlane
from spinlane import Plan

SPARE_BYTES = 400 << 20


def many(*shape):
    return np.broadcast_to(np.int64(1), shape)


def main():
    engine = spinlane.Engine()
    me, region, buf = engine.myself(), engine.allocate(8), engine.pool(1, 8).take()
    grant = me.grant(region, "w")
    remote = me.remote(grant.descriptor)
    text, zeros = "x" * (1 << 27), bytes(1 << 30)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, resource.RLIM_INFINITY))
    me.send(zeros)
    for call in [
        lambda: Plan.pages(1, many(2**36), many(2**36)),
        lambda: Plan.pages(1, range(2**40), range(2**70)),
        lambda: Plan.pages(1, [0], range(2**70)),
        lambda: Plan.pages(1, many(2**25), many(2**25)),
        lambda: Plan.ranges(many(2**34, 3)),
        lambda: Plan.ranges(many(2**26, 3)),
        lambda: Plan.ranges([range(2**40)]),
        lambda: spinlane.Nic("tcp", core=many(2**36)),
        lambda: spinlane.Nic(text),
        lambda: spinlane.Engine(nics=range(2**40)),
        lambda: spinlane.Engine(listen=text),
        lambda: spinlane.Engine(forbid=[text] * 100),
        lambda: spinlane.Engine(secret=zeros),
        lambda: spinlane.Engine(depth=2**40),
        lambda: spinlane.Descriptor(text),
        lambda: spinlane.Descriptor(zeros),
        lambda: spinlane.wait_any(range(2**40)),
        lambda: engine.connect(text),
        lambda: engine.allocate(2**50),
        lambda: engine.pool(2**24, 2**39),
        lambda: engine.register([zeros] * (2**20 + 1)),
        lambda: engine.register(spinlane.Address(region.address, 2**63)),
        lambda: engine.scatter(range(2**40)),
        lambda: me.grant(region, text),
        lambda: me.send(many(2**40)),
        lambda: buf.fill(many(2**40)),
        lambda: remote.write(region, message=many(2**40)),
        lambda: remote.write(region, forbid=range(2**40)),
        lambda: me.receive_bytes(60),
    ]:
        with pytest.raises((spinlane.InputError, spinlane.LimitError, MemoryError)) as raised:
            call()
        assert len(str(raised.value)) < 1000
    with pytest.raises(spinlane.TooShortFault) as short:
        me.receive_bytes(60, max_bytes=1 << 20)
    assert short.value.needed == len(zeros)


if __name__ == "__main__":
    main()
