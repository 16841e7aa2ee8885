"""TransferEngine: its start, its memory, and what it knows of its peers."""

from __future__ import annotations

import contextlib
import json
import resource
import weakref
from typing import NoReturn

from .._errors import ConfigError, Error, InputError
from .._native import Mooncake, configured, nearest_nics
from . import _metrics, _settings, _types
from ._metadata import MetadataServer
from ._settings import log
from ._transfers import Numbers, Transfers, failed

# Mooncake's return codes.
_NOT_REGISTERED = -3
_OVERLAPPED = -7
_UNREACHABLE = -102


def _raise_file_limit() -> None:
    """As Mooncake does. The usual 1,024 last for about a hundred peers."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )


def _publish(native: Mooncake, server: MetadataServer, name: str) -> None:
    """Takes over the name of an engine that has ended without withdrawing it."""
    if server.get(name) not in (None, native.address()):
        try:
            native.probe(name)
        except Error:
            pass
        else:
            raise ConfigError(f"an engine that is running has published the name {name!r}")
    server.publish(name, native.address())


class TransferEngine(Transfers):
    """Reads and writes the registered memory of peers by raw address, from any number of threads.

    A call returns 0, or logs why it failed and returns a negative code. A transfer fails only once
    its local memory is quiet, but its bytes may still land at the peer until that peer unregisters
    the memory: this API has no other way to revoke.
    """

    TransferOpcode = _types.TransferOpcode

    _is_efa = False

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None
    ) -> int:
        """Starts the engine. Peers on other hosts, or of other users, need SPINLANE_SECRET.

        With the `metadata_server` "P2PHANDSHAKE", peers name it by its host and get_rpc_port().
        With the URL of an HTTP one, they name it `local_hostname`. The protocol "tcp" means TCP,
        and any other the best transport to each peer. `device_name` lists the RDMA devices, or is
        empty for all.
        """
        return self.initialize_ext(local_hostname, metadata_server, protocol, device_name, "")

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str | None,
        metadata_type: str,
    ) -> int:
        """As initialize. `metadata_type` is the scheme of a `metadata_server` that has none."""
        try:
            if self._native is not None:
                raise ConfigError("the engine has been initialized already")
            _settings.name_unhonoured()
            _raise_file_limit()
            server, endpoint = None, _metrics.endpoint()
            if metadata_server.strip().upper() == "P2PHANDSHAKE":
                address = _settings.split(local_hostname)[0] or "0.0.0.0"
            else:
                server = MetadataServer(metadata_server.strip(), metadata_type)
                address = server.own_address(local_hostname)
            settings = _settings.address_settings(address) | _settings.time_settings()
            only_tcp = _settings.is_only_tcp(protocol)
            settings |= (
                {"transport": "tcp"} if only_tcp else _settings.nic_settings(device_name or "")
            )
            native = Mooncake(
                settings,
                _settings.timeout(),
                expects_rdma=not only_tcp and configured().get("transport") != "tcp",
                name=local_hostname,
                resolve=server.resolve if server else None,
            )
            if server:
                _publish(native, server, local_hostname)
                weakref.finalize(self, server.withdraw, local_hostname, native.address())
        # Python raises the others if no thread or no file descriptor is left.
        except (Error, OSError, RuntimeError) as error:
            return failed("initialize", error)
        self._native, self._is_efa = native, protocol.strip().lower() == "efa"
        log.info("standing in for Mooncake at %s", native.address())
        _metrics.start(self.prometheus, *endpoint)
        return 0

    def get_rpc_port(self) -> int:
        """The port by which peers reach this engine."""
        try:
            return int(self._started().address().rpartition(":")[2])
        except Error as error:
            return failed("get_rpc_port", error)

    def prometheus(self) -> str:
        """The engine's metrics. Mooncake has no such call."""
        return self._started().prometheus()

    def get_local_topology(self, device_name: str | None = None) -> str:
        """JSON that gives "cpu:N" and "cuda:N" each their nearest devices, and the other ones."""
        ports = _settings.usable_ports(device_name or "")
        ports = _settings.all_ports() if ports is None else ports
        devices = list(dict.fromkeys(port.partition(":")[0] for port in ports))
        places = nearest_nics(devices).items()
        return json.dumps(
            {at: [near, [it for it in devices if it not in near]] for at, near in places}
        )

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Lets every peer read host or GPU memory, and write it if this process can.

        The memory must stay allocated until it is unregistered. Its location is detected. An
        overlap returns -7.
        """
        return self.batch_register_memory([buffer_addr], [capacity], location)

    def batch_register_memory(
        self, buffer_addresses: Numbers, capacities: Numbers, location: str = "*"
    ) -> int:
        """As register_memory, for all of the ranges or for none."""
        try:
            if self._started().register(buffer_addresses, capacities):
                return 0
        except Error as error:
            return failed("registering memory", error)
        return failed("registering memory", "it overlaps another registration", _OVERLAPPED)

    def unregister_memory(self, buffer_addr: int) -> int:
        """Fails the memory's transfers, and returns once it is quiet. An unknown one gives -3."""
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Numbers) -> int:
        """As unregister_memory. An unknown address does not keep the others registered."""
        try:
            if self._started().unregister(buffer_addresses):
                return 0
        except Error as error:
            return failed("unregistering memory", error)
        return failed(
            "unregistering memory", "no registration starts at an address", _NOT_REGISTERED
        )

    def allocate_managed_buffer(self, length: int) -> int:
        """The address of new host memory that is registered, or 0."""
        try:
            return self._started().allocate(length)
        except Error as error:
            return failed("allocating a managed buffer", error, 0)

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        """Unregisters it as unregister_memory does, and then frees it."""
        try:
            self._started().free(buffer_addr)
        except Error as error:
            return failed("freeing a managed buffer", error)
        return 0

    def write_bytes_to_buffer(self, dest_address: int, src: bytes | str, length: int) -> int:
        """Copies the first `length` bytes into this process's host or GPU memory."""
        data = src.encode() if isinstance(src, str) else bytes(memoryview(src))
        try:
            if not 0 <= length <= len(data):
                raise InputError(f"the length is {length}, and there are {len(data)} bytes")
            self._started().store(dest_address, data[:length])
        except Error as error:
            return failed("writing bytes to a buffer", error)
        return 0

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        """Copies bytes out of this process's host or GPU memory. It raises if none is there."""
        return self._started().load(source_address, length)

    def get_first_buffer_address(self, segment_name: str) -> int:
        """Where the oldest registration of a peer starts, or 0."""
        try:
            return self._started().first_buffer(segment_name)
        except Error as error:
            return failed(f"asking {segment_name} for its first buffer", error, 0)

    def get_notifies(self) -> list[_types.TransferNotify]:
        """Takes the notifications that peers have sent, oldest first."""
        try:
            return [_types.unpack(packed) for packed in self._started().notifications()]
        except Error as error:
            failed("get_notifies", error)
            return []

    def send_probe(self, peer_server_name: str) -> int:
        """Returns 0 if the peer answers."""
        try:
            self._started().probe(peer_server_name)
        except Error as error:
            return failed(f"a probe of {peer_server_name}", error, _UNREACHABLE)
        return 0

    def warmup_efa_segment(self, segment_name: str) -> int:
        """Connects ahead of the first transfer. As in Mooncake, only with the protocol efa."""
        return -1 if self._is_efa and self.send_probe(segment_name) else 0

    def get_engine(self) -> NoReturn:
        """Raises NotImplementedError."""
        raise NotImplementedError(
            "spinlane stands in for Mooncake here, so there is no Mooncake C++ engine to share. "
            "Let Mooncake Store start an engine of its own, or run this process on Mooncake"
        )

    get_engine_ptr = get_engine
