import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import PATIENCE_S, connected, share

import spinlane
from spinlane import Plan


def noise(*shape):
    return np.random.default_rng(1).integers(1, 256, shape, dtype=np.uint8)


def test_pages_of_several_layers_land_where_the_plan_says(pair):
    source, target = noise(3, 40, 512), np.zeros((3, 64, 512), np.uint8)
    shared = share(pair, target)
    random = np.random.default_rng(2)
    ours, theirs = random.permutation(40)[:25], random.permutation(64)[:25]
    plan = Plan.pages(512, ours, theirs, layers=3, layer_strides=(40 * 512, 64 * 512))
    region, expected = pair.a.register(source), target.copy()

    done = shared.remote.write(region, plan.layers(1, 3), signal=5, message=b"here").wait()
    assert (done.nbytes, done.path, done.peer) == (2 * 25 * 512, "packed", pair.to_b)
    pair.b.expect_signal(5, 1).wait(PATIENCE_S)
    expected[1:, theirs] = source[1:, ours]
    assert np.array_equal(target, expected)
    assert (pair.to_a.receive_bytes(PATIENCE_S), pair.b.signal(5)) == (b"here", 1)


def test_a_region_grows_under_its_grants_and_closes_as_one(pair):
    first, more, source = bytearray(100), [bytearray(30), bytearray(20)], noise(150)
    early, region = share(pair, first), pair.a.register(source)
    grown = early.region.grow(more)
    assert (early.region.nbytes, grown.nbytes, grown.offsets) == (100, 150, [0, 100, 130])
    grant = pair.to_a.grant(grown, "w")
    late = pair.to_b.remote(grant.descriptor)
    early.remote.write(region[:90]).wait()
    late.write(region[90:], at=90).wait()
    assert first + more[0] + more[1] == source.tobytes()
    with pytest.raises(spinlane.InputError, match="immutable"):
        grown.grow(b"fixed")
    with pytest.raises(BufferError):
        more[1].clear()
    early.region.close()
    first.clear()
    more[1].clear()
    with pytest.raises(spinlane.ClosedError):
        grown.grow(bytearray(1))


def test_ranges_slices_and_offsets_are_read(pair):
    source, target = noise(1000), np.zeros(100, np.uint8)
    shared, region = share(pair, source, "r"), pair.a.register(target)
    shared.remote.read(
        region[10:][5:], Plan.ranges(np.array([[0, 20, 7], [300, 0, 3]])), at=100
    ).wait()
    shared.remote.read(region[90:], at=990).wait()
    expected = np.zeros(100, np.uint8)
    expected[35:42], expected[15:18], expected[90:] = source[100:107], source[400:403], source[990:]
    assert np.array_equal(target, expected)
    with pytest.raises(spinlane.InputError, match="lacks the right"):
        shared.remote.write(region)
    with pytest.raises(spinlane.InputError, match="past the end of the remote"):
        shared.remote.read(region, at=901)


def test_engine_memory_is_viewed_with_no_copy_and_a_path_can_be_forbidden(pair):
    region, target = pair.a.allocate(1 << 20), np.zeros(1 << 20, np.uint8)
    array, shared = np.frombuffer(region.view(), np.uint8), share(pair, target)
    array[:] = noise(1 << 20)
    assert array.ctypes.data == region.address
    with pytest.raises(spinlane.Fault, match="forbidden"):
        shared.remote.write(region, forbid=["packed", "mapped"]).wait()
    assert not target.any()
    shared.remote.write(region, visible=True).wait()
    assert bytes(region[3:9]) == target[3:9].tobytes()
    region.close()
    del region
    assert np.array_equal(target, array)


@pytest.mark.parametrize("size", [0, 1, 1024, 1025, 4097, 3_000_000])
def test_a_message_of_any_length_arrives(pair, size):
    message = noise(size)
    sent = pair.to_b.send(message)
    assert pair.to_a.receive_bytes(PATIENCE_S) == message.tobytes()
    assert sent.wait().nbytes == size


def test_a_message_outlives_a_timeout_and_a_short_buffer(pair):
    with pytest.raises(TimeoutError, match="a message"):
        pair.to_a.receive_bytes(0.01)
    pair.to_b.send(b"0123456789")
    with pytest.raises(spinlane.TooShortFault) as short:
        pair.to_a.receive(pair.b.register(bytearray(4))).wait()
    assert pickle.loads(pickle.dumps(short.value)).needed == 10
    assert pair.to_a.receive_bytes(PATIENCE_S) == b"0123456789"


def test_a_buffer_is_out_of_reach_while_in_flight_and_returns_to_its_pool(pair):
    pool = pair.b.pool(1, 64)
    with pool.take() as buf, pair.a.pool(1, 64).take() as outgoing:
        received = pair.b.receive(buf)
        for busy in (pool.take, lambda: bytes(buf), lambda: pair.b.receive(buf)):
            with pytest.raises(spinlane.BusyError):
                busy()
        outgoing.fill(b"hello there")
        outgoing.nbytes = 5
        with pytest.raises(spinlane.InputError, match="another engine"):
            pair.to_a.send(outgoing)
        pair.to_b.send(outgoing).wait()
        assert received.wait().peer == pair.to_a
        assert bytes(buf) == b"hello"
    assert pool.available == 1
    with pytest.raises(spinlane.ClosedError):
        buf.fill(b"x")


