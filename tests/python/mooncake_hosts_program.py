"""Drop-ins in processes of their own, on networks and NICs that are made for them.

`CASE` runs one case, in a new network namespace. Those of verbs run under tests/emulated-nic/run.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HOST = """
import ctypes, json, os, sys
from mooncake.engine import TransferEngine
from spinlane.serving import choose_nics
engine, memory = TransferEngine(), ctypes.create_string_buffer(1 << 20)
at = ctypes.addressof(memory)
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""
SECRET = {"SPINLANE_SECRET": "a secret of the tests"}
VERBS = {"SPINLANE_TRANSPORT": "verbs", "SPINLANE_IDLE": "sleep"}


def sh(command):
    subprocess.run(["sh", "-ec", command], check=True)


class Host:
    """`host(text)` evaluates the text there."""

    def __init__(self, *wrapper, **variables):
        self.errors = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "spinlane.mooncake", "-c", HOST],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )
        self.pid, self.at = self.process.pid, self("at")

    def __call__(self, text):
        print(text, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.log()
        return json.loads(answer)

    def log(self):
        return os.pread(self.errors.fileno(), 1 << 20, 0).decode()

    def sh(self, command):
        assert self(f"os.system({command!r})") == 0, self.log()

    def start(self, host, devices="", parts=((0, 1 << 20),)):
        assert self(f"engine.initialize({host!r}, 'P2PHANDSHAKE', 'rdma', {devices!r})") == 0, (
            self.log()
        )
        for offset, length in parts:
            assert self(f"engine.register_memory(at + {offset}, {length})") == 0, self.log()
        self.port = self("engine.get_rpc_port()")
        return self

    def writes(self, server, host, offset=0, length=100_000):
        """Whether new bytes arrive."""
        data = os.urandom(length).hex()
        self(f"ctypes.memmove(at + {offset}, bytes.fromhex('{data}'), {length})")
        pieces = f"at + {offset}, {server.at + offset}, {length}"
        status = self(f"engine.transfer_sync_write('{host}:{server.port}', {pieces})")
        return status == 0 and server(f"memory[{offset}:{offset + length}].hex()") == data


def joined(*wrapper, variables=SECRET, **server_variables):
    """A server whose four addresses end in 1, and a client whose end in 2."""
    server = Host("unshare", "--net", *wrapper, **variables | server_variables)
    client = Host("unshare", "--net", **variables)
    sh(f"ip link add eth0 netns {server.pid} type veth peer eth0 netns {client.pid}")
    for host, last in (server, 1), (client, 2):
        for address in f"192.0.2.{last}/24", f"198.51.100.{last}/24":
            host.sh(f"ip addr add {address} dev eth0")
        for address in f"2001:db8::{last}/64", f"fe80::{last}/64":
            host.sh(f"ip addr add {address} dev eth0 nodad")
        host.sh("ip link set lo up && ip link set eth0 up")
    return server, client.start("192.0.2.2")


def every_address_of_a_host():
    for own in "192.0.2.1:12345", "2001:DB8::1", "[2001:db8::1]:7", "fe80::1%eth0", "0.0.0.0", "":
        server, client = joined()
        server.start(own)
        for name in (
            "192.0.2.1",
            "198.51.100.1",
            "2001:db8::1",
            "[fe80::1%eth0]",
            "::ffff:192.0.2.1",
        ):
            assert client.writes(server, name), (own, name, client.log())
    assert "WARNING: falling back to TCP: neither" in server.log()


def a_name_that_is_loopback_only_for_its_host():
    with tempfile.NamedTemporaryFile("w") as hosts:
        print("127.0.1.1 decode-7", file=hosts, flush=True)
        told = {"SPINLANE_LISTEN": "decode-7:0"}
        for trust, own in (SECRET, {}), ({"SPINLANE_INSECURE": "1"}, {}), (SECRET, told):
            server, client = joined("--mount", variables=trust, **own)
            server.sh(f"mount --bind {hosts.name} /etc/hosts")
            assert client.writes(server.start("decode-7"), "192.0.2.1"), client.log()


def a_nat_and_a_firewall():
    ranges = {"MC_MIN_RPC_PORT": "21000", "MC_MAX_RPC_PORT": "21050"}
    mapped = {"SPINLANE_LISTEN": "192.0.2.1:21007", "SPINLANE_ADVERTISE": "203.0.113.7:31000"}
    for variables in ranges, {"SPINLANE_LISTEN_PORTS": "21000-21050"}, mapped:
        server, client = joined(**variables)
        with tempfile.NamedTemporaryFile("w") as rules:
            Path(rules.name).write_text("""table ip edge {
                chain wall {
                    type filter hook input priority 0;
                    iifname eth0 ct state new tcp dport != 21000-21050 drop;
                }
                chain inbound {
                    type nat hook prerouting priority -100;
                    tcp dport 31000 dnat to 192.0.2.1:21007;
                    ip daddr 203.0.113.7 dnat to 192.0.2.1;
                }
            }""")
            server.sh(f"nft -f {rules.name}")
        client.sh("ip route add 203.0.113.7 via 192.0.2.1")
        assert client.writes(server.start("203.0.113.7"), "203.0.113.7"), client.log()
        assert server(f"engine.send_probe('203.0.113.7:{server.port}')") == 0


def no_secret_means_this_user_on_this_host():
    server, client = joined(variables={})
    assert not client.writes(server.start("192.0.2.1"), "192.0.2.1")
    assert "only processes of one user on one host" in client.log()
    assert "SPINLANE_SECRET" in server.log()
    neighbour = Host("nsenter", f"--net=/proc/{server.pid}/ns/net").start("192.0.2.1")
    assert neighbour.writes(server, "192.0.2.1"), neighbour.log()


def an_address_that_answers_nothing():
    _, client = joined(
        variables={"MC_TRANSFER_TIMEOUT": "3600", "MC_HANDSHAKE_CONNECT_TIMEOUT": "1"}
    )
    client.sh("ip neigh add 192.0.2.9 lladdr 02:00:00:00:00:09 dev eth0")
    assert client("engine.transfer_sync_write('192.0.2.9:15000', at, at, 1)") == -1
    assert "nothing has answered there for 1s" in client.log()


def verbs_listed_nics_that_do_not_work_are_skipped():
    client = Host(**VERBS).start("127.0.0.1", "mlx5_0")
    sh("test-link 3 down")
    for devices, skipped in ("mlx5_1,mlx5_3", "mlx5_3"), ("mlx5_9, mlx5_1", "mlx5_9"):
        server = Host(**VERBS).start("127.0.0.1", devices)
        assert client.writes(server, "127.0.0.1"), client.log()
        assert f"WARNING: skipping the NIC {skipped}" in server.log()
        assert server("engine.prometheus()").count("spinlane_nic_bytes_total{") == 1
    assert "use transport verbs, path rdma" in client.log()
    assert server("repr(choose_nics('mlx5_3,mlx5_2'))") == "[<spinlane.Nic nic:mlx5_2:1>]"
    filtered = Host(MC_TE_FILTERS="mlx5_1,mlx5_2")
    for devices, expected in ("", ["mlx5_1", "mlx5_2"]), ("mlx5_0,mlx5_1", ["mlx5_1"]):
        near, far = json.loads(filtered(f"engine.get_local_topology({devices!r})"))["cpu:0"]
        assert near + far == expected


def verbs_a_piece_spans_registrations():
    halves = (0, 1 << 19), (1 << 19, 1 << 19)
    client = Host(**VERBS).start("127.0.0.1", "mlx5_0", halves)
    server = Host(**VERBS).start("127.0.0.1", "mlx5_1", [(0, 500_000), (500_000, 500_000)])
    assert client.writes(server, "127.0.0.1", 450_000), client.log()
    assert client("engine.batch_unregister_memory([at, at + (1 << 19)])") == 0
    assert client.writes(server, "127.0.0.1", 450_000), client.log()
    assert "path rdma" in client.log() and "path packed" not in client.log()


def verbs_a_frozen_peer_holds_up_no_buffer_that_it_has_not_used():
    patient = VERBS | {"SPINLANE_GRACE": "1h", "MC_TRANSFER_TIMEOUT": "30"}
    client = Host(**patient).start("127.0.0.1", "mlx5_0")
    server = Host(**patient).start("127.0.0.1", "mlx5_1", [(n << 12, 4096) for n in range(3)])
    pieces = f"[at] * 2, [{server.at}, {server.at + 8192}], [4096] * 2"
    assert client(f"engine.batch_transfer_sync_write('127.0.0.1:{server.port}', {pieces})") == 0
    client.process.send_signal(signal.SIGSTOP)
    try:
        assert server(
            "engine.unregister_memory(at + 4096), engine.register_memory(at + 4096, 9)"
        ) == [0, 0]
    finally:
        client.process.kill()


def verbs_too_little_locked_memory_is_logged_and_costs_only_speed():
    client = Host(**VERBS).start("127.0.0.1", "mlx5_0")
    server = Host("prlimit", f"--memlock={4 << 20}", SPINLANE_FORBID="shm").start(
        "127.0.0.1", "mlx5_1", []
    )
    server.at = server("engine.allocate_managed_buffer(32 << 20)")
    assert client("ctypes.memset(at, 7, 9999) and 0") == 0
    assert (
        client(f"engine.transfer_sync_write('127.0.0.1:{server.port}', at, {server.at}, 9999)") == 0
    )
    assert server(f"set(engine.read_bytes_from_buffer({server.at}, 9999)) == {{7}}")
    assert "path packed" in client.log() and "locked-memory limit" in server.log(), server.log()


if __name__ == "__main__":
    sh("ip link set lo up")
    globals()[sys.argv[1]]()
