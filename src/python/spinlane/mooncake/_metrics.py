"""The metrics of a program that knows nothing of them: served over HTTP, or logged."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import socketserver
import threading
import time
import weakref
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler

from .._errors import ClosedError, ConfigError
from . import _settings
from ._settings import log

# The threads end with the engine, so they must not keep it.
Source = weakref.WeakMethod[Callable[[], str]]


def _read(source: Source) -> str | None:
    with contextlib.suppress(ClosedError):
        return prometheus() if (prometheus := source()) else None
    return None


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False
    timeout = 1

    def __init__(self, host: str, port: int, source: Source) -> None:
        is_ipv6 = ":" in host or (not host and socket.has_dualstack_ipv6())
        self.address_family, self.source = socket.AF_INET6 if is_ipv6 else socket.AF_INET, source
        super().__init__((host, port), _Handler)

    def run(self) -> None:
        with self:
            while self.source():
                self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        text = _read(self.server.source) if self.path.partition("?")[0] == "/metrics" else None
        if text is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def endpoint() -> tuple[str, range]:
    """The host and the ports that SPINLANE_METRICS gives, if it is set."""
    if not (text := os.environ.get("SPINLANE_METRICS", "").strip()):
        return "", range(0)
    if found := re.fullmatch(r"(?:\[?(.*?)\]?:)?([0-9]{1,5})(?:-([0-9]{1,5}))?", text):
        first, last = int(found[2]), int(found[3] or found[2])
        if first <= last < 1 << 16:
            return found[1] or "", range(first, last + 1)
    raise ConfigError(f"SPINLANE_METRICS is {text!r}; write 9400, 9400-9407 or 127.0.0.1:9400")


def start(prometheus: Callable[[], str], host: str, ports: range) -> None:
    """`prometheus` is a method of the engine. A failure costs only the metrics."""
    source: Source = weakref.WeakMethod(prometheus)
    try:
        if _settings.flag("MC_TE_METRIC"):
            seconds = _settings.number("MC_TE_METRIC_INTERVAL_SECONDS", range(1, 1 << 31), 5)
            _spawn(lambda: _log_throughput(source, seconds))
        for port in ports:
            try:
                server = _Server(host, port, source)
            except OSError:
                if port == ports[-1]:
                    raise
                continue
            _spawn(server.run)
            log.info("serving metrics at port %d, path /metrics", server.server_address[1])
            return
    except (OSError, RuntimeError) as error:
        log.warning(
            "no metrics: %s. In SPINLANE_METRICS each engine needs a port of its own", error
        )


def _spawn(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="spinlane-metrics", daemon=True).start()


def _log_throughput(source: Source, seconds: int) -> None:
    before: dict[str, int] = {}
    while (text := _read(source)) is not None:
        series = re.findall(r"^spinlane_transfer_bytes_total(.*) (\d+)$", text, re.MULTILINE)
        now = {labels: int(count) for labels, count in series}
        if moved := sum(count - before.get(labels, 0) for labels, count in now.items()):
            log.info("throughput over the last %d s: %.2f MB/s", seconds, moved / seconds / 1e6)
        before = now
        time.sleep(seconds)
