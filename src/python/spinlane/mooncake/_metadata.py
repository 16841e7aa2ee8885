"""Finding peers by name through Mooncake's HTTP metadata server, a store of keys and values."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import json
import os
import socket
import urllib.error
import urllib.request
from urllib.parse import quote, urlsplit

from .._errors import ConfigError, PeerError
from .._native import host_address
from . import _settings

_TIMEOUT_SECONDS = 3
_MAX_VALUE_BYTES = 4096
_DEFAULT_LEGACY_PORT = 12001


class MetadataServer:
    def __init__(self, server: str, kind: str) -> None:
        """`kind` stands in for a scheme that `server` lacks."""
        self._url = server if "://" in server else f"{kind or 'etcd'}://{server}"
        scheme = self._url.partition("://")[0].lower()
        if scheme not in ("http", "https"):
            raise ConfigError(
                f"the metadata server is {scheme}, and not P2PHANDSHAKE or HTTP. Pass "
                "P2PHANDSHAKE, which needs no server, or run mooncake_http_metadata_server and "
                "pass http://HOST:PORT/metadata"
            )
        try:
            self._host, self._port = urlsplit(self._url).hostname, urlsplit(self._url).port
        except ValueError as error:
            raise ConfigError(f"the metadata server's URL is not valid: {error}") from None
        cluster = os.environ.get("MC_METADATA_CLUSTER_ID", "").removesuffix("/")
        # Apart from the keys of Mooncake's own engines, whose wire protocol is another.
        self._prefix = "/".join(filter(None, ["mooncake", cluster, "spinlane"]))
        self._process = os.getpid()

    def own_address(self, name: str) -> str:
        """What to advertise. As in Mooncake, a name need not say where its engine is."""
        host, port = _settings.split(name)
        if _settings.flag("MC_LEGACY_RPC_PORT_BINDING"):
            usual = _settings.number("MC_HANDSHAKE_PORT", range(1, 1 << 16), _DEFAULT_LEGACY_PORT)
            return f"{_settings.before_port(host)}:{port or usual}"
        if given := os.environ.get("MC_TCP_BIND_ADDRESS"):
            return given
        if _reaches_other_hosts(host):
            return host
        candidates = [self._route(), host_address() or ""]
        return next(filter(_reaches_other_hosts, candidates), candidates[0] or "127.0.0.1")

    def _route(self) -> str:
        """This host's address on the way to the server. It sends nothing."""
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self._host, self._port or 80, type=socket.SOCK_DGRAM)
            with socket.socket(*found[0][:3]) as probe:
                probe.connect(found[0][4])
                return str(probe.getsockname()[0])
        return ""

    def _request(self, method: str, name: str, body: bytes | None = None) -> bytes | None:
        url = f"{self._url}?key={quote(f'{self._prefix}/{name}', safe='')}"
        request = urllib.request.Request(
            url, body, {"Content-Type": "application/json"}, method=method
        )
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return bytes(response.read(_MAX_VALUE_BYTES))
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 404 and body is None:
                return None
            raise PeerError(
                f"{method} at the metadata server {self._host} failed: {error}"
            ) from None

    def get(self, name: str) -> str | None:
        try:
            return str(json.loads(self._request("GET", name) or "")["address"])
        except (ValueError, LookupError, TypeError):
            return None

    def resolve(self, name: str) -> str:
        if address := self.get(name):
            return address
        raise PeerError(
            f"the metadata server knows no engine called {name!r}. Give the name that the peer "
            "passed to initialize, and run spinlane at both ends"
        )

    def publish(self, name: str, address: str) -> None:
        self._request("PUT", name, json.dumps({"address": address}).encode())

    def withdraw(self, name: str, address: str) -> None:
        """Unless the name has passed to another engine, or this is a forked child."""
        with contextlib.suppress(PeerError):
            if os.getpid() == self._process and self.get(name) == address:
                self._request("DELETE", name)


def _reaches_other_hosts(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified)
