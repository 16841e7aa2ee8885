"""The drop-in beyond the servers' calls: its other methods, memory, settings and time."""

import ctypes
import json
import logging
import mmap
import os
import re
import resource
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from conftest import PATIENCE_S, eventually, python
from test_mooncake import Side, other, protocol  # noqa: F401

import spinlane
from spinlane.mooncake import TransferEngine, TransferNotify, TransferOpcode, _settings

# ruff: noqa: F811
SIZE = 1 << 16


def randomised(side):
    side.memory[:] = np.random.default_rng(1).integers(1, 256, side.memory.size)
    return side


def status(engine, batch):
    return eventually(lambda: engine.transfer_check_status(batch))


@pytest.fixture(autouse=True)
def nothing_has_been_warned_of(monkeypatch):
    monkeypatch.setattr(_settings, "_warned", set())


def test_every_public_name_of_mooncake_is_there():
    names = "import mooncake.engine as e; print(*dir(e.TransferEngine))"
    theirs = {name for name in python("-c", names).stdout.split() if not name.startswith("_")}
    assert len(theirs) == 31 and theirs <= set(dir(TransferEngine))
    for call in TransferEngine().get_engine, TransferEngine().get_engine_ptr:
        with pytest.raises(NotImplementedError, match="no Mooncake C"):
            call()


def test_more_asynchronous_calls_than_a_port_has_room_for(protocol):
    a, b = randomised(Side(protocol, 0)).registered(), Side(protocol, 0)
    offsets = range(0, SIZE, 16)
    assert b.engine.batch_register_memory([b.at + at for at in offsets], [16] * len(offsets)) == 0
    batches = [a.engine.transfer_submit_write(b.name, a.at + at, b.at + at, 16) for at in offsets]
    assert all(0 < batch < 1 << 63 for batch in batches)
    assert a.engine.get_batch_transfer_status(batches) == 0
    assert np.array_equal(a.memory, b.memory)
    assert a.engine.transfer_check_status(batches[0]) == -1


def test_an_asynchronous_call_needs_no_polling_and_fails_alone(protocol, caplog):
    a, b = Side(protocol, 0).registered(), Side(protocol, 1).registered()
    good = a.engine.batch_transfer_async_read(b.name, [a.at], [b.at], [SIZE])
    bad = a.engine.batch_transfer_async_write(b.name, [a.at], [b.at + 1], [SIZE])
    eventually(a.memory.all)
    assert a.engine.get_batch_transfer_status([bad, good]) == -1
    assert "that the peer has registered" in caplog.text
    assert a.engine.batch_transfer_async_read(b.name, [a.at], [b.at], []) == 0


def test_a_frozen_peer_holds_up_no_asynchronous_call_for_another(protocol, other):
    a, healthy = Side(protocol, 1).registered(), Side(protocol, 0).registered()
    assert a.engine.transfer_sync_read(other.name, a.at, other.at, 1) == 0
    other.freeze()
    read = a.engine.batch_transfer_async_read
    stuck = [read(other.name, [a.at], [other.at], [SIZE]) for _ in range(1500)]
    assert status(a.engine, read(healthy.name, [a.at], [healthy.at], [SIZE])) == 1
    assert a.engine.transfer_check_status(stuck[0]) == 0
    assert a.engine.unregister_memory(a.at) == 0
    a.memory[:] = 7
    assert {status(a.engine, batch) for batch in stuck} == {-1}
    other.wake()
    assert a.engine.send_probe(other.name) == 0
    assert (a.memory == 7).all()


def test_unregistering_ends_a_call_that_is_still_connecting(other):
    a = Side("tcp", 1).registered()
    other.freeze()
    with ThreadPoolExecutor() as threads:
        read = threads.submit(a.engine.transfer_sync_read, other.name, a.at, other.at, SIZE)
        assert not wait([read], 0.5).done
        assert a.engine.unregister_memory(a.at) == 0
        other.wake()
        assert read.result(PATIENCE_S) == -1
    assert a.memory.all()


