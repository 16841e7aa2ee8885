"""The plugin between SGLang's own KV managers. It runs in SGLang's environment."""

import functools
import os
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import zmq
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager, KVTransferError
from sglang.srt.plugins import load_plugins
from sglang_ranks import (
    HEADS,
    LAYERS,
    PAGES,
    PATIENCE_S,
    Server,
    ask,
    kv_class,
    outcome,
    request,
    rooms,
    send,
    until,
)

import spinlane.sglang
from spinlane.mooncake import _launcher
from spinlane.sglang.grants import Lease

SOURCE, TARGET = [3, 4, 9, 1], [7, 8, 2, 12]


@pytest.fixture(scope="module", autouse=True)
def plugin():
    with mock.patch.dict(os.environ, SPINLANE_IDLE="sleep"):
        _launcher.activate()
        load_plugins()
        spinlane.sglang._prepare()
        yield


@pytest.fixture
def server(tmp_path):
    servers = []

    def start(*arguments, **settings):
        servers.append(Server(tmp_path, *arguments, **settings))
        return servers[-1]

    yield start
    for each in servers:
        each.close()


@pytest.fixture(params=["rdma", "tcp"])
def pair(request, server, monkeypatch):
    monkeypatch.setenv("MOONCAKE_PROTOCOL", request.param)
    prefill, decode = server("prefill"), server("decode")
    for tensor in prefill.ranks[0].kv:
        tensor.fill_(1)
    return prefill, decode


@pytest.fixture
def held_write(monkeypatch):
    """Holds prefill's next write up after its last look at the request, until `go` is set."""
    arrived, go, ended = threading.Event(), threading.Event(), threading.Event()
    write = Lease.write

    def held(lease, copies, timeout):
        monkeypatch.setattr(Lease, "write", write)
        planned, lease.end = lease._plan(copies), lambda: True
        lease._plan = lambda *_: planned
        arrived.set()
        assert go.wait(PATIENCE_S)
        try:
            write(lease, copies, timeout)
        finally:
            ended.set()

    monkeypatch.setattr(Lease, "write", held)
    yield arrived, go, ended
    go.set()


def cause(half):
    assert outcome(half) == KVPoll.Failed
    with pytest.raises(KVTransferError) as failure:
        half.failure_exception()
    return failure.value.failure_reason


def transfers(prefill, decode):
    halves = request(prefill, decode)
    ask(halves, TARGET)
    send(halves, SOURCE)
    return outcome(halves.receivers[0]) == KVPoll.Success


@functools.cache
def whole(name, layer, shape):
    """What all ranks together hold of one tensor."""
    seed = hash((name, layer)) % (1 << 31)
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 1


