"""Limits count only what the caller holds, and ten times the usual size of everything works."""

import threading
import weakref

import numpy as np
import pytest
from conftest import PATIENCE_S, eventually, share

import spinlane


def test_dropped_tokens_of_an_idle_thread_hold_no_memory(pair):
    shared, gate, arrays = share(pair, bytearray(8)), spinlane.Trigger(), []

    def work():
        for _ in range(20):
            array = np.ones(8, np.uint8)
            arrays.append(weakref.ref(array))
            shared.remote.write(pair.a.register(array), after=(gate, 1))

    worker = threading.Thread(target=work)
    worker.start()
    worker.join()
    assert all(array() is not None for array in arrays)
    gate.bump()
    eventually(lambda: all(array() is None for array in arrays))


def test_operations_that_have_ended_count_against_no_limit():
    with spinlane.Engine(max_regions=3) as engine:
        me, pool, into = engine.myself(), engine.pool(1, 8), engine.allocate(2000)
        for _ in range(200):
            me.send(engine.register(bytes(2000)))
            me.receive(into).wait(PATIENCE_S)
            me.send(pool.take())
            me.receive(into).wait(PATIENCE_S)


def test_more_threads_than_ports_use_an_engine(engine):
    me, finish, threads = engine.myself(), threading.Event(), []

    def work(has_worked):
        me.raise_signal(0).wait(PATIENCE_S)
        has_worked.set()
        finish.wait()

    try:
        for _ in range(1100):
            has_worked = threading.Event()
            threads.append(threading.Thread(target=work, args=(has_worked,)))
            threads[-1].start()
            assert has_worked.wait(PATIENCE_S)
    finally:
        finish.set()
        for thread in threads:
            thread.join()
    engine.expect_signal(0, 1100).wait(PATIENCE_S)


def test_many_tokens_are_cancelled_one_by_one_while_their_thread_waits():
    with spinlane.Engine(depth=20_001) as engine:
        tokens = [engine.expect_signal(0, 1) for _ in range(20_000)]

        def cancel():
            for token in tokens:
                token.cancel()
            engine.myself().raise_signal(1)

        canceller = threading.Thread(target=cancel)
        canceller.start()
        engine.expect_signal(1, 1).wait(PATIENCE_S)
        canceller.join()
        for token in tokens:
            with pytest.raises(spinlane.CancelledFault):
                token.wait(PATIENCE_S)


def test_many_regions_and_grants_come_and_go():
    with spinlane.Engine(max_regions=5000, max_grants=40_000) as engine:
        me, regions = engine.myself(), [engine.register(bytearray(8)) for _ in range(5000)]
        grants = [me.grant(region, "w") for region in regions + regions[:1] * 35_000]
        for token in [grant.revoke() for grant in grants]:
            token.wait(PATIENCE_S)
        for region in regions:
            region.close(PATIENCE_S)
        assert bytes(engine.register(b"room again")) == b"room again"
