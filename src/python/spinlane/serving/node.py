"""One rank's end of the transfers, and the thread that works on them. Any thread may use a Node."""

from __future__ import annotations

import json
import select
import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from .. import Address
from .._errors import Error, PeerFault
from .._native import Engine, Nic, Peer, Region
from ..mooncake._settings import server_settings, usable_ports
from .layout import Layout
from .mailbox import Mailbox, drop, log
from .receiver import Load, Prefill, Receiver
from .report import Report
from .sender import Offer, Sender

_PROTOCOL = "1"
_DEPTH = 8192
_EXPIRY_SECONDS = 0.25


def choose_nics(devices: str | None) -> list[Nic] | None:
    """The NICs that the server names, else those of spinlane's settings.

    With neither, the engine takes those nearest to the cache, and keeps others for a failure. A
    named one that does not work is skipped. If none does, starting the engine fails.
    """
    ports = usable_ports(devices) if devices else None
    return None if ports is None else [Nic(",".join(ports) or devices or "")]


class Node:
    """Starts an engine, registers the cache, and serves loads and offers until it is closed.

    `owner` keeps the cache's memory alive. `host` is where decode ranks reach this one, if it
    sends. A transfer fails if one half of its request has waited `pairing_timeout` seconds for the
    other to show up, or `timeout` seconds in all. `settings` go to the Engine.
    """

    def __init__(
        self,
        layout: Layout,
        owner: object,
        host: str | None = None,
        *,
        pairing_timeout: float = 60.0,
        timeout: float = 480.0,
        nics: list[Nic] | None = None,
        **settings: object,
    ) -> None:
        facts = {**layout.facts, "the protocol of spinlane.serving": _PROTOCOL}
        self._segments, layout = replace(layout, facts=facts).end_to_end()
        self._owner = owner
        address = server_settings(host, bool(settings.get("secret"))) if host else {}
        self.engine = Engine(nics=nics, depth=_DEPTH, **address | settings)
        self._mailbox = Mailbox()
        self._sender = Sender(self._mailbox, layout, pairing_timeout, timeout)
        self._receiver = Receiver(self.engine, self._mailbox, layout, timeout)
        self._peers: set[Peer] = set()
        self._cache: Region | None = None
        self._closing = False
        self._crash: BaseException | None = None
        self.register()
        self._thread = threading.Thread(target=self._run, name="spinlane-serving", daemon=True)
        self._thread.start()

    def expect(self, transfer: str, prefill: Prefill, *, wanted: bool = True) -> Load:
        """Tells prefill to keep a request's blocks for this rank, or that they are not wanted."""
        load = Load(self._receiver, transfer)
        self._mailbox.later(lambda: self._receiver.expect(load, prefill, wanted))
        return load

    def offer(self, transfer: str, claims: Mapping[str, object] | None = None) -> Offer:
        """Says that a request has arrived here. `claims` are JSON values; see Load.start."""
        offer = Offer(self._sender, transfer)
        self._mailbox.later(lambda: self._sender.offer(offer, claims or {}))
        return offer

    def take_reports(self) -> list[Report]:
        """The transfers that have ended since the last call."""
        reports = self._mailbox.reports
        return [reports.popleft() for _ in range(len(reports))]

    def check(self) -> None:
        """Raises if the thread has died. Nothing becomes `done` then, so the server must stop."""
        if self._crash:
            raise RuntimeError("spinlane's serving thread has died") from self._crash

    def register(self) -> None:
        """Undoes `unregister`. The cache must be at the same addresses."""
        if self._cache is None and self._segments:
            memory = [Address(at, nbytes, self._owner) for at, nbytes in self._segments]
            self._cache = self._sender.cache = self._receiver.cache = self.engine.register(memory)
            if refusal := self._cache.nic_refusal:
                log.warning("the cache takes the slower packed path: %s", refusal)

    def unregister(self) -> None:
        """Blocks until nothing touches the cache, whose memory may then be unmapped."""
        cache = self._cache
        self._cache = self._sender.cache = self._receiver.cache = None
        if cache:
            cache.close()

    def close(self) -> None:
        """Blocks until nothing touches the cache, and ends the thread and the engine."""
        self._closing = True
        self._mailbox.later(lambda: None)
        self._thread.join()
        self.engine.close()

    def _run(self) -> None:
        try:
            news = select.poll()
            news.register(self.engine, select.POLLIN)
            news.register(self._mailbox, select.POLLIN)
            expiry = 0.0
            while not self._closing:
                news.poll(_EXPIRY_SECONDS * 1000)
                while self.engine.next_event():
                    pass
                self._mailbox.make_calls()
                self._peers.update(self.engine.peers())
                for peer in list(self._peers):
                    self._hear(peer)
                if (now := time.monotonic()) > expiry:
                    expiry = now + _EXPIRY_SECONDS
                    self._sender.expire(now)
                    self._receiver.expire(now)
                self._sender.advance()
                self._peers.update(self._receiver.advance())
                self._mailbox.flush()
        except BaseException as error:
            self._crash = error

    def _hear(self, peer: Peer) -> None:
        # What a lost peer said last still counts.
        lost = peer.fault is not None
        try:
            while (data := peer.try_receive_bytes()) is not None:
                message = json.loads(data)
                to_prefill = message["kind"] in ("hello", "want", "ask", "cancel")
                (self._sender if to_prefill else self._receiver).on_message(peer, message)
        except PeerFault:
            pass
        except (Error, ValueError, LookupError, TypeError) as error:
            drop(peer, error)
        if lost:
            self._peers.remove(peer)
            self._sender.on_lost(peer)
            self._receiver.on_lost(peer)
