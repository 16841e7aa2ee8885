"""The trainer's end. Calls from several threads take turns."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import operator
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from .._errors import Error, InputError, PeerError, TimedOutError
from .._native import Engine, Grant, Peer, Region, Token
from .files import map_safetensors
from .matching import MismatchError
from .memory import Part, Registrar
from .messages import DEPTH, Version, await_news, deadline_in, heard, say, write_catalog
from .tensors import State, held_in

_log = logging.getLogger("spinlane")
_CANCEL_SECONDS = 0.05


@dataclass
class Report:
    """How a version fared, by the servers' names."""

    version: Version
    served: list[str] = field(default_factory=list)
    """These hold all of it."""
    failed: dict[str, Error] = field(default_factory=dict)

    def check(self) -> None:
        """Raises the first cause, if a server has failed."""
        for name, cause in self.failed.items():
            count = len(self.failed) + len(self.served)
            cause.add_note(
                f"{name} failed version {self.version}: {len(self.failed)} of {count} did"
            )
            raise cause


@dataclass
class _Server:
    name: str
    place: int | None = None
    """In the order of hellos. It spreads the servers over ranks that hold the same tensors."""


class _Catalog(NamedTuple):
    parts: list[Part]
    digest: str
    region: Region


class Sender:
    """One rank of a trainer. Servers reach it at `address`.

    `listen` is this host's address and a port, or 0 for any. With neither it nor `advertise`, only
    this host can connect. The first `send` waits until `servers` have. `settings` go to the Engine.
    """

    def __init__(self, listen: str | None = None, *, servers: int = 1, **settings: Any) -> None:
        if operator.index(servers) < 1:
            raise InputError(f"servers is {servers}, and must be at least 1")
        keys = ("SPINLANE_LISTEN", "SPINLANE_ADVERTISE")
        if not (listen or settings.get("advertise") or any(map(os.environ.get, keys))):
            listen = "127.0.0.1:0"
        self.engine = Engine(listen=listen, **{"depth": DEPTH, **settings})
        self.engine.fileno()
        self.address = str(self.engine.address)
        self._absent = servers
        self._servers: dict[Peer, _Server] = {}
        self._places, self._rounds = itertools.count(), itertools.count()
        self._registrar = Registrar(self.engine, read_only=True)
        self._catalog: _Catalog | None = None
        self._turn = threading.Lock()

    def send(
        self,
        state: State | str | os.PathLike[str],
        version: Version,
        *,
        timeout: float | None = 600.0,
        cancel: threading.Event | None = None,
    ) -> Report:
        """Lets every connected server read a state dict, or the safetensors at a path.

        It returns once each has finished or failed, or once `timeout` has passed or `cancel` is
        set. With no server it waits for one. A failure is logged and reported, and never raised.
        However the call ends, nothing that is then put in the tensors reaches a server.
        """
        if not isinstance(version, int | str):
            raise TypeError(f"a version is an int or a str, not a {type(version).__name__}")
        deadline = deadline_in(timeout)
        state = map_safetensors(state) if isinstance(state, str | os.PathLike) else state
        held = held_in(state, is_source=True)
        with self._turn, self._registrar.using(held) as memory:
            catalog = self._catalog_of(memory.parts)
            regions = [catalog.region, *memory.regions]
            with _Round(next(self._rounds), version, catalog.digest, regions) as round:
                while True:
                    # What has come by the end still counts.
                    left, is_cancelled = deadline - time.monotonic(), cancel and cancel.is_set()
                    if self._advance(round):
                        break
                    if left <= 0 or is_cancelled:
                        when = "before the cancel" if is_cancelled else f"within {timeout} s"
                        self._give_up(round, when)
                        break
                    await_news(self.engine, min(left, _CANCEL_SECONDS))
        for name, cause in round.report.failed.items():
            _log.warning("%s does not hold version %s: %s", name, version, cause)
        return round.report

    def release(self) -> None:
        """Lets go of tensors that were sent twice running, as before they are offloaded."""
        with self._turn:
            self._registrar.release()

    def close(self) -> None:
        self.engine.close()
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _catalog_of(self, parts: list[Part]) -> _Catalog:
        if not self._catalog or self._catalog.parts != parts:
            data = write_catalog(parts)
            digest = hashlib.sha256(data).hexdigest()
            self._catalog = _Catalog(parts, digest, self.engine.register(data))
        return self._catalog

    def _advance(self, round: _Round) -> bool:
        """Whether the round is over."""
        while event := self.engine.next_event():
            if event.kind == "up" and event.peer:
                self._servers[event.peer] = _Server(event.peer.name)
        for peer, server in list(self._servers.items()):
            if peer in round.finished:
                continue
            try:
                self._serve(round, peer, server)
            except Error as error:
                round.finish(peer, server.name, error)
                del self._servers[peer]
                self._absent -= server.place is None
                # One that is still there has missed a message, and must not wait for it.
                threading.Thread(target=peer.close, name="spinlane-close", daemon=True).start()
        return bool(round.finished) and not round.offers and self._absent <= 0

    def _serve(self, round: _Round, peer: Peer, server: _Server) -> None:
        for message in heard(peer):
            if message["kind"] == "hello":
                server.name, server.place = message["name"] or server.name, next(self._places)
                self._absent -= 1
            elif message["round"] == round.number:
                kind = MismatchError if message["mismatch"] else PeerError
                error = message["error"] and kind(f"the server says: {message['error']}")
                return round.finish(peer, server.name, error)
        if not (sent := round.offers.get(peer)):
            if server.place is not None:
                round.offer(peer, server.place)
        elif sent.done():
            sent.wait()

    def _give_up(self, round: _Round, when: str) -> None:
        for peer in list(round.offers):
            round.expire(peer)
            round.finish(peer, self._servers[peer].name, TimedOutError(f"it did not finish {when}"))
        for number in range(max(self._absent, not round.finished)):
            round.report.failed[f"absent server {number + 1}"] = TimedOutError(
                f"it did not connect to {self.address} {when}"
            )
        self._absent = 0


class _Round:
    """One version's grants. Leaving its block waits until all are revoked."""

    def __init__(self, number: int, version: Version, digest: str, regions: list[Region]) -> None:
        self.number, self._digest, self._regions = number, digest, regions
        self.report = Report(version)
        self.offers: dict[Peer, Token] = {}
        self.finished: set[Peer] = set()
        self._grants: dict[Peer, list[Grant]] = {}
        self._revocations = contextlib.ExitStack()

    def offer(self, peer: Peer, place: int) -> None:
        grants = self._grants[peer] = [
            self._revocations.enter_context(peer.grant(region, "r")) for region in self._regions
        ]
        # A descriptor waits for the kernels that are still writing its tensors.
        descriptors = [str(grant.descriptor) for grant in grants]
        self.offers[peer] = say(
            peer, "offer", round=self.number, version=self.report.version, place=place,
            digest=self._digest, descriptors=descriptors,
        )  # fmt: skip

    def expire(self, peer: Peer) -> None:
        with contextlib.suppress(Error):
            say(peer, "expired", round=self.number)

    def finish(self, peer: Peer, name: str, error: Error | None) -> None:
        self._end(peer)
        self.finished.add(peer)
        if error:
            self.report.failed[name] = error
        else:
            self.report.served.append(name)

    def _end(self, peer: Peer) -> None:
        """Only starts the revocations, so that those of frozen servers pass together."""
        self.offers.pop(peer, None)
        for grant in self._grants.pop(peer, ()):
            grant.revoke()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        with self._revocations:
            for peer in list(self._grants):
                self.expire(peer)
                self._end(peer)