@pytest.mark.parametrize("protocol", ["tcp"])
def test_a_call_has_its_timeout_and_a_second_for_each_gb(other, monkeypatch):
    """Nor does the engine give up on the peer, or on a first handshake, before that is over."""
    for setting in ("SPINLANE_PEER_TIMEOUT", "SPINLANE_DEADLINE"):
        monkeypatch.delenv(setting)
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "0")
    assert _settings.time_settings()["peer_timeout"] == "125s"
    a = Side("tcp", 1).registered()
    monkeypatch.setenv("SPINLANE_HANDSHAKE_TIMEOUT", "1s")
    stranger = Side("tcp", 1).registered()
    assert a.engine.transfer_sync_read(other.name, a.at, other.at, 1) == 0
    other.freeze()

    def of_65_gb(side):
        return (np.full(1_000_000, value) for value in (side.at, other.at, SIZE))

    large = a.engine.batch_transfer_async_read(other.name, *of_65_gb(a))
    small = a.engine.transfer_submit_write(other.name, a.at, other.at, 1)
    with ThreadPoolExecutor() as threads:
        read = stranger.engine.batch_transfer_sync_read
        first = threads.submit(read, other.name, *of_65_gb(stranger))
        assert status(a.engine, small) == -2
        assert a.engine.transfer_check_status(large) == 0 and not first.done()
        assert stranger.engine.unregister_memory(stranger.at) == 0


def test_notifications_follow_their_bytes(protocol):
    a, b = Side(protocol, 1).registered(), Side(protocol, 0).registered()
    sent = [TransferNotify(), TransferNotify("clé", "x" * 5000), TransferNotify("a", "b\0c")]
    write = b.name, a.at, b.at, SIZE, TransferOpcode.Write
    assert a.engine.transfer_sync(*write, sent[0]) == 0
    assert a.engine.transfer_sync(*write, notify=sent[1]) == 0
    assert (
        a.engine.batch_transfer_sync(b.name, [a.at], [b.at], [1], TransferOpcode.Read, sent[2]) == 0
    )
    assert a.engine.transfer_sync(b.name, a.at, b.at + 1, SIZE, TransferOpcode.Write, sent[0]) == -1
    assert a.engine.transfer_sync(*write, TransferNotify("", "x" * (1 << 20))) == -1
    assert b.engine.get_notifies() == sent and b.memory.all()
    assert b.engine.get_notifies() == a.engine.get_notifies() == []


@pytest.mark.parametrize("length", [100, 5 << 20])
def test_managed_buffers(protocol, length):
    a, b, data = Side(protocol, 0), Side(protocol, 0), os.urandom(length)
    assert a.engine.get_first_buffer_address(b.name) == 0
    ours, theirs = (side.engine.allocate_managed_buffer(length) for side in (a, b))
    assert a.engine.get_first_buffer_address(b.registered().name) == theirs
    assert a.engine.write_bytes_to_buffer(ours, data, length + 1) == -1
    assert a.engine.write_bytes_to_buffer(ours, data + b"more", length) == 0
    assert a.engine.transfer_sync_write(b.name, ours, theirs, length) == 0
    assert b.engine.read_bytes_from_buffer(theirs, length) == data
    assert b.engine.free_managed_buffer(b.at, SIZE) == -1
    assert [b.engine.free_managed_buffer(theirs, length) for _ in range(2)] == [0, -1]
    assert a.engine.transfer_sync_write(b.name, ours, theirs, length) == -1
    assert a.engine.allocate_managed_buffer(1 << 59) == 0
    assert a.engine.write_bytes_to_buffer(8, data, 1) == -1
    with pytest.raises(spinlane.InputError, match="nothing is mapped"):
        a.engine.read_bytes_from_buffer(8, 1)


def test_a_piece_spans_neighbours_at_both_ends_but_no_gap(protocol):
    a, b = randomised(Side(protocol, 0)), Side(protocol, 0)
    for side, step in (a, 1024), (b, 256):
        addresses = range(side.at, side.at + SIZE, step)
        assert side.engine.batch_register_memory(addresses, [step] * len(addresses)) == 0
    assert a.engine.transfer_sync_write(b.name, a.at + 5, b.at + 100, SIZE - 100) == 0
    assert np.array_equal(a.memory[5:-95], b.memory[100:]) and not b.memory[:100].any()
    assert a.engine.transfer_sync_read(b.name, a.at, b.at, SIZE) == 0
    assert np.array_equal(a.memory, b.memory)
    b.memory[:] = 0
    assert a.engine.unregister_memory(a.at + 1024) == 0
    assert a.engine.transfer_sync_write(b.name, a.at, b.at, 4096) == -1
    assert b.engine.unregister_memory(b.at + 1024) == 0
    assert Side(protocol, 1).engine.transfer_sync_write(b.name, a.at, b.at, 4096) == -1
    assert not b.memory.any()


