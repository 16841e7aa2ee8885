"""A blocking call that ends early, at its timeout or by Ctrl-C, loses nothing."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import PATIENCE_S, eventually

import spinlane

WORDS = 2 << 20
LONG = np.arange(WORDS, dtype=np.uint32).tobytes()

SENDER = f"""
import array, sys, spinlane
engine = spinlane.Engine(transport=sys.argv[2], peer_timeout="200s")
peer = engine.connect(sys.argv[1])
long = peer.send(array.array("I", range({WORDS})))
for line in sys.stdin:
    peer.send(line.strip().encode())
long.wait()
"""


@pytest.fixture(params=["shm", "tcp"])
def stalled(request):
    """A receive_bytes has timed out half way through a message whose sender is frozen."""
    with spinlane.Engine(listen="127.0.0.1:0", peer_timeout="200s", deadline="200s") as engine:
        command = [sys.executable, "-c", SENDER, engine.address, request.param]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as sender:
            try:
                peer = engine.accept(PATIENCE_S)
                with pytest.raises(spinlane.TooShortFault):
                    peer.receive_bytes(PATIENCE_S, max_bytes=4)
                sender.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, sender.pid, os.WSTOPPED | os.WNOWAIT)
                with pytest.raises(spinlane.TimedOutError):
                    peer.receive_bytes(0.1)
                assert peer.try_receive_bytes() is None
                yield SimpleNamespace(engine=engine, peer=peer, sender=sender)
            finally:
                sender.kill()


def go_on(stalled):
    stalled.sender.stdin.write(b"next\n")
    stalled.sender.send_signal(signal.SIGCONT)


def test_receive_bytes_takes_up_a_half_received_message(stalled):
    go_on(stalled)
    assert [stalled.peer.receive_bytes(PATIENCE_S) for _ in range(2)] == [LONG, b"next"]


@pytest.mark.parametrize("is_whole_by_then", [False, True])
@pytest.mark.parametrize("receiver", ["peer", "engine"])
def test_any_other_receive_gets_it_in_order(stalled, receiver, is_whole_by_then):
    engine, receive = stalled.engine, getattr(stalled, receiver).receive
    if is_whole_by_then:
        stalled.sender.send_signal(signal.SIGCONT)
        eventually(lambda: engine.metrics()["peers"][0]["received_bytes"])
    with pytest.raises(spinlane.TooShortFault):
        receive(engine.allocate(4)).wait(PATIENCE_S)
    sums, buf = np.ones(WORDS, np.uint32), engine.pool(1, 4).take()
    tokens = [receive(engine.register(sums), reduce="sum", dtype="u32"), receive(buf)]
    go_on(stalled)
    assert [token.wait(PATIENCE_S).peer for token in tokens] == [stalled.peer] * 2
    assert ((sums - 1).tobytes(), bytes(buf)) == (LONG, b"next")


def test_it_outlives_a_sender_that_finishes_it_and_exits(stalled):
    stalled.sender.stdin.close()
    stalled.sender.send_signal(signal.SIGCONT)
    eventually(lambda: stalled.peer.fault)
    stalled.sender.wait()
    into = stalled.engine.allocate(len(LONG))
    assert stalled.engine.receive(into).wait(PATIENCE_S).peer == stalled.peer
    assert bytes(into) == LONG


def test_it_can_be_put_back_again_and_again(stalled):
    for _ in range(5):
        with pytest.raises(spinlane.TooShortFault):
            stalled.peer.receive(stalled.engine.allocate(4)).wait(PATIENCE_S)
        assert stalled.peer.try_receive_bytes() is None
    test_receive_bytes_takes_up_a_half_received_message(stalled)


def test_one_that_its_sender_never_finishes_reaches_no_receive(stalled):
    engine = stalled.engine
    with pytest.raises(spinlane.TooShortFault):
        engine.receive(engine.allocate(4)).wait(PATIENCE_S)
    stalled.sender.kill()
    eventually(lambda: stalled.peer.fault)
    with pytest.raises(spinlane.PeerFault):
        stalled.peer.receive(engine.allocate(len(LONG))).wait(PATIENCE_S)
    token = engine.receive(engine.allocate(4))
    engine.myself().send(b"mine")
    assert token.wait(PATIENCE_S).peer == engine.myself()


def test_threads_share_the_messages_of_one_peer(pair):
    def receive(_):
        while True:
            with contextlib.suppress(spinlane.TimedOutError):
                return pair.to_a.receive_bytes(0.001)

    messages = [bytes([number]) * (number * 500) for number in range(200)]
    with ThreadPoolExecutor(4) as threads:
        received = threads.map(receive, messages)
        for message in messages:
            pair.to_b.send(message)
        assert sorted(received) == messages


class Interrupt(Exception):
    pass


def interrupted(call, then=lambda: None):
    """Signals this thread while it is in `call`, and does `then` straight afterwards."""

    def handler(*_):
        raise Interrupt

    def interrupt():
        time.sleep(0.12)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        then()

    before, thread = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=interrupt)
    with pytest.raises(Interrupt):
        thread.start()
        call()
    thread.join()
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("message", [b"", b"short", b"long" * 10_000], ids=len)
def test_a_message_that_comes_with_ctrl_c_stays(pair, message):
    interrupted(pair.to_a.receive_bytes, lambda: pair.to_b.send(message))
    assert pair.to_a.receive_bytes(PATIENCE_S) == message
    interrupted(pair.to_a.receive_bytes, lambda: pair.to_b.send(message))
    pair.to_b.send(b"next")
    into = pair.b.allocate(1 << 16)
    assert bytes(into[: pair.b.receive(into).wait(PATIENCE_S).nbytes]) == message
    assert pair.to_a.receive_bytes(PATIENCE_S) == b"next"


def test_a_peer_and_an_event_that_come_with_ctrl_c_stay(engine):
    with spinlane.Engine(listen="127.0.0.1:0") as server:
        interrupted(server.accept, lambda: engine.connect(server.address))
        assert server.accept(PATIENCE_S) == server.next_event(PATIENCE_S).peer
        interrupted(lambda: server.next_event(None), engine.close)
        assert server.next_event(PATIENCE_S).kind == "down"


def test_a_descriptor_that_is_held_back_hears_ctrl_c(engine):
    trigger = spinlane.Trigger()
    grant = engine.myself().grant(region := engine.allocate(8), "w", after=(trigger, 1))
    interrupted(lambda: grant.descriptor)
    assert not grant.ready()
    trigger.bump()
    assert grant.ready()
    assert engine.myself().remote(grant.descriptor).nbytes == region.nbytes
