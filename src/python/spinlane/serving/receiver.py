"""Decode's side: a grant for each request, which is revoked however the request ends.

The node's thread owns all state. A Load's methods hand their work to it.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from .._errors import Error
from .._native import NOW, Engine, Grant, Peer, Region, Token
from .layout import Integers, Layout, MismatchError, Tables, check_covered
from .mailbox import Mailbox, Message, log
from .report import Report


class Prefill(Protocol):
    """A prefill server. Equal ones share their connections, so make it a frozen dataclass."""

    def __hash__(self) -> int: ...

    def addresses(self) -> Sequence[Sequence[str]]:
        """Its nodes, by pipeline stage and then by rank. It may block, for a bounded time.

        It is called on a thread of its own, at first and again once a connection has been lost.
        """


class Load:
    """One request's cache, on its way to this rank."""

    def __init__(self, receiver: Receiver, transfer: str) -> None:
        self.transfer = transfer
        self.done = False
        """It has ended, and no byte of it can land any more. Only now may the blocks be used."""
        self.failure: str | None = None
        """Once it is done: why the blocks do not hold the cache, or None if they do."""
        self._receiver = receiver

    def start(self, tables: Tables, claims: Mapping[str, object] | None = None) -> None:
        """Lets prefill write these blocks. No queued kernel may be using them.

        Each claim, such as a digest of the prompt, must equal the offer's.
        """
        arrays = [np.array(table, np.int64) for table in tables]
        self._receiver.mailbox.later(lambda: self._receiver.start(self, arrays, claims or {}))

    def abort(self) -> None:
        """Ends it, if it has not ended, and lets prefill free its blocks. Wait for `done`."""
        self._receiver.mailbox.later(lambda: self._receiver.abort(self))


@dataclass(eq=False)
class _Server:
    """The connections to this rank's partners in one prefill server."""

    prefill: Prefill
    connecting: list[Token] = field(default_factory=list)
    layouts: dict[Peer, Layout | None] = field(default_factory=dict)
    unsent: list[Message] = field(default_factory=list)
    ready: bool = False
    refusal: str | None = None


@dataclass(eq=False)
class _State:
    load: Load
    number: int
    """Names it in messages, so that a late answer never meets a later load of the same id."""
    server: _Server
    tables: list[Integers] | None = None
    claims: Mapping[str, object] = field(default_factory=dict)
    started: float = 0.0
    grants: list[Grant] = field(default_factory=list)
    awaited: set[Peer] = field(default_factory=set)
    nbytes: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class _Ending:
    state: _State
    outcome: Literal["done", "aborted", "failed"]
    failure: str | None
    since: float
    revocations: dict[Grant, Token | None]
    retry_at: float = 0.0


