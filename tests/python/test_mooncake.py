import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE_S, ROOT, eventually, python, run

import spinlane
from spinlane.mooncake import TransferEngine, _settings

PROGRAM = Path(__file__).with_name("mooncake_program.py")
HOSTS = Path(__file__).with_name("mooncake_hosts_program.py")


def isolated(*command):
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("no network namespace can be made")
    return run(*unshare, *command)


class Side:
    """An engine with some memory, none of it registered."""

    def __init__(self, protocol, fill, size=1 << 16):
        self.engine, self.memory = TransferEngine(), np.full(size, fill, np.uint8)
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "") == 0
        self.name, self.at = f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.ctypes.data

    def registered(self):
        assert self.engine.register_memory(self.at, self.memory.size) == 0
        return self


@pytest.fixture(params=["tcp", "rdma"])
def protocol(request):
    return request.param


def test_the_program_passes_through_the_launcher():
    done = python("-m", "spinlane.mooncake", PROGRAM)
    assert done.stdout == "passed on spinlane.mooncake\n"
    assert done.stderr.count("standing in for Mooncake") == 2
    assert "use transport tcp, path packed" in done.stderr


def test_the_program_passes_on_mooncake_itself():
    """Mooncake listens on every interface."""
    done = isolated("sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, PROGRAM)
    assert done.stdout.endswith("passed on mooncake.engine\n")


@pytest.mark.parametrize("case", re.findall(r"^def (\w+)\(\):", HOSTS.read_text(), re.MULTILINE))
def test_between_hosts(case):
    nics = [ROOT / "tests/emulated-nic/run"] if case.startswith("verbs") else []
    isolated(*nics, sys.executable, HOSTS, case)


def test_the_launcher_runs_modules_and_commands(tmp_path):
    program = "import sys, mooncake.engine as e; print(e.TransferEngine.__module__, sys.argv[1:])"
    for name in ("server.py", "bin/serve"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#!{sys.executable}\n{program}")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    for target in (["-m", "server"], ["serve"]):
        done = python("-m", "spinlane.mooncake", *target, "-h", cwd=tmp_path, env=environment)
        assert done.stdout == "spinlane.mooncake ['-h']\n"


def test_a_batch_spans_more_regions_than_a_port_has_room_for(protocol, caplog):
    caplog.set_level(logging.INFO)
    a, b = Side(protocol, 0).registered(), Side(protocol, 0)
    a.memory[:] = np.random.default_rng(1).integers(0, 256, 1 << 16)
    offsets, lengths = np.arange(0, 1 << 16, 32, np.uint64), np.full(2048, 32, np.uint64)
    assert b.engine.batch_register_memory(b.at + offsets, lengths) == 0
    pieces = (b.name, a.at + offsets, b.at + offsets[::-1], lengths)
    assert a.engine.batch_transfer_sync_write_arrays(*pieces) == 0
    assert np.array_equal(a.memory.reshape(-1, 32), b.memory.reshape(-1, 32)[::-1])
    a.memory[:] = 0
    assert a.engine.batch_transfer_sync_read_arrays(*pieces) == 0
    assert np.array_equal(a.memory.reshape(-1, 32), b.memory.reshape(-1, 32)[::-1])
    assert f"use transport {'tcp' if protocol == 'tcp' else 'shm'}" in caplog.text


def test_a_bad_piece_starts_nothing(caplog):
    a, b = Side("tcp", 1).registered(), Side("tcp", 0).registered()
    write = a.engine.batch_transfer_sync_write
    assert write(b.name, [a.at, a.at], [b.at, b.at + (1 << 16) - 1], [2, 2]) == -1
    assert "that the peer has registered" in caplog.text
    assert write(b.name, [a.at, a.at - 1], [b.at, b.at], [2, 2]) == -1
    assert "that this engine has registered" in caplog.text
    assert write(b.name, [a.at], [b.at + 1], [(1 << 64) - 1]) == -1
    assert write(b.name, [a.at], [-1], [1]) == -1
    assert write("nonsense", [a.at], [b.at], [1]) == -1
    with pytest.raises(TypeError):
        write(b.name, [a.at], [b.at], [1.0])
    assert not b.memory.any()
    assert a.engine.register_memory(0, 4096) == -1


def test_each_registration_is_seen_at_once(protocol):
    a, b = Side(protocol, 1).registered(), Side(protocol, 0)
    for length in range(1, 100):
        assert b.engine.register_memory(b.at, length) == 0
        assert a.engine.transfer_sync_write(b.name, a.at, b.at, length + 1) == -1
        assert a.engine.transfer_sync_write(b.name, a.at, b.at, length) == 0
        assert b.engine.unregister_memory(b.at) == 0
        assert a.engine.transfer_sync_write(b.name, a.at, b.at + length - 1, 1) == -1
        assert b.memory.sum() == length


def test_nothing_lands_after_unregistering_in_mid_transfer(protocol):
    size = 1 << 23
    a, b = Side(protocol, 1, size).registered(), Side(protocol, 0, size)

    def write_until_refused():
        while a.engine.transfer_sync_write(b.name, a.at, b.at, size) == 0:
            pass

    for _ in range(5):
        b.registered()
        writers = [threading.Thread(target=write_until_refused) for _ in range(2)]
        for writer in writers:
            writer.start()
        while not b.memory[0] and writers[0].is_alive():
            time.sleep(0.0001)
        assert b.memory[0] == 1
        assert b.engine.unregister_memory(b.at) == 0
        b.memory[:] = 0
        for writer in writers:
            writer.join()
        assert not b.memory.any()


def test_a_restarted_peer_is_connected_again(monkeypatch):
    a = Side("tcp", 1).registered()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("SPINLANE_LISTEN", name)
    for _ in range(2):
        b = Side("tcp", 0).registered()
        assert b.name == name
        assert a.engine.transfer_sync_write(name, a.at, b.at, 1 << 16) == 0
        assert b.memory.all()
        del b
        assert a.engine.send_probe(name) == -102


PEER = """
import ctypes, sys, spinlane.mooncake
engine, memory = spinlane.mooncake.TransferEngine(), ctypes.create_string_buffer(1 << 16)
engine.initialize("127.0.0.1", "P2PHANDSHAKE", sys.argv[1], "")
engine.register_memory(at := ctypes.addressof(memory), 1 << 16)
print(engine.get_rpc_port(), at, flush=True)
for line in sys.stdin:
    name, *addresses = line.split()
    pieces = [at] * len(addresses), list(map(int, addresses)), [1] * len(addresses)
    print(engine.batch_transfer_sync_read(name, *pieces), flush=True)
"""


class Other:
    """A drop-in in another process, with registered memory."""

    def __init__(self, process):
        self.process = process
        port, self.at = map(int, process.stdout.readline().split())
        self.name = f"127.0.0.1:{port}"

    def read(self, name, addresses):
        print(name, *addresses, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def wake(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def other(protocol, monkeypatch):
    """No timeout ends a wait for it, so a call that waits for it while it is frozen hangs."""
    for setting in ("SPINLANE_PEER_TIMEOUT", "SPINLANE_DEADLINE"):
        monkeypatch.setenv(setting, "1h")
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "3600")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PEER, protocol], **pipes) as process:
        yield Other(process)
        process.kill()


def test_a_frozen_peer_times_only_its_own_calls_out(protocol, other, monkeypatch, caplog):
    monkeypatch.setattr(_settings, "timeout", lambda: 3)
    a = Side(protocol, 1).registered()
    assert a.engine.transfer_sync_write(other.name, a.at, other.at, 1 << 16) == 0
    other.freeze()
    assert a.engine.transfer_sync_write(other.name, a.at, other.at, 1 << 16) == -1
    assert "in vain for the transfer" in caplog.text
    assert a.engine.send_probe(other.name) == -102
    other.wake()
    assert a.engine.send_probe(other.name) == 0


def test_a_frozen_peer_holds_up_no_call_that_is_not_for_it(protocol, other):
    a, healthy = Side(protocol, 1), Side(protocol, 0).registered()
    addresses = range(a.at, a.at + 4000)
    assert a.engine.batch_register_memory(addresses, [1] * 4000) == 0
    assert other.read(a.name, addresses) == 0
    other.freeze()
    assert a.engine.batch_unregister_memory(addresses) == 0
    assert a.engine.batch_register_memory(addresses, [1] * 4000) == 0
    assert a.engine.batch_unregister_memory(addresses) == 0
    a.registered()
    assert a.engine.transfer_sync_write(healthy.name, a.at, healthy.at, 1 << 16) == 0
    assert healthy.engine.transfer_sync_read(a.name, healthy.at, a.at, 1 << 16) == 0
    assert healthy.engine.send_probe(a.name) == 0
    other.wake()
    assert other.read(a.name, addresses) == 0


def test_unregistering_ends_a_transfer_with_a_frozen_peer(protocol, other):
    a = Side(protocol, 1).registered()
    assert a.engine.transfer_sync_read(other.name, a.at, other.at, 1 << 16) == 0
    other.freeze()
    with ThreadPoolExecutor() as threads:
        read = threads.submit(a.engine.transfer_sync_read, other.name, a.at, other.at, 1 << 16)
        assert not wait([read], 0.3).done
        assert a.engine.unregister_memory(a.at) == 0
        a.memory[:] = 7
        assert read.result(PATIENCE_S) == -1
    other.wake()
    assert a.engine.send_probe(other.name) == 0
    assert (a.memory == 7).all()


@pytest.mark.parametrize("is_connected", [False, True])
def test_ctrl_c_ends_a_call_and_loses_nothing(protocol, other, is_connected):
    a = Side(protocol, 1).registered()
    calls = [
        lambda: a.engine.send_probe(other.name),
        lambda: a.engine.transfer_sync_write(other.name, a.at, other.at, 1 << 16),
    ]
    assert not is_connected or calls[1]() == 0
    other.freeze()
    for call in calls:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            call()
    other.wake()
    assert [call() for call in calls] == [0, 0]


def test_a_call_does_not_reach_what_is_registered_after_it_began(monkeypatch, caplog):
    """The call is held up on its way, by a relay that has not started."""
    monkeypatch.setenv("SPINLANE_SECRET", "a relay needs one")
    a, b = Side("tcp", 1).registered(), Side("tcp", 0).registered()

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def relay(near):
        far = socket.create_connection(("127.0.0.1", b.engine.get_rpc_port()))
        for ends in ((near, far), (far, near)):
            threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        name = f"127.0.0.1:{listener.getsockname()[1]}"
        write = threads.submit(a.engine.transfer_sync_write, name, a.at, b.at, 1 << 16)
        first, _ = listener.accept()
        time.sleep(2)
        assert b.engine.unregister_memory(b.at) == 0
        b.registered()
        relay(first)
        listener.settimeout(0.1)
        while not write.done():
            with contextlib.suppress(TimeoutError):
                relay(listener.accept()[0])
    assert write.result() == -1 and not b.memory.any()
    assert "that the peer has registered" in caplog.text
    assert a.engine.transfer_sync_write(name, a.at, b.at, 1 << 16) == 0


@pytest.mark.parametrize("message", [b"", b"\xff" * 9, bytes(2000), bytes(1 << 24)], ids=len)
@pytest.mark.parametrize("stays", [False, True])
def test_a_stray_message_costs_only_its_sender(protocol, message, stays, monkeypatch):
    monkeypatch.setenv("SPINLANE_PEER_TIMEOUT", "1h")
    a, b = Side(protocol, 1).registered(), Side(protocol, 0).registered()
    with spinlane.Engine() as stray:
        peer = stray.connect(b.name)
        with contextlib.suppress(spinlane.Fault):
            peer.send(message).wait(PATIENCE_S)
        if stays:
            with pytest.raises(spinlane.Fault):
                peer.receive_bytes(PATIENCE_S)
    assert a.engine.transfer_sync_write(b.name, a.at, b.at, 1 << 16) == 0
    assert b.memory.all()


def test_a_peer_that_reads_no_answers_is_closed(monkeypatch):
    monkeypatch.setenv("SPINLANE_INBOX_BYTES", "64KiB")
    a, b = Side("tcp", 1).registered(), Side("tcp", 0).registered()
    probe = bytes(5)
    with spinlane.Engine() as deaf, pytest.raises(spinlane.Fault):
        peer = deaf.connect(b.name)
        while True:
            [peer.send(probe) for _ in range(500)][-1].wait(PATIENCE_S)
    assert a.engine.transfer_sync_write(b.name, a.at, b.at, 1 << 16) == 0


def test_more_peers_than_the_first_pool_has_buffers_for():
    b, probe = Side("tcp", 0), bytes(5)
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(spinlane.Engine(idle="sleep")) for _ in range(70)]
        for peer in [engine.connect(b.name) for engine in engines]:
            peer.send(probe)
            assert peer.receive_bytes(PATIENCE_S)


