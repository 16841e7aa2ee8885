"""What a server's step needs: calls that do not block, events, and log records that leave."""

import asyncio
import logging
import re
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE_S, eventually, python, share

import spinlane


def test_connecting_gives_a_token(engine):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(spinlane.PeerError):
            engine.start_connect(address, 0.05).wait(PATIENCE_S)
        token, given_up = (engine.start_connect(address, PATIENCE_S) for _ in range(2))
        given_up.cancel()
        with pytest.raises(spinlane.CancelledFault):
            given_up.wait(0)
        assert not token.done()
    with spinlane.Engine(listen=address):
        assert spinlane.wait_any([engine.expect_signal(0, 1), token], PATIENCE_S) is token
        assert engine.peers() == [token.wait(0).peer] == [token.wait().peer]


def test_wait_any_gives_the_first_token_that_is_done(pair):
    own = [pair.a.expect_signal(number, 1) for number in range(3)]
    with ThreadPoolExecutor(1) as thread:
        foreign = thread.submit(pair.b.expect_signal, 0, 1).result()
    with pytest.raises(spinlane.TimedOutError):
        spinlane.wait_any([*own, foreign], 0.01)
    pair.to_b.raise_signal(0)
    assert spinlane.wait_any([*own, foreign], PATIENCE_S) is foreign
    pair.to_a.raise_signal(2)
    assert spinlane.wait_any(set(own), PATIENCE_S) is own[2]
    own[1].cancel()
    assert spinlane.wait_any(own[:2], PATIENCE_S) is own[1]
    assert spinlane.wait_any(own, 0) is own[1]


@pytest.mark.parametrize("size", [0, 5, 100_000, 40_000_000])
def test_a_receive_that_does_not_wait(pair, size):
    assert pair.to_a.try_receive_bytes() is None
    pair.to_b.send(b"x" * size), pair.to_b.send(b"next")
    assert eventually(lambda: {pair.to_a.try_receive_bytes()} - {None}) == {b"x" * size}
    assert eventually(pair.to_a.try_receive_bytes) == b"next"
    assert pair.to_a.try_receive_bytes() is None


def test_events_and_completions_name_a_peer_that_is_lost(pair):
    up = pair.b.next_event(PATIENCE_S)
    assert (up.kind, up.peer, up.fault, pair.b.next_event()) == ("up", pair.to_a, None, None)
    received = pair.b.receive(pair.b.allocate(8))
    pair.to_b.send(b"last").wait(PATIENCE_S)
    pair.a.close()
    down = pair.b.next_event(None)
    assert (down.kind, down.peer, type(down.fault)) == ("down", pair.to_a, spinlane.PeerFault)
    pair.b.close()
    assert received.wait(0).peer == pair.to_a


def test_an_event_names_the_grant_of_a_write_that_has_failed(pair):
    shared, pages = share(pair, memory := bytearray(1 << 20)), range(0, 256, 2)
    plan = spinlane.Plan.pages(4096, pages, pages, layers=1 << 20, layer_strides=(0, 0))
    write = shared.remote.write(pair.a.register(b"x" * (1 << 20)), plan)
    eventually(lambda: memory[0])
    write.cancel()
    _up, failed = pair.b.next_event(PATIENCE_S), pair.b.next_event(PATIENCE_S)
    assert (failed.kind, failed.grant_id) == ("write_failed", shared.grant.id)


def test_select_wakes_for_each_kind_of_news(pair):
    def settle():
        while select.select([pair.b], [], [], 0.05)[0]:
            pair.b.next_event()

    def wakes_until(look):
        while True:
            assert select.select([pair.b], [], [], PATIENCE_S)[0]
            while pair.b.next_event():
                pass
            if found := look():
                return found

    token, shared = pair.b.expect_signal(0, 1), share(pair, bytearray(8))
    settle()
    assert pair.to_a.try_receive_bytes() is None
    assert not select.select([pair.b], [], [], 0.05)[0]
    pair.to_b.raise_signal(0)
    wakes_until(token.done)
    for message in (b"short", b"long" * 1_000_000):
        settle(), pair.to_b.send(message)
        assert wakes_until(pair.to_a.try_receive_bytes) == message
    settle(), wakes_until(shared.grant.revoke().done)
    settle(), wakes_until(pair.b.start_connect(pair.b.address).done)
    settle(), pair.a.close()
    wakes_until(lambda: pair.to_a.fault)


def test_asyncio_awaits_a_token(pair):
    async def finish(engine, token):
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_reader(engine, lambda: engine.next_event() or news.set())
        while not token.done():
            await news.wait()
            news.clear()
        loop.remove_reader(engine)
        return token.wait()

    async def main():
        asyncio.get_running_loop().call_later(0.01, pair.to_b.send, b"hello")
        return await asyncio.wait_for(finish(pair.b, pair.b.receive(into)), PATIENCE_S)

    into = pair.b.allocate(5)
    assert (asyncio.run(main()).peer, bytes(into)) == (pair.to_a, b"hello")


def test_a_completion_has_its_duration(engine):
    start, token = time.monotonic(), engine.expect_signal(0, 1)
    engine.myself().raise_signal(0)
    duration = token.wait(PATIENCE_S).duration
    assert 0 < duration < time.monotonic() - start + 1
    assert token.wait().duration == duration


def test_a_record_has_its_own_time_and_leaves_with_no_call(caplog):
    first, go_on = threading.Event(), threading.Event()

    def dawdle(_record):
        first.set()
        return go_on.wait(PATIENCE_S)

    caplog.set_level(logging.INFO, "spinlane")
    logging.getLogger("spinlane").addFilter(dawdle)
    try:
        with spinlane.Engine(listen="127.0.0.1:0") as server, spinlane.Engine() as client:
            client.connect(server.address)
            assert first.wait(PATIENCE_S)
        before_handling = time.time()
    finally:
        go_on.set()
        logging.getLogger("spinlane").removeFilter(dawdle)
    records = eventually(lambda: [each for each in caplog.records if "peer down" in each.msg])
    assert records[0].created < before_handling


def test_a_passive_server_prints_a_warning_with_the_time():
    program = """
import io, subprocess, sys, time, spinlane
engine = spinlane.Engine(listen="127.0.0.1:0", secret="open")
sys.stderr = io.StringIO()
client = f"import spinlane; spinlane.Engine(secret='shut').connect({engine.address!r})"
subprocess.run([sys.executable, "-c", client])
while "\\n" not in sys.stderr.getvalue():
    time.sleep(0.01)
print(sys.stderr.getvalue())
"""
    assert re.match(r"\d{4}-\d\d-\d\d [\d:,]+ spinlane WARNING: ", python("-c", program).stdout)
