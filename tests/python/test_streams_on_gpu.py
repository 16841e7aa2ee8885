"""Stream order: by default, by events and triggers, and with latches. Select them with -m gpu."""

import pytest
import torch
from conftest import PATIENCE_S, share

import spinlane

pytestmark = pytest.mark.gpu

SLEEP_CYCLES = 200_000_000
LEN = 1 << 16


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    """The current one, with every kernel loaded, since loading one waits for all streams."""
    scratch = torch.zeros(2, LEN, device="cuda")
    torch.cuda._sleep(1), scratch[0].fill_(1), scratch[0].add_(1), scratch[0].add_(scratch[1])
    torch.cuda.synchronize()
    is_side = request.param == "side stream"
    with torch.cuda.stream(torch.cuda.Stream() if is_side else None):
        yield torch.cuda.current_stream()
    torch.cuda.synchronize()


def gpu(value=0):
    return torch.full((LEN,), float(value), device="cuda")


def host(value=0):
    return torch.full((LEN,), float(value))


def fill_late(tensor, value):
    torch.cuda._sleep(SLEEP_CYCLES)
    tensor.fill_(value)


@pytest.mark.parametrize("call", ["write", "scatter", "send", "copy", "bytes"])
def test_a_source_is_read_after_the_kernel_that_fills_it(pair, stream, call):
    source, target = gpu(), host()
    region, shared = pair.a.register(source), share(pair, target)
    write = spinlane.Write(shared.remote, region)
    fill_late(source, 7)
    if call == "write":
        shared.remote.write(region).wait(PATIENCE_S)
    elif call == "scatter":
        pair.a.scatter([write]).wait(PATIENCE_S)
    elif call == "send":
        pair.to_b.send(region), pair.to_a.receive(shared.region).wait(PATIENCE_S)
    elif call == "copy":
        spinlane.copy(region, shared.region)
    else:
        target = torch.frombuffer(bytearray(bytes(region)), dtype=torch.float32)
    assert target.eq(7).all()


@pytest.mark.parametrize("call", ["read", "receive", "receive from any", "copy", "grant"])
def test_a_destination_is_written_after_the_kernel_that_uses_it(pair, stream, call):
    target = gpu()
    region, shared = pair.a.register(target), share(pair, host(7))
    fill_late(target, 1)
    if call == "read":
        shared.remote.read(region).wait(PATIENCE_S)
    elif call == "copy":
        spinlane.copy(shared.region, region)
    elif call == "grant":
        with pair.to_b.grant(region, "w") as grant:
            pair.to_a.remote(grant.descriptor).write(shared.region).wait(PATIENCE_S)
    else:
        token = (pair.to_b if call == "receive" else pair.a).receive(region)
        later = pair.to_b.receive(into := pair.a.allocate(4 * LEN))
        pair.to_a.send(shared.region), pair.to_a.send(b"later")
        token.wait(PATIENCE_S)
        assert bytes(into[: later.wait(PATIENCE_S).nbytes]) == b"later"
    assert target.eq(7).all()


def test_a_peer_reads_after_the_kernels_that_were_queued_at_the_grant(pair, stream):
    source, target = gpu(), host()
    region, into = pair.a.register(source), pair.b.register(target)
    fill_late(source, 7)
    with pair.to_b.grant(region, "r") as grant:
        pair.to_a.remote(grant.descriptor).read(into).wait(PATIENCE_S)
    assert target.eq(7).all()


def test_pinned_memory_is_read_after_the_copy_that_fills_it(pair, stream):
    source, pinned, target = gpu(), host().pin_memory(), host()
    region, shared = pair.a.register(pinned), share(pair, target)
    fill_late(source, 7)
    pinned.copy_(source, non_blocking=True)
    shared.remote.write(region).wait(PATIENCE_S)
    assert target.eq(7).all()


def test_cupy_arrays_follow_the_stream_of_cupy(pair):
    cupy = pytest.importorskip("cupy")
    source, target = cupy.zeros(LEN, "f4"), host()
    region, shared = pair.a.register(source), share(pair, target)
    source.fill(1), torch.cuda._sleep(1), torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
            torch.cuda._sleep(SLEEP_CYCLES)
        source.fill(7)
        shared.remote.write(region).wait(PATIENCE_S)
    assert target.eq(7).all()


def test_copies_and_reductions_within_a_gpu_go_into_the_stream(engine, stream):
    source, target, latch = gpu(), gpu(), spinlane.Latch()
    regions = engine.register(source), engine.register(target)
    latch.hold(stream)
    source.fill_(3)
    spinlane.copy(*regions), spinlane.reduce(*regions, "product", torch.float32)
    target.add_(1)
    engine.expect_signal(0, 0, release=latch)
    assert target.eq(10).all()
    latch.check()


