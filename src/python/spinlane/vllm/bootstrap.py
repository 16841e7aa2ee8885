"""How decode finds prefill: the bootstrap server that proxies query, and its signed answers.

A proxy copies an engine id from `/query` into each request for decode. Ours names the bootstrap
server and is signed with the secret, so decode checks it before it contacts anything, and a client
cannot send it elsewhere. It stays good when prefill restarts.
"""

from __future__ import annotations

import hashlib
import hmac
import http.client
import ipaddress
import json
import logging
import re
import socket
import socketserver
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from .. import ConfigError, InputError

_log = logging.getLogger("spinlane")
_TICKET = re.compile(r"spinlane-([0-9A-Za-z.:_-]{1,253})-(\d{1,5})-dp(\d{1,5})-([0-9a-f]{32})")
_HTTP_SECONDS = 10
_MAX_BODY_BYTES = 1 << 20

Entry = dict[str, Any]


class Signer:
    def __init__(self, secret: bytes | None) -> None:
        # Anybody may read what it signs, so guesses of the secret are made slow to try.
        self._key = hashlib.pbkdf2_hmac("sha256", secret or b"", b"spinlane.vllm", 100_000)

    def sign(self, *fields: object) -> str:
        data = json.dumps(fields, sort_keys=True).encode()
        return hmac.new(self._key, data, "sha256").hexdigest()[:32]

    def signed(self, proof: object, *fields: object) -> bool:
        return hmac.compare_digest(str(proof).encode(errors="replace"), self.sign(*fields).encode())

    def entry(self, dp_rank: int, name: str, addresses: dict[tuple[int, int], str]) -> Entry:
        """What `/query` says of one engine. `addresses` are by pipeline and tensor rank."""
        workers: dict[str, dict[str, str]] = {}
        for (pp_rank, tp_rank), address in addresses.items():
            workers.setdefault(str(tp_rank), {})[str(pp_rank)] = address
        entry = {"dp_rank": dp_rank, "name": name, "started": time.time(), "worker_addr": workers}
        return entry | {"proof": self.sign("entry", entry)}

    def made(self, entry: Entry) -> bool:
        fields = {key: value for key, value in entry.items() if key not in ("engine_id", "proof")}
        return self.signed(entry.get("proof"), "entry", fields)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _call(host: str, port: int, path: str, body: Entry | None = None) -> Any:
    connection = http.client.HTTPConnection(host, port, timeout=_HTTP_SECONDS)
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise InputError(f"it answers {path} with status {response.status}")
        return json.loads(response.read(_MAX_BODY_BYTES))
    finally:
        connection.close()


@dataclass(frozen=True)
class PrefillEngine:
    """One data-parallel rank of a prefill server, by its number or by its configured engine id."""

    host: str
    port: int
    engine: int | str
    signer: Signer

    def __str__(self) -> str:
        return f"prefill engine {self.engine} of {self.host}:{self.port}"

    def addresses(self) -> list[list[str]]:
        for entry in _call(self.host, self.port, "/query").values():
            if not self.signer.made(entry):
                raise InputError("its answer is not signed with this server's secret")
            if self.engine in (entry["dp_rank"], entry["name"]):
                ranks = [entry["worker_addr"][str(r)] for r in range(len(entry["worker_addr"]))]
                return [[rank[str(stage)] for rank in ranks] for stage in range(len(ranks[0]))]
        raise InputError("the server has no such engine")


def find(url: str, engine_id: str, signer: Signer, listed: tuple[str, ...]) -> PrefillEngine:
    """The engine that a request names, if the secret or the operator vouches for its address."""
    try:
        named = urlsplit(url if "//" in url else f"//{url}")
        host, port = named.hostname, named.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"remote_bootstrap_addr {url!r} is not http://host:port")
    ticket = _TICKET.fullmatch(engine_id)
    if ticket and signer.signed(ticket[4], "ticket", ticket[1], int(ticket[2]), int(ticket[3])):
        if int(ticket[2]) != port:
            raise InputError(f"remote_engine_id is not of the server at {url!r}")
        return PrefillEngine(ticket[1], port, int(ticket[3]), signer)
    if named.netloc in listed:
        return PrefillEngine(host, port, engine_id, signer)
    raise InputError(
        f"remote_engine_id {engine_id!r} is not signed with this server's secret. Take it from "
        "/query of a prefill server that runs spinlane with the same secret"
    )


class BootstrapServer(socketserver.ThreadingTCPServer):
    """Answers `/query`, and takes the entries of the server's other data-parallel ranks."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 1024

    def __init__(self, host: str, port: int, signer: Signer) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.host, self.signer = host, signer
        self.entries: dict[int, Entry] = {}
        self._adding = threading.Lock()
        try:
            super().__init__((host if is_loopback(host) else "", port), _Handler)
        except OSError as error:
            raise ConfigError(
                f"cannot start the bootstrap server on port {port}: {error}. Give each prefill "
                "server of a host its own VLLM_MOONCAKE_BOOTSTRAP_PORT."
            ) from None
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, name="spinlane-bootstrap", daemon=True).start()

    def add(self, entry: Entry) -> None:
        rank = entry["dp_rank"]
        proof = self.signer.sign("ticket", self.host, self.port, rank)
        entry = entry | {"engine_id": f"spinlane-{self.host}-{self.port}-dp{rank}-{proof}"}
        with self._adding:
            # Anybody can read an entry, and so send an old one again.
            if entry["started"] >= self.entries.get(rank, entry)["started"]:
                self.entries = dict(sorted({**self.entries, rank: entry}.items()))

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: BootstrapServer
    timeout = _HTTP_SECONDS

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/query":
            return self.send_error(404)
        self._answer(self.server.entries)

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", ""))
            entry = json.loads(self.rfile.read(length)) if 0 < length <= _MAX_BODY_BYTES else None
        except (ValueError, RecursionError):
            entry = None
        if self.path != "/register" or not (
            isinstance(entry, dict) and self.server.signer.made(entry)
        ):
            return self.send_error(403, "Not signed with the secret")
        self.server.add(entry)
        self._answer({"status": "ok"})

    def _answer(self, body: object) -> None:
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *arguments: object) -> None:
        _log.debug("bootstrap server: " + format, *arguments)


def join(host: str, port: int, entry: Entry, seconds: float) -> None:
    """Gives an entry to another rank's bootstrap server, which may not have started yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            _call(host, port, "/register", entry)
            return
        except (OSError, InputError) as error:
            if isinstance(error, InputError) or time.monotonic() > deadline:
                cause = f"cannot join the bootstrap server at {host}:{port}: {error}"
                raise ConfigError(cause) from None
        time.sleep(0.2)