def test_a_hundred_thousand_buffers_need_no_setting(monkeypatch):
    count = 100_000
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "240")
    a, b = Side("tcp", 1, count).registered(), Side("tcp", 0, count)
    offsets, lengths = np.arange(count, dtype=np.uint64)[::-1], np.ones(count, np.uint64)
    assert b.engine.batch_register_memory(b.at + offsets, lengths) == 0
    pieces = (b.name, a.at + offsets, b.at + offsets, lengths)
    assert a.engine.batch_transfer_sync_write_arrays(*pieces) == 0
    assert b.memory.all()
    assert b.engine.batch_unregister_memory(b.at + offsets[1000:]) == 0
    assert all(b.engine.unregister_memory(int(b.at + at)) == 0 for at in offsets[:1000])
    assert a.engine.batch_transfer_sync_write_arrays(*pieces) == -1


def test_too_much_is_refused(monkeypatch, caplog):
    monkeypatch.setenv("SPINLANE_MAX_GRANTS", "4")
    monkeypatch.setenv("SPINLANE_MAX_REGIONS", "4096")
    a, b = Side("tcp", 1).registered(), Side("tcp", 0)
    huge = np.broadcast_to(np.uint64(1), 1 << 36)
    assert a.engine.batch_transfer_sync_write_arrays(b.name, huge, huge, huge) == -1
    assert a.engine.batch_register_memory(huge, huge) == -1
    assert a.engine.batch_unregister_memory(range(1 << 36)) == -1
    addresses = range(b.at, b.at + 5000)
    assert b.engine.batch_register_memory(addresses, [1] * 5000) == -1
    assert "raise max_regions" in caplog.text
    assert b.engine.batch_register_memory(addresses[:5], [1] * 5) == 0
    assert a.engine.batch_transfer_sync_write(b.name, [a.at] * 5, addresses[:5], [1] * 5) == -1
    assert "the peer says: cannot make a grant" in caplog.text
    eventually(lambda: "refused a request" in caplog.text)
    assert a.engine.batch_transfer_sync_write(b.name, [a.at] * 4, addresses[:4], [1] * 4) == 0


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("203.0.113.7", "P2PHANDSHAKE", "tcp", ""), "SPINLANE_SECRET"),
        (("127.0.0.1", "etcd://127.0.0.1:2379", "tcp", ""), "not P2PHANDSHAKE"),
        (("127.0.0.1", "127.0.0.1:2379", "tcp", ""), "http://HOST:PORT/metadata"),
        (("127.0.0.1", "redis://127.0.0.1:6379", "tcp", ""), "is redis"),
        (("no such host", "P2PHANDSHAKE", "tcp", ""), "write host or host:port"),
    ],
)
def test_a_refused_start_says_why(arguments, text, caplog):
    engine = TransferEngine()
    assert engine.initialize(*arguments) == -1
    assert text in caplog.text
    assert engine.register_memory(4096, 1) == -1
    assert "not been initialized" in caplog.text