def test_now_and_host_memory_wait_for_no_stream(pair, stream):
    source, target, latch = gpu(7), host(), spinlane.Latch()
    region, shared = pair.a.register(source), share(pair, target)
    plain, gate = pair.a.register(host(7)), spinlane.Trigger()
    stream.synchronize()
    pair.to_b.raise_signal(0, after=(gate, 1), release=latch)
    latch.hold(stream)
    following, waiting = shared.remote.write(region), pair.to_b.grant(region, "r")
    shared.remote.write(region, after=spinlane.NOW).wait(PATIENCE_S)
    assert target.eq(7).all()
    shared.remote.write(plain).wait(PATIENCE_S)
    assert pair.to_b.grant(region, "r", after=spinlane.NOW).ready()
    assert not following.done() and not waiting.ready()
    gate.bump()
    following.wait(PATIENCE_S)
    assert waiting.ready()
    latch.check()


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("holds_first", [False, True])
def test_an_operation_follows_the_stream_as_far_as_its_own_hold(
    pair, stream, holds_first, is_captured
):
    target, total, latch, graph = gpu(), gpu(), spinlane.Latch(10), torch.cuda.CUDAGraph()
    region, shared = pair.a.register(target), share(pair, host(7))

    def consume():
        latch.hold(torch.cuda.current_stream())
        total.add_(target)

    if is_captured:
        with torch.cuda.graph(graph):
            consume()
    steps = [lambda: shared.remote.read(region, release=latch)]
    steps.insert(0 if holds_first else 1, graph.replay if is_captured else consume)
    for _ in range(3):
        fill_late(target, 1)
        steps[0](), steps[1]()
    assert total.eq(21).all()
    latch.check()


def test_what_follows_a_hold_for_another_operation_waits_for_it(pair, stream):
    middle, target, latch = gpu(), host(), spinlane.Latch(10)
    region, shared, source = pair.a.register(middle), share(pair, target), pair.b.register(host(7))
    pair.to_b.receive(region, release=latch)
    latch.hold(stream)
    middle.add_(1)
    write = shared.remote.write(region, signal=0, message=b"done")
    pair.to_a.send(source)
    write.wait(PATIENCE_S)
    assert target.eq(8).all()


@pytest.mark.parametrize("expects_first", [False, True])
def test_a_grant_and_a_write_do_not_wait_for_a_hold_on_their_signal(pair, stream, expects_first):
    source, target, latch = gpu(), gpu(), spinlane.Latch(10)
    ours, theirs = pair.a.register(source), pair.b.register(target)
    fill_late(source, 7), target.fill_(1)
    latch.hold(stream)
    target.add_(1)
    grant = None if expects_first else pair.to_a.grant(theirs, "w")
    pair.b.expect_signal(0, 1, release=latch)
    grant = grant or pair.to_a.grant(theirs, "w")
    pair.to_b.remote(grant.descriptor).write(ours, signal=0).wait(PATIENCE_S)
    assert target.eq(8).all()
    latch.check()


def test_an_operation_during_a_capture_leaves_it_valid(pair):
    source, target, graph = gpu(7), host(), torch.cuda.CUDAGraph()
    region, shared = pair.a.register(source), share(pair, target)
    with torch.cuda.graph(graph):
        source.add_(1)
        shared.remote.write(region).wait(PATIENCE_S)
        assert pair.to_b.grant(region, "r").ready()
    graph.replay()
    assert target.eq(7).all() and source.eq(8).all()


def test_a_write_waits_for_an_event_of_another_stream(pair):
    source, target = torch.zeros(2, 1 << 20, device="cuda")
    shared, region, stream = share(pair, target), pair.a.register(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLEEP_CYCLES)
        source.fill_(7)
    shared.remote.write(region, after=spinlane.Event(stream)).wait()
    assert target.eq(7).all()


def test_each_replay_of_a_graph_releases_a_write(pair):
    source, target = torch.zeros(2, 1 << 16, device="cuda")
    shared, region = share(pair, target), pair.a.register(source)
    trigger, graph = spinlane.Trigger(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        source.add_(1)
        trigger.bump(torch.cuda.current_stream())
    for replay in (1, 2, 3):
        write = shared.remote.write(region, after=(trigger, replay))
        graph.replay()
        write.wait(PATIENCE_S)
        assert target.eq(replay).all()


def test_a_latch_holds_a_stream_until_the_bytes_are_there(pair):
    target, result = torch.zeros(2, 1 << 20, device="cuda")
    shared, region = share(pair, target), pair.a.register(torch.ones(1 << 20))
    latch, stream = spinlane.Latch(timeout=10), torch.cuda.Stream()
    torch.add(target, 1, out=result)
    torch.cuda.synchronize()
    pair.b.expect_signal(0, 1, release=latch)
    with torch.cuda.stream(stream):
        latch.hold(stream)
        torch.add(target, 1, out=result)
    assert not stream.query()
    shared.remote.write(region, signal=0).wait()
    stream.synchronize()
    latch.check()
    assert result.eq(2).all()
