"""Servers as processes that a test can freeze and kill, in network namespaces of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODEL = Path(os.environ.get("SPINLANE_TEST_MODEL", ROOT / ".cache/servers/model"))
PATIENCE_S = 600
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(condition, what, patience=PATIENCE_S, pause=0.02):
    """Waits for the condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def open_url(url, body=None, timeout=PATIENCE_S):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    return _opener.open(request, timeout=timeout)


def free_port():
    """Below the ports that the kernel hands out, so that nothing takes it before its server."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port


_ports = iter(range(20000, 30000))


class Process:
    """A command and its descendants, which write to one log."""

    def __init__(self, command, log, env=None, namespace=None):
        self.command = [*(namespace.enter if namespace else ()), *map(str, command)]
        self.env, self.log_path = {**os.environ, **(env or {})}, log
        self.start()

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for(self, url):
        def answers():
            assert self.process.poll() is None, f"the server has ended:\n{self.log()[-8000:]}"
            with contextlib.suppress(OSError), open_url(url, timeout=10):
                return True

        until(answers, url, pause=0.25)

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def is_frozen(self):
        return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"

    def kill(self):
        if self.process.returncode is None:
            self._signal(signal.SIGKILL)
            self.process.wait()


class Namespace:
    """A second network namespace, at THERE. A veth pair joins it to the tests' own, at HERE."""

    HERE, THERE = "10.77.0.1", "10.77.0.2"

    def __enter__(self):
        script = "ip link set lo up && echo up && read end"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"up\n"
        pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self._run(f"ip link add name here type veth peer name there netns {pid}")
        for name, address, enter in (("here", self.HERE, ()), ("there", self.THERE, self.enter)):
            self._run(f"ip address add {address}/24 dev {name}", enter)
            self._run(f"ip link set dev {name} up", enter)
        return self

    def __exit__(self, *_):
        self._run("ip link delete dev here")
        self._holder.communicate(b"\n")

    def _run(self, command, enter=()):
        subprocess.run([*enter, *command.split()], check=True)

    @contextlib.contextmanager
    def slow(self, rate):
        """Limits what leaves this namespace, to a rate such as "10mbit"."""
        self._run(
            f"tc qdisc add dev there root tbf rate {rate} burst 64kb latency 50ms", self.enter
        )
        try:
            yield
        finally:
            self._run("tc qdisc delete dev there root", self.enter)

    def bytes_sent(self):
        shown = subprocess.check_output(
            ["ip", "-json", "-statistics", "link", "show", "dev", "here"]
        )
        return json.loads(shown)[0]["stats64"]["rx"]["bytes"]