class Receiver:
    def __init__(self, engine: Engine, mailbox: Mailbox, layout: Layout, timeout: float) -> None:
        self.mailbox = mailbox
        self.cache: Region | None = None
        self._engine, self._layout, self._timeout = engine, layout, timeout
        self._numbers = itertools.count()
        self._servers: dict[Prefill, _Server] = {}
        self._states: dict[Load, _State] = {}
        self._by_number: dict[int, _State] = {}
        self._endings: list[_Ending] = []

    def expect(self, load: Load, prefill: Prefill, wanted: bool) -> None:
        if (server := self._servers.get(prefill)) is None:
            server = self._servers[prefill] = _Server(prefill)
            threading.Thread(target=self._find, args=[server], daemon=True).start()
        state = _State(load, next(self._numbers), server)
        self._states[load] = self._by_number[state.number] = state
        if not wanted:
            self.abort(load)
        elif server.refusal:
            self._end(state, "failed", server.refusal)
        else:
            self._tell(state, "want")

    def start(self, load: Load, tables: list[Integers], claims: Mapping[str, object]) -> None:
        if (state := self._states.get(load)) and state.tables is None:
            state.tables, state.claims, state.started = tables, claims, time.monotonic()
            self._grant(state)

    def abort(self, load: Load) -> None:
        if state := self._states.get(load):
            self._end(state, "aborted", "it was aborted")

    def on_message(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "welcome":
            for server in list(self._servers.values()):
                if peer in server.layouts and not server.ready:
                    server.layouts[peer] = Layout.from_json(message["layout"])
                    self._check(server)
        elif (state := self._by_number.get(message["load"])) is None:
            pass
        elif message["kind"] == "failed":
            self._end(state, "failed", f"prefill at {peer.name} says: {message['cause']}")
        elif peer in state.awaited and state.tables is not None:
            state.awaited.remove(peer)
            state.nbytes.update(message["nbytes"])
            if not state.awaited:
                got, needed = state.nbytes.total(), self._layout.nbytes(state.tables)
                if got == needed:
                    self._end(state, "done", None)
                else:
                    self._end(state, "failed", f"prefill wrote {got} bytes of {needed}")

    def on_lost(self, peer: Peer) -> None:
        for server in list(self._servers.values()):
            if peer in server.layouts:
                self._forget(server, f"prefill at {peer.name} is lost: {peer.fault}")

    def advance(self) -> list[Peer]:
        """Looks at connections and revocations that are under way. Gives the new peers."""
        peers = []
        for server in list(self._servers.values()):
            if server.connecting and all(token.done() for token in server.connecting):
                peers += self._greet(server)
        self._endings = [ending for ending in self._endings if not self._finish(ending)]
        return peers

    def expire(self, now: float) -> None:
        for state in list(self._states.values()):
            if state.tables is not None and now > state.started + self._timeout:
                self._end(state, "failed", f"prefill did not send it within {self._timeout:g} s")

    def _find(self, server: _Server) -> None:
        """On a thread of its own."""
        try:
            stages = server.prefill.addresses()
            ours = [stage[rank] for stage in stages for rank in self._layout.partners(len(stage))]
            if not ours:
                raise ValueError("it has no ranks")
            self.mailbox.later(lambda: self._connect(server, ours))
        except Exception as error:
            cause = f"cannot find {server.prefill}: {error}"
            self.mailbox.later(lambda: self._forget(server, cause))

    def _connect(self, server: _Server, addresses: list[str]) -> None:
        try:
            server.connecting = [self._engine.start_connect(address) for address in addresses]
        except Error as error:
            self._forget(server, f"cannot connect to {server.prefill}: {error}")

    def _greet(self, server: _Server) -> list[Peer]:
        tokens, server.connecting = server.connecting, []
        try:
            peers = [peer for token in tokens if (peer := token.wait().peer)]
        except Error as error:
            self._forget(server, f"cannot connect to {server.prefill}: {error}")
            return []
        server.layouts = dict.fromkeys(peers)
        hello = {"kind": "hello", "layout": self._layout.to_json()}
        for peer, message in itertools.product(peers, [hello, *server.unsent]):
            self.mailbox.send(peer, message)
        server.unsent.clear()
        return peers

    def _check(self, server: _Server) -> None:
        layouts = [layout for layout in server.layouts.values() if layout]
        if len(layouts) < len(server.layouts):
            return
        try:
            check_covered(layouts, self._layout)
            server.ready = True
            transports = ", ".join(sorted({peer.transport for peer in server.layouts}))
            log.info("loading from %s over %s", server.prefill, transports)
        except MismatchError as error:
            server.refusal = f"{server.prefill} does not fit this server: {error}"
        for state in self._loads_of(server):
            if server.refusal:
                self._end(state, "failed", server.refusal)
            else:
                self._grant(state)

    def _forget(self, server: _Server, cause: str) -> None:
        """The next load asks for the server's addresses anew, since it may have restarted."""
        del self._servers[server.prefill]
        for state in self._loads_of(server):
            self._end(state, "failed", cause)

    def _loads_of(self, server: _Server) -> list[_State]:
        return [state for state in self._states.values() if state.server is server]

    def _tell(self, state: _State, kind: str) -> None:
        message = {"kind": kind, "transfer": state.load.transfer, "load": state.number}
        for peer in state.server.layouts:
            self.mailbox.send(peer, message)
        if not state.server.layouts:
            state.server.unsent.append(message)

    def _grant(self, state: _State) -> None:
        if state.tables is None or not state.server.ready:
            return
        if (cache := self.cache) is None:
            return self._end(state, "failed", "decode's cache is asleep")
        ask = {"kind": "ask", "transfer": state.load.transfer, "load": state.number}
        ask |= {"tables": [table.tolist() for table in state.tables], "claims": state.claims}
        try:
            for peer in state.server.layouts:
                state.grants.append(peer.grant(cache, "w", after=NOW))
                state.awaited.add(peer)
                self.mailbox.send(peer, ask | {"descriptor": str(state.grants[-1].descriptor)})
        except Error as error:
            self._end(state, "failed", f"cannot grant the cache: {error}")

    def _end(
        self, state: _State, outcome: Literal["done", "aborted", "failed"], failure: str | None
    ) -> None:
        del self._states[state.load], self._by_number[state.number]
        if outcome != "done":
            self._tell(state, "cancel")
        if outcome == "failed":
            log.warning("cannot load transfer %s: %s", state.load.transfer, failure)
        revocations: dict[Grant, Token | None] = dict.fromkeys(state.grants)
        self._endings.append(_Ending(state, outcome, failure, time.monotonic(), revocations))

    def _finish(self, ending: _Ending) -> bool:
        """Whether the load is done. Only a revocation that has succeeded makes its blocks safe."""
        state, now = ending.state, time.monotonic()
        if now < ending.retry_at:
            return False
        for grant, token in list(ending.revocations.items()):
            try:
                token = ending.revocations[grant] = token or grant.revoke()
                if token.done():
                    token.wait()
                    del ending.revocations[grant]
            except Error as error:
                log.error("keeping the blocks of %s, unrevoked: %s", state.load.transfer, error)
                ending.revocations[grant], ending.retry_at = None, now + 1
        if ending.revocations:
            return False
        if state.tables is not None or ending.outcome == "failed":
            seconds = ending.since - state.started if ending.outcome == "done" else None
            revocation = time.monotonic() - ending.since if state.grants else None
            report = Report("load", ending.outcome, dict(state.nbytes), seconds, revocation)
            self.mailbox.reports.append(report)
        state.load.failure = ending.failure
        state.load.done = True
        return True