def test_a_descriptor_survives_pickle_text_and_bytes(pair):
    shared = share(pair, bytearray(8))
    descriptor = shared.grant.descriptor
    forms = [spinlane.Descriptor(form(descriptor)) for form in (str, bytes)]
    assert [*forms, pickle.loads(pickle.dumps(descriptor))] == [descriptor] * 3
    with pytest.raises(spinlane.DescriptorError):
        spinlane.Descriptor(bytes(descriptor)[:-1])
    with pytest.raises(spinlane.DescriptorError):
        pair.to_a.remote(descriptor)


@pytest.mark.parametrize("end", ["revoke", "with", "close"])
def test_nothing_lands_once_a_grant_has_ended(pair, end):
    target, trigger = bytearray(8), spinlane.Trigger()
    shared = share(pair, target)
    late = shared.remote.write(pair.a.register(b"too late"), after=(trigger, 1))
    if end == "revoke":
        shared.grant.revoke().wait()
    elif end == "with":
        with shared.grant:
            pass
    else:
        shared.region.close()
    trigger.bump()
    with pytest.raises(spinlane.RevokedFault):
        late.wait()
    assert target == bytes(8)


def test_closing_engine_memory_revokes_it_despite_a_view(pair):
    region = pair.b.allocate(8)
    view, grant = memoryview(region.view()), pair.to_a.grant(region, "w")
    remote = pair.to_b.remote(grant.descriptor)
    region.close()
    with pytest.raises(spinlane.RevokedFault):
        remote.write(pair.a.register(b"too late")).wait()
    assert view == bytes(8)


def test_a_wait_that_times_out_differs_from_a_deadline(engine):
    latch = spinlane.Latch()
    token = engine.expect_signal(0, 1)
    with pytest.raises(spinlane.TimedOutError):
        token.wait(0.01)
    with pytest.raises(spinlane.DeadlineFault):
        engine.expect_signal(0, 1, timeout=0.01, release=latch).wait()
    assert not token.done()
    engine.myself().raise_signal(0)
    assert token.wait(PATIENCE_S).nbytes == token.wait().nbytes == 0
    assert latch.releases == 1
    with pytest.raises(spinlane.DeadlineFault):
        latch.check()
    latch.clear()
    latch.check()


def test_a_lost_peer_fails_its_operations(pair):
    received = pair.to_b.receive(pair.a.allocate(8))
    assert pair.to_b.fault is None and pair.a.peers() == [pair.to_b]
    pair.b.close()
    with pytest.raises(spinlane.PeerFault):
        received.wait(PATIENCE_S)
    assert isinstance(pair.to_b.fault, spinlane.PeerFault)


def test_a_full_port_pushes_back_and_dropped_tokens_do_not_fill_it():
    for pair in connected("shm", depth=2):
        tokens = [pair.a.expect_signal(0, 1) for _ in range(2)]
        with pytest.raises(spinlane.BusyError, match="depth"):
            pair.to_b.send(b"x")
        pair.to_a.raise_signal(0)
        tokens[0].wait(PATIENCE_S), tokens[1].wait(PATIENCE_S)
        for number in range(50):
            pair.to_b.send(bytes([number]))
            assert pair.to_a.receive_bytes(PATIENCE_S) == bytes([number])
            pair.to_a.raise_signal(1)
            pair.a.expect_signal(1, number + 1).wait(PATIENCE_S)


def test_any_thread_waits_for_and_cancels_any_token(engine):
    def submit_and_wait(tokens, submitted):
        tokens += [engine.expect_signal(number, 1) for number in (0, 1)]
        submitted.set()
        with pytest.raises(spinlane.CancelledFault):
            tokens[0].wait(PATIENCE_S)

    tokens, submitted = [], threading.Event()
    with ThreadPoolExecutor(3) as threads:
        owner = threads.submit(submit_and_wait, tokens, submitted)
        assert submitted.wait(PATIENCE_S)
        waiters = [threads.submit(tokens[1].wait, PATIENCE_S) for _ in range(2)]
        engine.myself().raise_signal(1)
        assert all(waiter.result().nbytes == 0 for waiter in waiters)
        tokens[0].cancel()
        owner.result()


def test_threads_submit_at_once_and_their_tokens_outlive_them(pair):
    source, target = noise(400, 256), np.zeros((400, 256), np.uint8)
    shared, region = share(pair, target), pair.a.register(source)
    with ThreadPoolExecutor(8) as threads:
        plans = (Plan.pages(256, [page], [page]) for page in range(400))
        tokens = list(threads.map(lambda plan: shared.remote.write(region, plan), plans))
    assert sum(token.wait(PATIENCE_S).nbytes for token in tokens) == target.nbytes
    assert np.array_equal(source, target)


def test_metrics_name_the_peer(pair):
    assert [peer["transport"] for peer in pair.a.metrics()["peers"]] == [pair.to_b.transport]
    assert "# TYPE spinlane_" in pair.a.prometheus()
