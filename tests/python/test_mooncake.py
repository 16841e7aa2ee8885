import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE_S, python, run

import spinlane
from spinlane.mooncake import TransferEngine

PROGRAM = Path(__file__).with_name("mooncake_program.py")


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
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode != 0:
        pytest.skip("Mooncake listens on every interface, and no network namespace can be made")
    done = run(
        *isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, PROGRAM
    )
    assert done.stdout.endswith("passed on mooncake.engine\n")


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


def test_a_restarted_peer_is_connected_again():
    a = Side("tcp", 1).registered()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{free.getsockname()[1]}"
    for _ in range(2):
        # `initialize` always picks a new port.
        b, memory = spinlane._native.Mooncake(name, True, "", PATIENCE_S), np.zeros(8, np.uint8)
        assert b.register([memory.ctypes.data], [8])
        assert a.engine.transfer_sync_write(name, a.at, memory.ctypes.data, 8) == 0
        assert memory.all()
        del b
        assert a.engine.send_probe(name) == -102


def test_a_frozen_peer_times_a_call_out_and_holds_no_registration_up(monkeypatch, caplog):
    program = """
import ctypes, spinlane.mooncake
engine, memory = spinlane.mooncake.TransferEngine(), ctypes.create_string_buffer(1 << 16)
engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
engine.register_memory(at := ctypes.addressof(memory), 1 << 16)
print(engine.get_rpc_port(), at, flush=True)
name, address = input().split()
print(engine.transfer_sync_read(name, at, int(address), 1), flush=True)
input()
"""
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "3")
    a, more = Side("tcp", 1).registered(), np.zeros(8)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    patient = os.environ | {"MC_TRANSFER_TIMEOUT": str(PATIENCE_S)}
    with subprocess.Popen([sys.executable, "-c", program], env=patient, **pipes) as b:
        try:
            port, at = map(int, b.stdout.readline().split())
            print(a.name, a.at, file=b.stdin, flush=True)
            assert b.stdout.readline() == "0\n"
            assert a.engine.transfer_sync_write(f"127.0.0.1:{port}", a.at, at, 1 << 16) == 0
            b.send_signal(signal.SIGSTOP)
            os.waitpid(b.pid, os.WUNTRACED)
            assert a.engine.transfer_sync_write(f"127.0.0.1:{port}", a.at, at, 1 << 16) == -1
            assert "in vain for the transfer" in caplog.text
            assert a.engine.register_memory(more.ctypes.data, 8) == 0
            assert a.engine.unregister_memory(a.at) == 0
            b.send_signal(signal.SIGCONT)
            assert a.engine.send_probe(f"127.0.0.1:{port}") == 0
        finally:
            b.kill()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("192.0.2.1", "P2PHANDSHAKE", "tcp", ""), "SPINLANE_SECRET"),
        (("127.0.0.1", "etcd://127.0.0.1:2379", "tcp", ""), "not P2PHANDSHAKE"),
        (("127.0.0.1", "P2PHANDSHAKE", "ascend", ""), "neither rdma nor tcp"),
        (("127.0.0.1", "P2PHANDSHAKE", "rdma", "absent_0, absent_1"), "absent_0"),
    ],
)
def test_a_refused_start_says_why(arguments, text, caplog):
    engine = TransferEngine()
    assert engine.initialize(*arguments) == -1
    assert text in caplog.text
    assert engine.register_memory(4096, 1) == -1
    assert "not been initialized" in caplog.text