def shares(server, rank, kind):
    """Each of a rank's tensors, by page, with what it holds there at prefill."""
    tp_size = len(server.ranks) * len(rank.layers) // LAYERS
    for name, tensors in (("kv", rank.kv), ("state", rank.state)):
        for index, tensor in enumerate(tensors):
            part, layer = divmod(index, len(rank.layers))
            slices = 1 if kind == "mla" else min(tp_size, HEADS)
            shape = (len(tensor), tensor.shape[1] * slices, *tensor.shape[2:])
            everything = whole((name, part), rank.layers[layer], shape).to(tensor.dtype)
            share = everything.chunk(slices, 1)[rank.tp * slices // tp_size]
            yield name, tensor.view(PAGES, -1), share.reshape(PAGES, -1)


@pytest.mark.parametrize(
    ("kind", "at_prefill", "at_decode"),
    [
        ("mha", {}, {}),
        ("mha", {"tp": 2}, {"tp": 2}),
        ("mha", {"tp": 4}, {"tp": 2}),
        ("mha", {}, {"tp": 4}),
        ("mha", {"tp": 2, "pp": 2}, {}),
        ("mha", {"pp": 2}, {"pp": 2}),
        ("mla", {"tp": 2}, {}),
        ("mla", {"pp": 2}, {"tp": 2}),
        ("sliding", {}, {}),
        ("sliding", {"tp": 2}, {}),
        ("recurrent", {"pp": 2}, {}),
        ("recurrent", {"tp": 2}, {}),
        ("recurrent", {}, {"tp": 2}),
    ],
    ids=str,
)
def test_every_byte_lands_in_its_place(server, kind, at_prefill, at_decode):
    prefill, decode = server("prefill", kind, **at_prefill), server("decode", kind, **at_decode)
    for rank in prefill.ranks:
        for _, tensor, share in shares(prefill, rank, kind):
            tensor.copy_(share)
        for tensor in rank.aux:
            tensor[1] = 42
    states = {"sliding": ([5, 6], [10, 3]), "recurrent": ([5], [10])}.get(kind, (None, None))
    halves = request(prefill, decode)
    ask(halves, TARGET, states[1])
    send(halves, SOURCE, states[0])
    assert {outcome(half) for half in halves.receivers + halves.senders} == {KVPoll.Success}
    for rank in decode.ranks:
        for name, tensor, share in shares(decode, rank, kind):
            source, target = (SOURCE, TARGET) if name == "kv" else states
            expected = torch.zeros_like(tensor)
            expected[target] = share[source]
            assert torch.equal(tensor, expected)
        for tensor in rank.aux:
            assert (tensor[2] == 42).all() and not tensor[[0, 1, 3]].any()


@pytest.mark.parametrize("ending", ["abort", "timeout", "clear", "another rank's failure"])
def test_a_late_write_lands_nowhere_and_costs_only_its_request(pair, held_write, ending):
    (prefill, decode), (arrived, go, ended) = pair, held_write
    halves = request(prefill, decode)
    (receiver,), manager = halves.receivers, decode.ranks[0].manager
    ask(halves, TARGET)
    send(halves, SOURCE)
    assert arrived.wait(PATIENCE_S)
    if ending == "clear":
        receiver.clear()
    else:
        if ending == "abort":
            receiver.abort()
        if ending == "timeout":
            receiver.init_time -= manager.waiting_timeout
            assert receiver.poll() == KVPoll.Failed
        with pytest.raises(KVTransferError):
            receiver.failure_exception()
        until(lambda: manager.is_abort_release_safe(halves.room, 1))
    go.set()
    assert ended.wait(PATIENCE_S)
    assert not any(tensor.any() for tensor in decode.ranks[0].kv)
    assert outcome(halves.senders[0]) == KVPoll.Failed
    assert transfers(prefill, decode)


def test_a_request_that_has_succeeded_takes_no_more_writes(pair):
    prefill, decode = pair
    halves, manager = request(prefill, decode), prefill.ranks[0].manager
    ask(halves, TARGET)
    (session,) = (info.mooncake_session_id for info in manager.transfer_infos[halves.room].values())
    page = [[rank.kv[0].data_ptr()] for rank in (prefill.ranks[0], decode.ranks[0])]
    assert manager.engine.batch_transfer_sync(session, *page, [4]) == 0
    assert manager.engine.batch_transfer_sync(str(session), *page, [4]) == -1
    send(halves, SOURCE)
    assert outcome(halves.receivers[0]) == KVPoll.Success
    assert manager.engine.batch_transfer_sync(session, *page, [4]) == -1


def test_prefill_keeps_its_pages_while_a_write_reads_them(pair):
    class Write:
        def __init__(self):
            self.cancelled, self.ended = False, threading.Event()

        def cancel(self):
            self.cancelled = True

        def wait(self):
            assert self.ended.wait(PATIENCE_S)

    halves, write = request(*pair), Write()
    (sender,) = halves.senders
    ask(halves, TARGET)
    (info,) = sender.kv_mgr.transfer_infos[halves.room].values()
    info.mooncake_session_id.lease._writes.add(write)
    halves.receivers[0].abort()
    until(lambda: write.cancelled)
    assert sender.poll() == KVPoll.WaitingForInput
    clearing = threading.Thread(target=sender.clear)
    clearing.start()
    clearing.join(0.2)
    assert clearing.is_alive()
    write.ended.set()
    clearing.join()
    assert sender.poll() == KVPoll.Failed


def test_a_decode_that_takes_no_writes_holds_up_no_other(pair, server, monkeypatch):
    (prefill, slow), go, write = pair, threading.Event(), Lease.write
    stuck = [request(prefill, slow) for _ in range(16)]
    (peer,) = prefill.ranks[0].manager.engine.engine.peers()

    def held(lease, *arguments):
        assert lease.peer != peer or go.wait(2 * PATIENCE_S)
        write(lease, *arguments)

    monkeypatch.setattr(Lease, "write", held)
    for halves in stuck:
        ask(halves, TARGET)
        send(halves, SOURCE)
    healthy = server("decode")
    assert all(transfers(prefill, healthy) for _ in range(4))
    go.set()
    assert {outcome(halves.receivers[0]) for halves in stuck} == {KVPoll.Success}


def test_a_page_beyond_decodes_cache_is_not_written(pair):
    halves = request(*pair)
    ask(halves, [PAGES] * 4)
    send(halves, SOURCE)
    assert "Failed to send" in cause(halves.receivers[0])
    assert not any(tensor.any() for tensor in pair[1].ranks[0].kv)
    assert transfers(*pair)


def lone_receiver(prefill, decode, room):
    manager, address = decode.ranks[0].manager, f"127.0.0.1:{prefill.port}"
    receiver = kv_class("receiver")(manager, address, room)
    assert manager.try_ensure_parallel_info(address)
    receiver.init(0)
    until(lambda: receiver.poll() != KVPoll.Bootstrapping)
    receiver.send_metadata(np.array(TARGET, np.int32), 2)
    return receiver


def remembers(prefill, room):
    tables = [
        table
        for rank in prefill.ranks
        for name in (
            "request_status",
            "transfer_infos",
            "req_to_decode_prefix_len",
            "failure_records",
        )
        for table in (getattr(rank.manager, name), rank.manager.engine.leases._rooms)
    ]
    return any(room in table for table in tables)


@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_a_prefill_half_that_never_comes_fails_decodes_and_leaves_nothing(
    server, monkeypatch, ranks
):
    monkeypatch.setattr("spinlane.sglang.backend._PAIRING_SECONDS", 0.2)
    prefill, decode, room = server("prefill", **ranks), server("decode"), next(rooms)
    assert "prefill half did not come within 0.2 s" in cause(lone_receiver(prefill, decode, room))
    until(lambda: all(room in rank.manager.pairing._ended for rank in prefill.ranks))
    until(lambda: not remembers(prefill, room))
    assert "did not come" in cause(kv_class("sender")(prefill.ranks[0].manager, "", room))
    assert transfers(prefill, decode)


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_prefill_half_that_has_ended_fails_decodes_at_once(pair, is_cleared):
    room = next(rooms)
    sender = kv_class("sender")(pair[0].ranks[0].manager, "", room)
    sender.abort()
    if is_cleared:
        sender.clear()
    assert outcome(lone_receiver(*pair, room)) == KVPoll.Failed
    sender.clear()
    until(lambda: not remembers(pair[0], room))


def test_a_prefill_half_that_another_rank_has_failed_tells_decode(pair):
    halves = request(*pair)
    ask(halves, TARGET)
    halves.senders[0].clear()
    assert "prefill half has ended" in cause(halves.receivers[0])


def test_a_recomputed_request_may_wait_in_decodes_queue(pair, monkeypatch):
    monkeypatch.setattr(CommonKVManager, "submit_prefill_recompute", lambda *_: None)
    pairing, room = pair[0].ranks[0].manager.pairing, next(rooms)
    receiver = lone_receiver(*pair, room)
    first = until(lambda: pairing._deadlines.get(room))
    receiver.kv_mgr.submit_prefill_recompute(receiver, {})
    until(lambda: pairing._deadlines[room] > first + 200)


def test_a_lost_decode_frees_prefills_pages(pair):
    halves = request(*pair)
    ask(halves, TARGET)
    pair[1].close()
    assert "is lost" in cause(halves.senders[0])


def test_a_lost_prefill_fails_its_requests_and_may_come_back_different(pair, server):
    prefill, decode = pair
    halves = request(prefill, decode)
    ask(halves, TARGET)
    prefill.close()
    assert "is lost" in cause(halves.receivers[0])
    assert transfers(server("prefill", tp=2, port=prefill.port), decode)


def test_both_ends_sleep_and_wake(pair):
    assert transfers(*pair)
    for side in pair:
        side.ranks[0].manager.deregister_buffer_to_engine()
        assert not side.ranks[0].manager.engine.memory.regions
        side.ranks[0].manager.register_buffer_to_engine()
    pair[1].ranks[0].kv[0].zero_()
    assert transfers(*pair)
    assert pair[1].ranks[0].kv[0].any()


def test_decode_may_allocate_only_once_prefill_is_complete(server):
    policy = {"disaggregation_decode_allocation_policy": "prefill_complete"}
    prefill, decode = server("prefill", **policy), server("decode", **policy)
    halves = request(prefill, decode, is_complete=True)
    ask(halves, TARGET)
    send(halves, SOURCE)
    assert outcome(halves.receivers[0]) == KVPoll.Success


@pytest.mark.parametrize(
    ("at_prefill", "difference"),
    [
        ({"dtype": "bfloat16"}, "--dtype is torch.bfloat16 at prefill and torch.float32 at decode"),
        ({"config": {"vocab_size": 192}}, "vocab_size is 192 at prefill and 96 at decode"),
        ({"page_size": 4}, "page_size=4"),
        ({"tp": 3}, "TP is 3 at prefill and 2 at decode"),
    ],
    ids=str,
)
def test_a_server_that_does_not_fit_is_refused(server, at_prefill, difference):
    decode = server("decode", tp=2)
    for receiver in request(server("prefill", **at_prefill), decode).receivers:
        assert difference in cause(receiver)
    assert transfers(server("prefill"), decode)


def test_the_staging_buffer_is_refused(monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGG_STAGING_BUFFER", "1")
    with pytest.raises(SystemExit, match="Unset it"):
        spinlane.sglang._prepare()


def test_a_release_that_lacks_a_hook_is_refused(monkeypatch):
    monkeypatch.delattr(CommonKVManager, "is_abort_release_safe")
    monkeypatch.delattr(spinlane.sglang, "backend")
    monkeypatch.delitem(sys.modules, "spinlane.sglang.backend")
    with pytest.raises(SystemExit, match="has no is_abort_release_safe"):
        spinlane.sglang._prepare()


def test_another_secret_is_refused(server, monkeypatch):
    monkeypatch.setenv("SPINLANE_SECRET", "ours")
    prefill = server("prefill")
    assert transfers(prefill, server("decode"))
    monkeypatch.setenv("SPINLANE_SECRET", "theirs")
    assert "secret" in cause(request(prefill, server("decode")).receivers[0])


def test_sglangs_own_messages_are_not_heard(pair):
    prefill, decode = pair
    halves = request(prefill, decode)
    ask(halves, TARGET)
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.connect(f"tcp://127.0.0.1:{decode.ranks[0].manager.rank_port}")
        stranger.send_multipart([b"%d" % halves.room, b"%d" % KVPoll.Failed, b"0"])
        stranger.close(linger=500)
    send(halves, SOURCE)
    assert outcome(halves.receivers[0]) == KVPoll.Success


def test_ranks_that_the_bootstrap_server_has_swapped_are_refused(server):
    prefill, decode = server("prefill", tp=2), server("decode", tp=2)
    ranks = prefill.bootstrap.prefill_port_table[0][0]
    ranks[0], ranks[1] = ranks[1], ranks[0]
    assert "TP 1 of 2 at prefill" in cause(request(prefill, decode).receivers[0])
