"""Every way to end a grant returns only once its memory is quiet, whatever the state."""

import contextlib
import threading

import numpy as np
import pytest
from conftest import PATIENCE_S, connected, eventually, python, share

import spinlane

PAGE, PAGES = 4096, 32


def leave(thing):
    with thing:
        pass


ENDINGS = {
    "revoke": lambda _pair, _region, grants: grants[0].revoke().wait(PATIENCE_S),
    "the grant's block": lambda _pair, _region, grants: leave(grants[0]),
    "close after a drop": lambda _pair, region, grants: (grants.clear(), region.close()),
    "the region's block": lambda _pair, region, grants: (grants.clear(), leave(region)),
    "the peer's close": lambda pair, _region, _grants: pair.to_a.close(),
    "the engine's close": lambda pair, _region, _grants: pair.b.close(),
}


@pytest.mark.parametrize("state", ["plain", "full port", "closing"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_lands_after_an_abort_in_mid_transfer(pair, ending, state):
    region, numbers = pair.b.allocate(PAGE * PAGES), np.tile(np.arange(PAGES)[::-1], 1 << 15)
    marks, grants = np.frombuffer(region.view(), np.uint8)[::PAGE], [pair.to_a.grant(region, "w")]
    with contextlib.suppress(spinlane.BusyError):
        while state == "full port":
            pair.b.expect_signal(0, 1)
    source = pair.a.register(b"\xaa" * PAGE * PAGES)
    plan = spinlane.Plan.pages(PAGE, numbers, numbers)
    write = pair.to_b.remote(grants[0].descriptor).write(source, plan)
    eventually(marks.any)
    closer = threading.Thread(target=pair.b.close if state == "closing" else None)
    closer.start()
    # A revocation is refused only once the close has finished.
    with contextlib.suppress(*[spinlane.ClosedError] * (state == "closing")):
        ENDINGS[ending](pair, region, grants)
    marks[:] = 0
    with pytest.raises(spinlane.Fault):
        write.wait(PATIENCE_S)
    closer.join()
    assert not marks.any()


def test_a_thread_that_gets_no_port_can_abort():
    with spinlane.Engine(depth=1) as engine:
        region, me, outcomes = engine.register(bytearray(8)), engine.myself(), []
        grants = [me.grant(region, "w") for _ in range(2)]

        def take_a_port_or_abort():
            try:
                engine.expect_signal(0, 1)
            except spinlane.LimitError:
                outcomes.append(grants[0].revoke().wait(PATIENCE_S).peer)
                outcomes.append(leave(grants[1]) or region.close())

        for _ in range(1025):
            thread = threading.Thread(target=take_a_port_or_abort)
            thread.start()
            thread.join()
        assert outcomes == [me, None]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_region_closes_after_both_engines_have_closed_at_once(transport):
    for _ in range(20):
        for pair in connected(transport):
            shared, closer = share(pair, bytearray(8)), threading.Thread(target=pair.a.close)
            closer.start()
            pair.b.close()
            closer.join()
            shared.region.close(PATIENCE_S)


def test_ctrl_c_at_the_end_of_a_block_is_raised_once_the_memory_is_quiet():
    program = """
import os, signal, subprocess, sys, threading, time, spinlane
engine = spinlane.Engine(listen="127.0.0.1:0", peer_timeout="200s", deadline="200s")
code = f'''import time, spinlane
spinlane.Engine(peer_timeout="200s").connect({engine.address!r}).send(b"x" * (8 << 20)).wait()
time.sleep(200)'''
sender = subprocess.Popen([sys.executable, "-c", code])
peer, memory, interrupts = engine.accept(), bytearray(8 << 20), []
try:
    peer.receive_bytes(max_bytes=0)
except spinlane.TooShortFault:
    sender.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, sender.pid, os.WSTOPPED | os.WNOWAIT)

def interrupt(*_):
    sender.send_signal(signal.SIGCONT)
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
try:
    with engine.register(memory) as region:
        token = peer.receive(region)
        while not memory[0]:
            time.sleep(0.001)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    time.sleep(200)
except KeyboardInterrupt:
    print(token.done())
finally:
    sender.kill()
"""
    assert python("-c", program).stdout == "True\n"