@pytest.mark.parametrize("page", [0, 48, 64])
def test_random_pieces_in_random_registrations(page):
    """With a `page`, they are equally long, as a cache's are."""
    a, b, random = Side("tcp", 0), Side("tcp", 0), np.random.default_rng(page)
    for seams in [0, 3, 3, 40, 40, 300]:
        edges = {}
        for side in a, b:
            inner = random.choice(SIZE // 64, seams) * 64 + random.integers(0, 2)
            edges[side] = np.unique([0, SIZE, *inner])
            starts = side.at + edges[side][:-1]
            assert side.engine.batch_register_memory(starts, np.diff(edges[side])) == 0
        step = page or 512
        near, far = (random.permutation(SIZE // step)[:100] * step for _ in range(2))
        lengths = np.full(100, page) if page else random.integers(0, 5, 100) * 127
        lists = [(a.at + near).tolist(), list(b.at + far), lengths.tolist()]
        for opcode, source, target in (1, (a, near), (b, far)), (0, (b, far), (a, near)):
            randomised(source[0])
            target[0].memory[:], expected = 0, np.zeros(SIZE, np.uint8)
            for start, to, length in zip(source[1], target[1], lengths, strict=True):
                expected[to : to + length] = source[0].memory[start : start + length]
            assert a.engine.batch_transfer_sync(b.name, *lists, TransferOpcode(opcode)) == 0
            assert np.array_equal(target[0].memory, expected)
        for side in a, b:
            assert side.engine.batch_unregister_memory(side.at + edges[side][:-1]) == 0


def test_local_memory_needs_no_registration(protocol):
    a, b = randomised(Side(protocol, 0)), Side(protocol, 0).registered()
    assert a.engine.register_memory(a.at, 1024) == 0
    offsets = np.arange(0, SIZE, 512, np.uint64)
    pieces = b.name, a.at + offsets[::-1], b.at + offsets, np.full(len(offsets), 512)
    assert a.engine.batch_transfer_sync_write(*pieces) == 0
    assert np.array_equal(a.memory.reshape(-1, 512)[::-1], b.memory.reshape(-1, 512))
    original, a.memory[:] = a.memory.copy(), 0
    assert status(a.engine, a.engine.batch_transfer_async_read(*pieces)) == 1
    assert np.array_equal(a.memory, original)
    assert a.engine.batch_transfer_sync_write(b.name, [a.at + 2048, 8], [b.at] * 2, [1, 1]) == -1
    assert b.engine.transfer_sync_read(a.name, b.at, a.at + 2048, 1) == -1


def test_a_read_only_file_is_a_source_and_no_destination(protocol, tmp_path, caplog):
    a, b = Side(protocol, 0).registered(), Side(protocol, 0).registered()
    (path := tmp_path / "weights").write_bytes(data := os.urandom(SIZE))
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    at = mapped.ctypes.data
    for is_registered in False, True:
        assert not is_registered or a.engine.register_memory(at, SIZE) == 0
        b.memory[:] = 0
        assert a.engine.transfer_sync_write(b.name, at, b.at, SIZE) == 0
        assert bytes(b.memory) == data
        assert a.engine.transfer_sync_read(b.name, at, b.at, SIZE) == -1
    b.memory[:] = 0
    assert b.engine.transfer_sync_read(a.name, b.at, at, SIZE) == 0
    assert b.engine.batch_transfer_sync_write(a.name, [b.at] * 2, [a.at, at], [99, 99]) == -1
    assert "is read-only" in caplog.text
    assert bytes(b.memory) == data and not a.memory.any()
    assert a.engine.unregister_memory(at) == 0


def test_a_lookup_grants_nothing_that_lies_between_its_pieces(monkeypatch):
    monkeypatch.setenv("SPINLANE_MAX_GRANTS", "2")
    a, b = Side("tcp", 1).registered(), Side("tcp", 0)
    assert b.engine.batch_register_memory(range(b.at, b.at + 9), [1] * 9) == 0
    assert a.engine.batch_transfer_sync_write(b.name, [a.at] * 2, [b.at, b.at + 8], [1, 1]) == 0


def test_registering_reads_no_list_of_mappings_for_each_buffer():
    def bytes_read():
        with open("/proc/thread-self/io") as io:
            return int(io.readline().split()[1])

    a, mappings = Side("tcp", 0), [mmap.mmap(-1, 4096) for _ in range(2000)]
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(it)) for it in mappings]
    with open("/proc/self/maps") as maps:
        listed = len(maps.read())
    before = bytes_read()
    assert a.engine.batch_register_memory(addresses, [4096] * 2000) == 0
    assert bytes_read() - before < 2 * listed
    assert a.engine.batch_unregister_memory(addresses) == 0


def test_our_own_choice_of_nics_wins_over_mooncakes_variables(monkeypatch):
    from spinlane.mooncake._settings import nic_settings

    monkeypatch.setenv("MC_IB_PORT", "200")
    assert nic_settings("") == {"forbid": "verbs"}
    monkeypatch.setenv("SPINLANE_NIC", "shm")
    assert nic_settings("") == {"verbs.relaxed_ordering": True}


@pytest.mark.parametrize(
    ("host", "word", "devices", "variables", "transport", "warning"),
    [
        ("127.0.0.1:12345", "efa", "auto-discovery", {}, "shm", ""),
        ("localhost", "RDMA", "absent_0, absent_1", {}, "shm", "skipping the NIC absent_1"),
        ("127.0.0.1", "rdma", "absent_0", {}, "shm", "falling back to TCP for peers on other"),
        ("127.0.0.1", "rdma", None, {"SPINLANE_FORBID": "shm"}, "tcp", "TCP: neither RDMA nor"),
        ("127.0.0.1", "nvlink", "", {"MC_FORCE_TCP": "0"}, "shm", "has no protocol 'nvlink'"),
        ("127.0.0.1", "rdma", "absent_0", {"MC_FORCE_TCP": "true"}, "tcp", ""),
        ("127.0.0.1", "tcp", "", {"MC_TRANSFER_TIMEOUT": "soon"}, "tcp", "=soon is ignored"),
        ("127.0.0.1", "tcp", "", {"MC_TRANSFER_TIMEOUT": "60s", "MC_MTU": "9000"}, "tcp", ""),
        ("127.0.0.1", "tcp", "", {"MC_MIN_RPC_PORT": "20000"}, "tcp", "20000 is above 17000"),
    ],
)
def test_spellings(host, word, devices, variables, transport, warning, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    a, b = TransferEngine(), TransferEngine()
    assert [engine.initialize(host, "P2PHANDSHAKE", word, devices) for engine in (a, b)] == [0, 0]
    source, target = np.ones(8, np.uint8), b.allocate_managed_buffer(8)
    name = f"{host.partition(':')[0]}:{b.get_rpc_port()}"
    assert a.transfer_sync_write(name, source.ctypes.data, target, 8) == 0
    assert b.read_bytes_from_buffer(target, 8) == bytes(source)
    eventually(lambda: f"use transport {transport}" in caplog.text and warning in caplog.text)
    assert 15000 <= b.get_rpc_port() <= 17000


def test_a_variable_with_no_effect_is_named_once_and_never_shown(monkeypatch, caplog):
    monkeypatch.setenv("MC_REDIS_PASSWORD", "hunter2")
    monkeypatch.setenv("MC_IB_TC", "106")
    Side("tcp", 0), Side("tcp", 0)
    assert re.findall(r"MC_\w+|hunter2", caplog.text) == ["MC_REDIS_PASSWORD"]


def test_the_topology_needs_no_initialized_engine():
    places = json.loads(TransferEngine().get_local_topology("absent_0"))
    assert places["cpu:0"] == [[], []]


def test_the_limit_on_open_files_is_raised():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1000), hard))
    Side("tcp", 0)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_both_sides_log_a_limit_on_peers(monkeypatch, caplog):
    a = Side("tcp", 0)
    monkeypatch.setenv("SPINLANE_MAX_PEERS", "1")
    full = Side("tcp", 0)
    assert a.engine.send_probe(full.name) == -102
    assert "raise max_peers there" in caplog.text
    eventually(lambda: "has 1 peers already" in caplog.text)


