"""Prefill's side: writes blocks while they are lent, and says when no write reads them any more.

The node's thread owns all state. The methods of an Offer and a Lease hand their work to it.
"""

from __future__ import annotations

import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .._errors import BusyError, Error, LeakedFault
from .._native import NOW, Descriptor, Event, Peer, Plan, Region, Remote, Token
from .layout import SKIP, Integers, Layout, MismatchError, Share, Tables, shares
from .mailbox import Mailbox, Message, log
from .report import Report


class Offer:
    """One request's cache, on its way from this rank."""

    def __init__(self, sender: Sender, transfer: str) -> None:
        self.transfer = transfer
        self.done = False
        """It has ended, and no write reads any block that was lent to it."""
        self.failure: str | None = None
        """Once it is done: why decode did not get it, or None if it did."""
        self._sender = sender

    def lend(self, tables: Tables, *, last: bool = False) -> Lease:
        """Lets writes read these blocks, from position 0 on, until the lease is done.

        A position is written once, from the first lease that has it ready when decode has asked.
        So each must be final. The `last` lease must have all that decode still lacks.
        """
        lease = Lease(self._sender, [np.array(table, np.int64) for table in tables], last)
        self._sender.mailbox.later(lambda: self._sender.lend(self, lease))
        return lease

    def abort(self, cause: str = "the request was aborted") -> None:
        """Ends it, if it has not ended, and fails decode's load. Wait for `done`."""
        self._sender.mailbox.later(lambda: self._sender.abort(self, cause))


class Lease:
    """Blocks that an offer may read. It ends with its offer, if not before."""

    def __init__(self, sender: Sender, tables: list[Integers], last: bool) -> None:
        self.tables, self.last = tables, last
        self.done = False
        """No write reads the blocks, and none will."""
        self._sender = sender

    def ready(self, parts: Collection[str] | None = None, after: Event | None = None) -> None:
        """These parts, or all, hold their bytes: now, or once the event has happened."""
        self._sender.mailbox.later(lambda: self._sender.ready(self, parts, after))

    def end(self) -> None:
        """Starts no more writes from it. Wait for `done`."""
        self._sender.mailbox.later(lambda: self._sender.end(self))


@dataclass(eq=False)
class _Lent:
    transfer: _Transfer
    lease: Lease
    ready: list[tuple[Collection[str] | None, Event | None]] = field(default_factory=list)
    ended: bool = False


@dataclass(eq=False)
class _Destination:
    """A decode rank that wants a transfer. It has a `remote` once it has asked."""

    peer: Peer
    load: int
    remote: Remote | None = None
    claims: Mapping[str, object] = field(default_factory=dict)
    tables: list[Integers] = field(default_factory=list)
    unsent: dict[str, tuple[Share, int]] = field(default_factory=dict)
    """For each part that is not all under way, its first position that is not."""
    seen: Counter[_Lent] = field(default_factory=Counter)
    """How many entries of each lease's `ready` have been acted on."""
    nbytes: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class _Transfer:
    name: str
    since: float | None
    """When it began to wait for the other server: at a want with no offer, or the last lease."""
    offer: Offer | None = None
    claims: Mapping[str, object] = field(default_factory=dict)
    leases: list[_Lent] = field(default_factory=list)
    destinations: dict[tuple[Peer, int], _Destination] = field(default_factory=dict)
    unserved: int | None = None
    """How many decode ranks have yet to get it, once the first has shown how many there are."""
    writes: list[tuple[Token, _Lent, _Destination]] = field(default_factory=list)
    first_write: float | None = None
    nbytes: Counter[str] = field(default_factory=Counter)
    outcome: Literal["done", "aborted", "failed"] | None = None
    failure: str | None = None
    leaked: bool = False


