"""One scheduler's end of the transfers, in the place of SGLang's shared Mooncake engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import Engine, Error, Nic
from ..mooncake._settings import is_only_tcp, server_settings, timeout
from .channel import Channel, Channels, Facts
from .figures import Figures, log
from .grants import Grants, Lease, Leases
from .memory import Copies, Memory


class Session(str):
    """A decode rank's session id, with one request's lease.

    SGLang hands the id from a request's metadata to each of its writes, on whichever thread, and
    tells them nothing else of the request.
    """

    lease: Lease


class Rank:
    """`host` stands before a port. `protocol` is Mooncake's."""

    def __init__(
        self,
        host: str,
        protocol: str,
        nics: list[Nic] | None,
        facts: Facts,
        figures: Figures,
        on_failure: Callable[[Channel], None],
    ) -> None:
        if is_only_tcp(protocol):
            self.engine = Engine(transport="tcp", **server_settings(host))
        else:
            self.engine = Engine(nics=nics, **server_settings(host))
        self.port = int(self.get_session_id().rpartition(":")[2])
        self.figures, self.memory = figures, Memory(self.engine)
        self.channels = Channels(self.engine, f"tcp://{host}:{self.port}", facts, on_failure)
        self.grants, self.leases = Grants(self.memory, figures), Leases()
        self._timeout = timeout()

    def get_session_id(self) -> str:
        return str(self.engine.address)

    def batch_register(self, addresses: Sequence[int], lengths: Sequence[int]) -> None:
        self.memory.register(zip(addresses, lengths, strict=True))

    def batch_deregister(self, addresses: Sequence[int]) -> int:
        self.memory.unregister(addresses)
        return 0

    def batch_transfer_sync(
        self,
        session: str,
        sources: Sequence[int],
        targets: Sequence[int],
        lengths: Sequence[int],
        intent: object = None,
    ) -> int:
        return self.write(session, Copies.of_pieces(sources, targets, lengths)) if lengths else 0

    def write(self, session: str, copies: Copies) -> int:
        """Gives 0, or -1 once no write of it reads any more."""
        if not isinstance(session, Session):
            log.error("spinlane: SGLang wants a write to %s that belongs to no request", session)
            return -1
        try:
            session.lease.write(copies, self._timeout)
        except Error:
            return -1
        return 0