def test_metrics_are_served_and_logged(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("SPINLANE_METRICS", "127.15.0.2:21000-21001")
    monkeypatch.setenv("MC_TE_METRIC", "1")
    monkeypatch.setenv("MC_TE_METRIC_INTERVAL_SECONDS", "1")
    b, a, _ = (Side("tcp", fill).registered() for fill in range(3))
    assert "each engine needs a port of its own" in caplog.text
    assert a.engine.transfer_sync_write(b.name, a.at, b.at, SIZE) == 0
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open("http://127.15.0.2:21001/metrics") as response:
        assert re.search(rf'transfer_bytes_total.*"packed"}} {SIZE}\n', response.read().decode())
    eventually(lambda: "throughput over the last 1 s: 0.07 MB/s" in caplog.text)
    monkeypatch.setenv("SPINLANE_METRICS", "soon")
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1


@pytest.fixture
def store(monkeypatch):
    """What Mooncake's HTTP metadata server does."""
    values = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self, body):
            self.send_response(404 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

        def do_GET(self):
            self.answer(values.get(self.path))

        def do_PUT(self):
            values[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(b"")

        def do_DELETE(self):
            self.answer(values.pop(self.path, None))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.values, server.url = values, f"127.0.0.1:{server.server_port}/metadata"
        yield server
        server.shutdown()


def named(name, store):
    engine = TransferEngine()
    return engine if engine.initialize_ext(name, store.url, "tcp", "", "http") == 0 else None


def test_peers_are_found_through_a_metadata_server(store, caplog):
    a = named("prefill:1", store)
    assert a.send_probe("decode:1") == -102
    assert "knows no engine called 'decode:1'" in caplog.text
    for _ in range(2):
        b = named("decode:1", store)
        assert not named("decode:1", store)
        target = b.allocate_managed_buffer(8)
        eventually(lambda: a.send_probe("decode:1") == 0)
        assert a.get_first_buffer_address("decode:1") == target
        assert b.get_first_buffer_address("decode:1") == target
        del b
        assert len(store.values) == 1


def test_a_name_that_was_left_behind_reaches_no_other_engine(store, caplog):
    a, b = named("a", store), named("b", store)
    key = next(key for key in store.values if key.endswith("%2Fb"))
    store.values[key.removesuffix("b") + "crashed"] = store.values[key]
    assert a.send_probe("crashed") == -102
    assert "has gone, and another is there" in caplog.text
    restarted = named("crashed", store)
    assert restarted and a.send_probe("crashed") == b.send_probe("crashed") == 0


def test_a_stream_call_raises_where_it_cannot_start():
    a = Side("tcp", 0).registered()
    with pytest.raises(RuntimeError, match="differ in length"):
        a.engine.batch_transfer_write_on_cuda(a.name, [a.at], [], [])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_stream_calls_keep_their_place_in_the_stream(protocol, device):
    """Pinned memory over TCP holds the stream. The others wait on the host."""
    import torch

    a, b, stream = Side(protocol, 0), Side(protocol, 0).registered(), torch.cuda.Stream()
    ours = torch.zeros(SIZE, dtype=torch.uint8, device=device, pin_memory=device == "cpu")
    sevens, nines, seen = (
        torch.full([SIZE], n, dtype=torch.uint8, device="cuda") for n in (7, 9, 0)
    )
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    assert a.engine.register_memory(ours.data_ptr(), SIZE) == 0
    call = b.name, ours.data_ptr(), b.at, SIZE, stream.cuda_stream
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        ours.copy_(sevens, non_blocking=True)
        a.engine.transfer_write_on_cuda(*call)
        ours.copy_(nines, non_blocking=True)
        a.engine.transfer_read_on_cuda(*call)
        seen.copy_(ours, non_blocking=True)
    stream.synchronize()
    assert (b.memory == 7).all() and (seen.cpu() == 7).all()
    assert a.engine.unregister_memory(ours.data_ptr()) == 0
