"""Each request's grants: made and revoked at decode, and written through at prefill.

Any thread may use them. A request is known by its bootstrap room.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import NOW, Descriptor, Grant, Peer, Plan, Region, Remote, Token
from .._errors import (
    CancelledFault,
    DescriptorError,
    Error,
    Fault,
    InputError,
    LeakedFault,
    RevokedFault,
)
from .memory import Copies, Memory, Segments

if TYPE_CHECKING:
    from .figures import Figures

Offer = list[dict[str, Any]]
"""For each of decode's regions, the descriptor of a grant and the region's segments."""


@dataclass
class _Room:
    live: list[Grant] = field(default_factory=list)
    revocations: list[Token] = field(default_factory=list)
    outcome: str | None = None


class Grants:
    """Decode's side."""

    def __init__(self, memory: Memory, figures: Figures) -> None:
        self._memory, self._figures = memory, figures
        self._rooms: dict[int, _Room] = {}
        self._lock = threading.Lock()

    def grant(self, room: int, peer: Peer) -> Offer:
        """Lets a prefill rank write. SGLang has waited for the kernels that used the pages."""
        offer = []
        with self._lock:
            live = self._rooms.setdefault(room, _Room()).live
            for region, segments in self._memory.regions:
                live.append(peer.grant(region, "w", after=NOW))
                offer.append({"descriptor": str(live[-1].descriptor), "segments": segments.spans})
        return offer

    def revoke(self, room: int, outcome: str = "failure") -> bool:
        """Starts to revoke the room's grants, and says whether no byte of them can land any more.

        Raises if that will never be known, since no page of the cache is safe then.
        """
        with self._lock:
            if (state := self._rooms.get(room)) is None:
                return True
            state.outcome = state.outcome or outcome
            while state.live:
                state.revocations.append(state.live[-1].revoke())
                state.live.pop()
            if not all(token.done() for token in state.revocations):
                return False
            seconds = max((token.wait().duration for token in state.revocations), default=0)
            del self._rooms[room]
        self._figures.revoked(state.outcome, seconds)
        return True

    def wait(self, room: int) -> None:
        """Revokes the room's grants, and blocks until that has completed."""
        while not self.revoke(room):
            for token in list(self._rooms.get(room, _Room()).revocations):
                token.wait()


class Lease:
    """Prefill's side: one request's writes to one decode rank."""

    def __init__(self, peer: Peer, offer: Offer, memory: Memory, figures: Figures) -> None:
        self.peer = peer
        self._offer, self._memory, self._figures = offer, memory, figures
        self._segments = [Segments(grant["segments"]) for grant in offer]
        self._writes: set[Token] = set()
        self._has_ended = False
        self._lock = threading.Lock()

    def write(self, copies: Copies, timeout: float) -> None:
        """Returns once decode can see the bytes. If it raises, no write of it reads any more."""
        tokens: list[Token] = []
        try:
            writes = self._plan(copies)
            with self._lock:
                if self._has_ended:
                    raise CancelledFault("the request has ended")
                for remote, region, plan in writes:
                    # SGLang has waited for the kernels that fill the pages.
                    tokens.append(remote.write(region, plan, after=NOW, timeout=timeout))
                    self._writes.add(tokens[-1])
            for token in tokens:
                self._figures.wrote(self.peer, token.wait())
        except Error as error:
            if not isinstance(error, CancelledFault | RevokedFault | DescriptorError):
                self._figures.failed("write", f"a write to {self.peer.name} failed: {error}")
            self.end()
            raise
        finally:
            self._collect(tokens)

    def end(self) -> bool:
        """Cancels the writes and refuses new ones. Says whether none reads the pages any more."""
        with self._lock:
            self._has_ended, writes = True, list(self._writes)
        for token in writes:
            token.cancel()
        return not writes

    def wait(self) -> None:
        """Ends the lease, and blocks until no write reads the pages. Raises if one may for ever."""
        self.end()
        with self._lock:
            writes = list(self._writes)
        self._collect(writes)

    def _collect(self, tokens: list[Token]) -> None:
        for token in tokens:
            try:
                token.wait()
            except LeakedFault:
                raise
            except Fault:
                pass
            with self._lock:
                self._writes.discard(token)

    def _plan(self, copies: Copies) -> list[tuple[Remote, Region, Plan]]:
        """One write for each pair of regions. A bad piece starts nothing."""
        writes, unplaced = [], np.ones(len(copies.counts), bool)
        sources, targets = copies.spans()
        ours = [(region, *segments.locate(*sources)) for region, segments in self._memory.regions]
        for grant, segments in zip(self._offer, self._segments, strict=True):
            is_there, there = segments.locate(*targets)
            for region, is_here, here in ours:
                if (chosen := unplaced & is_here & is_there).any():
                    remote = self.peer.remote(Descriptor(grant["descriptor"]))
                    writes.append((remote, region, Plan.ranges(copies.moved(chosen, here, there))))
                    unplaced &= ~chosen
        if unplaced.any():
            source, target = copies.sources[unplaced][0], copies.targets[unplaced][0]
            raise InputError(f"a copy from {source:#x} to {target:#x} leaves a buffer")
        return writes


class Leases:
    """Prefill's leases, by room."""

    def __init__(self) -> None:
        self._rooms: dict[int, list[Lease]] = {}
        self._lock = threading.Lock()

    def add(self, room: int, lease: Lease) -> None:
        with self._lock:
            self._rooms.setdefault(room, []).append(lease)

    def rooms_of(self, peer: Peer | None) -> list[int]:
        with self._lock:
            rooms = self._rooms.items()
            return [room for room, leases in rooms if any(it.peer == peer for it in leases)]

    def end(self, room: int) -> bool:
        """Ends the room's leases, and says whether no write reads its pages any more."""
        with self._lock:
            if busy := [lease for lease in self._rooms.pop(room, []) if not lease.end()]:
                self._rooms[room] = busy
        return not busy

    def wait(self, room: int) -> None:
        """Ends the room's leases, and blocks until no write reads its pages."""
        while not self.end(room):
            for lease in list(self._rooms.get(room, [])):
                lease.wait()
