"""Keeping memory alive, closing, Ctrl-C, fork and the interpreter's exit."""

import time
import weakref

import numpy as np
import pytest
from conftest import PATIENCE_S, python, run

import spinlane


def test_an_operation_keeps_its_memory_alive_and_then_lets_go(engine):
    me, trigger, source = engine.myself(), spinlane.Trigger(), np.full(1 << 20, 7, np.uint8)
    sent = me.send(engine.register(source), after=(trigger, 1))
    source = weakref.ref(source)
    engine.metrics()
    assert source() is not None
    trigger.bump()
    assert me.receive_bytes(PATIENCE_S) == bytes([7]) * (1 << 20)
    sent.wait()
    deadline = time.monotonic() + PATIENCE_S
    while source() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
        engine.signal(0)
    assert source() is None


def test_closing_a_region_cancels_its_operations_and_releases_its_object(engine):
    target = np.zeros(8)
    with engine.register(target) as region:
        received, target = engine.receive(region[8:]), weakref.ref(target)
    assert target() is None
    with pytest.raises(spinlane.CancelledFault):
        received.wait(0)
    with pytest.raises(spinlane.ClosedError):
        engine.receive(region)
    region.close()


def test_a_closed_engine_ends_its_operations_and_refuses_calls(engine):
    me, region = engine.myself(), engine.register(bytearray(8))
    grant, token = me.grant(region, "w"), engine.receive(region)
    remote = me.remote(grant.descriptor)
    with region, grant, me:
        engine.close()
        with pytest.raises(spinlane.Fault, match="shut down"):
            token.wait(0)
        for call in [
            engine.metrics,
            grant.revoke,
            me.receive_bytes,
            lambda: engine.allocate(1),
            lambda: me.send(b"x"),
            lambda: remote.write(region),
        ]:
            with pytest.raises(spinlane.ClosedError):
                call()


@pytest.mark.parametrize(
    "call",
    [
        "engine.accept()",
        "engine.expect_signal(0, 1).wait()",
        "engine.myself().receive_bytes()",
        "engine.connect('127.0.0.1:%d' % deaf.getsockname()[1], 1000)",
    ],
)
def test_a_blocked_call_lets_other_threads_run_and_honours_ctrl_c(call):
    program = f"""
import os, signal, socket, threading, time, spinlane
signal.signal(signal.SIGINT, signal.default_int_handler)
engine, deaf = spinlane.Engine(listen="127.0.0.1:0"), socket.socket()
deaf.bind(("127.0.0.1", 0))
calling = threading.Lock()
calling.acquire()

def interrupt():
    calling.acquire()
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=interrupt).start()
try:
    calling.release()
    {call}
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python("-c", program).stdout == "interrupted\n"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_interpreter_exits_cleanly_with_work_in_flight(transport):
    program = f"""
import contextlib, threading, spinlane
a = spinlane.Engine(transport="{transport}")
b = spinlane.Engine(listen="127.0.0.1:0")
to_b, to_a = a.connect(b.address), b.accept()
source, target = a.register(bytearray(1 << 24)), b.register(bytearray(1 << 24))
grant = to_a.grant(target, "w")
remote = to_b.remote(grant.descriptor)

def for_ever(call):
    while True:
        with contextlib.suppress(spinlane.Error):
            call()

for call in (b.accept, to_a.receive_bytes, lambda: remote.write(source).wait()):
    threading.Thread(target=for_ever, args=(call,), daemon=True).start()
tokens = [remote.write(source) for _ in range(200)]
# Transfers take turns, so a short one ends while the long ones have hardly begun.
remote.write(a.register(bytearray(1))).wait()
"""
    assert python("-c", program).stderr == ""


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_logs():
    program = """
import contextlib, logging, sys, threading, time, types, spinlane
logs = threading.Event()

def dawdle(record):
    if threading.current_thread().daemon and not logs.is_set():
        logs.set()
        time.sleep(0.3)

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(1)

def accept_for_ever():
    while True:
        with contextlib.suppress(spinlane.Error):
            b.accept(0.001)

# The thread wants the GIL back while the interpreter is taking its modules apart.
sys.modules["slow"] = types.ModuleType("slow")
sys.modules["slow"].part = SlowToGo()
logging.getLogger("spinlane").setLevel("INFO")
logging.getLogger("spinlane").addFilter(dawdle)
b = spinlane.Engine(listen="127.0.0.1:0")
threading.Thread(target=accept_for_ever, daemon=True).start()
while not logs.is_set():
    spinlane.Engine().connect(b.address)
    logs.wait(1)
"""
    assert python("-c", program).stderr == ""


def test_a_forked_child_is_refused_and_leaves_the_parent_alone():
    program = """
import os, sys, spinlane
engine = spinlane.Engine()
me, region, pool = engine.myself(), engine.register(bytearray(2)), engine.pool(2, 8)
buf, grant, token = pool.take(), me.grant(region, "w"), engine.receive(region)
own, connecting = engine.allocate(2), engine.start_connect("no port")
view, remote = memoryview(own.view()), me.remote(grant.descriptor)
view[:] = b"hi"
if os.fork() == 0:
    assert view == b"hi"
    for call in (engine.peers, token.wait, token.cancel, grant.revoke, pool.take, me.receive_bytes,
                 lambda: me.send(buf), lambda: bytes(region), lambda: engine.register(b"x"),
                 engine.fileno, engine.next_event, me.try_receive_bytes, connecting.done, own.view,
                 lambda: spinlane.wait_any([token]), lambda: spinlane.copy(own, region),
                 lambda: engine.scatter([spinlane.Write(remote, own)]), lambda: me.grant(own, "r"),
                 lambda: remote.fetch_add(0, 1), lambda: me.receive(own), lambda: bytes(buf)):
        try:
            call()
            sys.exit(f"{call} was not refused")
        except spinlane.ClosedError as error:
            assert "fork" in str(error)
    with grant, buf:
        region.close(), me.close(), engine.close()
    own = spinlane.Engine().myself()
    own.send(b"own")
    assert own.receive_bytes() == b"own"
    sys.exit()
assert os.wait()[1] == 0
me.send(b"ok")
token.wait()
print(bytes(region))
"""
    assert python("-c", program).stdout == "b'ok'\n"


def test_the_module_needs_no_driver_and_no_other_package():
    program = """
import sys, spinlane, spinlane.mooncake
maps = open("/proc/self/maps").read()
print("libcuda" in maps, "numpy" in sys.modules, "torch" in sys.modules)
"""
    assert python("-c", program).stdout == "False False False\n"
    assert "libibverbs" not in run("readelf", "-d", spinlane._native.__file__).stdout
