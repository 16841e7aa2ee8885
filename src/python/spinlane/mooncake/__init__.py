"""The API of Mooncake's TransferEngine, as vLLM and SGLang call it, on spinlane.

`python -m spinlane.mooncake` runs an unchanged program on it. Both ends must run spinlane.
"""

from __future__ import annotations

import ipaddress
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import ClosedError, ConfigError, Error
from .._native import Mooncake

if TYPE_CHECKING:
    from typing_extensions import Buffer

__all__ = ["TransferEngine"]

_log = logging.getLogger("spinlane")

# Mooncake's return codes.
_FAILED = -1
_NOT_REGISTERED = -3
_OVERLAPPED = -7
_UNREACHABLE = -102


def _bracketed(name: str) -> str:
    """Mooncake also takes an IPv6 "host:port" with no brackets."""
    host, _, port = name.rpartition(":")
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else name


def _host(name: str) -> str:
    """The host, as it stands before a port. Mooncake too ignores a port, and picks its own."""
    try:
        return f"[{ipaddress.IPv6Address(name)}]"
    except ValueError:
        return (
            name if name.endswith("]") or ":" not in name else _bracketed(name).rpartition(":")[0]
        )


def _is_only_tcp(protocol: str) -> bool:
    if protocol not in ("rdma", "tcp"):
        raise ConfigError(f"the protocol {protocol!r} is neither rdma nor tcp")
    return protocol == "tcp" or os.environ.get("MC_FORCE_TCP") == "1"


def _timeout() -> float:
    text = os.environ.get("MC_TRANSFER_TIMEOUT") or "30"
    try:
        return float(text)
    except ValueError:
        raise ConfigError(f"MC_TRANSFER_TIMEOUT is {text!r}, and must be seconds") from None


def _failed(call: str, error: Error, code: int = _FAILED) -> int:
    _log.error("%s failed: %s", call, error)
    return code


class TransferEngine:
    """Reads and writes the registered memory of peers by raw address, from any number of threads.

    A call returns 0, or logs why it failed and returns a negative code. A failed transfer returns
    only once its local memory is quiet, but its bytes may still land at the peer until that peer
    unregisters the memory: this API has no other way to revoke.
    """

    def __init__(self) -> None:
        self._native: Mooncake | None = None

    def _started(self) -> Mooncake:
        if self._native is None:
            raise ClosedError("the engine has not been initialized")
        return self._native

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Listens on a free port of the host. Beyond loopback that needs SPINLANE_SECRET.

        `metadata_server` must be "P2PHANDSHAKE". The protocol "tcp" means TCP, and "rdma" the best
        transport to each peer. `device_name` lists the RDMA devices, or is empty for all.
        """
        try:
            if self._native is not None:
                raise ConfigError("the engine has been initialized already")
            if metadata_server != "P2PHANDSHAKE":
                raise ConfigError(f"the metadata server {metadata_server!r} is not P2PHANDSHAKE")
            host, only_tcp = _host(local_hostname), _is_only_tcp(protocol)
            self._native = Mooncake(f"{host}:0", only_tcp, device_name.strip(), _timeout())
        except Error as error:
            return _failed("initialize", error)
        _log.info("standing in for Mooncake at %s:%d", host, self.get_rpc_port())
        return 0

    def get_rpc_port(self) -> int:
        """The port by which peers name this engine, as "host:port"."""
        try:
            return self._started().port()
        except Error as error:
            return _failed("get_rpc_port", error)

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Lets every peer read and write host or GPU memory. An overlap returns -7.

        The memory must stay allocated until it is unregistered. Its location is detected.
        """
        return self.batch_register_memory([buffer_addr], [capacity], location)

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """As register_memory, for all of the ranges or for none."""
        try:
            if self._started().register(buffer_addresses, capacities):
                return 0
        except Error as error:
            return _failed("registering memory", error)
        _log.error("registering memory failed: it overlaps another registration")
        return _OVERLAPPED

    def unregister_memory(self, buffer_addr: int) -> int:
        """Fails the memory's transfers, and returns once it is quiet. An unknown one gives -3."""
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        """As unregister_memory. An unknown address does not keep the others registered."""
        try:
            if self._started().unregister(buffer_addresses):
                return 0
        except Error as error:
            return _failed("unregistering memory", error)
        _log.error("unregistering memory failed: no registration starts at an address")
        return _NOT_REGISTERED

    def _transfer(
        self, target: str, is_write: bool, local: object, remote: object, lengths: object
    ) -> int:
        try:
            self._started().transfer(_bracketed(target), is_write, local, remote, lengths)
        except Error as error:
            return _failed(f"{'a write to' if is_write else 'a read from'} {target}", error)
        return 0

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Returns 0 once the peer's CPU and GPU can see the bytes."""
        return self._transfer(target_hostname, True, [buffer], [peer_buffer_address], [length])

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Returns 0 once this process's CPU and GPU can see the bytes."""
        return self._transfer(target_hostname, False, [buffer], [peer_buffer_address], [length])

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        """As transfer_sync_write. If any piece is not registered, nothing is written."""
        return self._transfer(target_hostname, True, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        """As transfer_sync_read. If any piece is not registered, nothing is read."""
        return self._transfer(target_hostname, False, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_write_arrays(
        self,
        target_hostname: str,
        buffers: Buffer,
        peer_buffer_addresses: Buffer,
        lengths: Buffer,
        transport_hint: str = "",
    ) -> int:
        """As batch_transfer_sync_write, from arrays of uint64."""
        return self._transfer(target_hostname, True, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_read_arrays(
        self,
        target_hostname: str,
        buffers: Buffer,
        peer_buffer_addresses: Buffer,
        lengths: Buffer,
        transport_hint: str = "",
    ) -> int:
        """As batch_transfer_sync_read, from arrays of uint64."""
        return self._transfer(target_hostname, False, buffers, peer_buffer_addresses, lengths)

    def send_probe(self, peer_server_name: str) -> int:
        """Returns 0 if the peer answers."""
        try:
            self._started().probe(_bracketed(peer_server_name))
        except Error as error:
            return _failed(f"a probe of {peer_server_name}", error, _UNREACHABLE)
        return 0