class Sender:
    def __init__(self, mailbox: Mailbox, layout: Layout, pairing: float, timeout: float) -> None:
        self.mailbox = mailbox
        self.cache: Region | None = None
        self._layout, self._pairing, self._timeout = layout, pairing, timeout
        self._decodes: dict[Peer, tuple[int, dict[str, Share] | MismatchError]] = {}
        self._transfers: dict[str, _Transfer] = {}
        self._lent: dict[Lease, _Lent] = {}
        # Those with news or with writes under way. The others cost a pass nothing.
        self._active: set[_Transfer] = set()
        # What ended badly, for the half of it that comes late: when, why, and if it was offered.
        self._ended: OrderedDict[str, tuple[float, str, bool]] = OrderedDict()

    def offer(self, offer: Offer, claims: Mapping[str, object]) -> None:
        _, cause, was_offered = self._ended.pop(offer.transfer, (0, "", True))
        transfer = self._transfers.get(offer.transfer)
        if transfer and transfer.offer:
            offer.failure, offer.done = "another request has its transfer id", True
            return
        transfer = transfer or _Transfer(offer.transfer, None)
        transfer.offer, transfer.claims, transfer.since = offer, claims, None
        self._transfers[transfer.name] = transfer
        self._active.add(transfer)
        if not was_offered:
            self._end(transfer, "aborted", cause)

    def abort(self, offer: Offer, cause: str) -> None:
        if transfer := self._of(offer):
            self._end(transfer, "aborted", cause)

    def lend(self, offer: Offer, lease: Lease) -> None:
        if (transfer := self._of(offer)) is None:
            lease.done = True
            return
        self._lent[lease] = _Lent(transfer, lease)
        transfer.leases.append(self._lent[lease])
        if lease.last:
            transfer.since = time.monotonic()

    def ready(self, lease: Lease, parts: Collection[str] | None, after: Event | None) -> None:
        if (lent := self._lent.get(lease)) and not lent.ended:
            lent.ready.append((parts, after))
            self._write(lent.transfer)

    def end(self, lease: Lease) -> None:
        if lent := self._lent.get(lease):
            lent.ended = True
            self._active.add(lent.transfer)

    def on_message(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "hello":
            return self._welcome(peer, Layout.from_json(message["layout"]))
        name, key = message["transfer"], (peer, message["load"])
        ranks, found = self._decodes[peer]
        transfer = self._transfers.get(name)
        if transfer and transfer.outcome:
            return self._refuse(*key, transfer.failure or "it has been sent")
        if name in self._ended:
            return self._refuse(*key, self._ended[name][1])
        if transfer is None:
            if message["kind"] == "ask":
                return self._refuse(*key, "it has ended")
            transfer = self._transfers[name] = _Transfer(name, time.monotonic())
        if message["kind"] == "cancel" or isinstance(found, MismatchError):
            self._end(transfer, "aborted", "decode gave it up")
        elif message["kind"] == "want":
            transfer.destinations[key] = _Destination(*key)
            if transfer.unserved is None:
                transfer.unserved = ranks
        elif to := transfer.destinations.get(key):
            to.tables = [np.array(table, np.int64) for table in message["tables"]]
            to.claims = message["claims"]
            to.unsent = {
                name: (share, 0)
                for name, share in found.items()
                if len(to.tables[share.destination.group])
            }
            try:
                to.remote = peer.remote(Descriptor(message["descriptor"]))
            except Error as error:
                self._end(transfer, "aborted", f"the grant has ended: {error}")
            self._active.add(transfer)

    def on_lost(self, peer: Peer) -> None:
        self._decodes.pop(peer, None)
        for transfer in list(self._transfers.values()):
            if any(to.peer == peer for to in transfer.destinations.values()):
                self._end(transfer, "failed", f"decode at {peer.name} is lost: {peer.fault}")

    def advance(self) -> None:
        active, self._active = self._active, set()
        for transfer in active:
            self._collect(transfer)
            self._write(transfer)
            self._settle(transfer)

    def expire(self, now: float) -> None:
        while self._ended and now > next(iter(self._ended.values()))[0] + self._timeout:
            self._ended.popitem(last=False)
        for transfer in list(self._transfers.values()):
            if transfer.since is None:
                continue
            if transfer.offer and transfer.destinations:
                limit, cause = self._timeout, "decode did not take it"
            else:
                half = "decode" if transfer.offer else "prefill"
                limit, cause = self._pairing, f"the request's {half} half did not come"
            if now > transfer.since + limit:
                self._end(transfer, "failed", f"{cause} within {limit:g} s")

    def _of(self, offer: Offer) -> _Transfer | None:
        transfer = self._transfers.get(offer.transfer)
        return transfer if transfer and transfer.offer is offer else None

    def _welcome(self, peer: Peer, decode: Layout) -> None:
        ranks = len(self._layout.partners(decode.tp_size)) * decode.pp_size
        try:
            self._decodes[peer] = ranks, shares(self._layout, decode)
            log.info("sending to decode at %s over %s", peer.name, peer.transport)
        except MismatchError as error:
            self._decodes[peer] = ranks, error
            log.error("decode at %s does not fit this server: %s", peer.name, error)
        self.mailbox.send(peer, {"kind": "welcome", "layout": self._layout.to_json()})

    def _refuse(self, peer: Peer, load: int, cause: str) -> None:
        self.mailbox.send(peer, {"kind": "failed", "load": load, "cause": cause})

    def _end(self, transfer: _Transfer, outcome: Literal["aborted", "failed"], cause: str) -> None:
        if transfer.outcome:
            return
        transfer.outcome, transfer.failure = outcome, cause
        if outcome == "failed":
            log.warning("cannot send transfer %s: %s", transfer.name, cause)
        for token, _, _ in transfer.writes:
            token.cancel()
        for key in transfer.destinations:
            self._refuse(*key, cause)
        transfer.destinations.clear()
        self._active.add(transfer)

    def _write(self, transfer: _Transfer) -> None:
        """Starts the writes of whatever is both ready and asked for."""
        try:
            for to in transfer.destinations.values() if transfer.offer else ():
                for key, value in to.claims.items():
                    if transfer.claims.get(key) != value:
                        raise MismatchError(f"the request's two halves differ in their {key}")
                for lent in transfer.leases if to.remote else ():
                    while not lent.ended and to.seen[lent] < len(lent.ready):
                        self._write_parts(lent, to, *lent.ready[to.seen[lent]])
                        to.seen[lent] += 1
        except BusyError:
            self._active.add(transfer)
        except Error as error:
            self._end(transfer, "failed", str(error))

    def _write_parts(
        self, lent: _Lent, to: _Destination, parts: Collection[str] | None, after: Event | None
    ) -> None:
        if (cache := self.cache) is None or to.remote is None:
            raise MismatchError("prefill's cache is asleep")
        rows, reached = [], {}
        for name in to.unsent if parts is None else to.unsent.keys() & parts:
            share, first = to.unsent[name]
            ours, theirs = lent.lease.tables[share.source.group], to.tables[share.destination.group]
            stop = min(len(ours), len(theirs))
            wanted = theirs[first:stop] != SKIP
            source, destination = ours[first:stop][wanted], theirs[first:stop][wanted]
            if (source == SKIP).any() or (lent.lease.last and max(first, stop) < len(theirs)):
                raise MismatchError(f"prefill does not hold all that decode needs of {name}")
            if len(source):
                rows.append(share.rows(source, destination))
            reached[name] = max(first, stop)
        if rows:
            plan = Plan.ranges(np.concatenate(rows))
            token = to.remote.write(cache, plan, after=after or NOW)
            lent.transfer.writes.append((token, lent, to))
            lent.transfer.first_write = lent.transfer.first_write or time.monotonic()
        self._active.add(lent.transfer)
        for name, position in reached.items():
            share, _ = to.unsent.pop(name)
            if position < len(to.tables[share.destination.group]):
                to.unsent[name] = share, position

    def _collect(self, transfer: _Transfer) -> None:
        ended = [write for write in transfer.writes if write[0].done()]
        for write in ended:
            transfer.writes.remove(write)
            token, _, to = write
            try:
                completion = token.wait()
                to.nbytes[f"{to.peer.transport}/{completion.path}"] += completion.nbytes
            except Error as error:
                if isinstance(error, LeakedFault):
                    transfer.leaked = True
                    log.error("keeping the blocks of %s for ever: %s", transfer.name, error)
                self._end(transfer, "failed", f"a write to {to.peer.name} failed: {error}")

    def _settle(self, transfer: _Transfer) -> None:
        """Tells decode ranks that have everything, and gives back what no write reads."""
        if transfer.writes:
            self._active.add(transfer)
        for key, to in list(transfer.destinations.items()) if transfer.offer else ():
            if to.remote and not to.unsent and all(to is not w[2] for w in transfer.writes):
                self.mailbox.send(to.peer, {"kind": "done", "load": to.load, "nbytes": to.nbytes})
                transfer.nbytes += to.nbytes
                transfer.unserved = max((transfer.unserved or 0) - 1, 0)
                del transfer.destinations[key]
        if transfer.unserved == 0 and not transfer.destinations:
            transfer.outcome = transfer.outcome or "done"
        if transfer.leaked:
            return
        read = {lent for _, lent, _ in transfer.writes}
        for lent in list(transfer.leases):
            if (lent.ended or transfer.outcome) and lent not in read:
                transfer.leases.remove(lent)
                del self._lent[lent.lease]
                lent.lease.done = True
        if transfer.outcome is None or read or self._transfers.get(transfer.name) is not transfer:
            return
        del self._transfers[transfer.name]
        now = time.monotonic()
        if transfer.failure:
            self._ended[transfer.name] = now, transfer.failure, transfer.offer is not None
        if transfer.offer:
            seconds = None if transfer.failure else now - (transfer.first_write or now)
            report = Report("send", transfer.outcome, dict(transfer.nbytes), seconds)
            self.mailbox.reports.append(report)
            transfer.offer.failure = transfer.failure
            transfer.offer.done = True
