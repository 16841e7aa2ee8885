"""The server's end. Calls from several threads take turns."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch

from .._errors import Error, InputError, TimedOutError
from .._native import Descriptor, Engine, Peer, Remote
from .matching import MismatchError, Offered
from .memory import Memory, Part, Registrar, part_of
from .messages import DEPTH, Message, Version, await_news, deadline_in, heard, read_catalog, say
from .reads import Reads, Remotes
from .tensors import Held, State, held_in

Loader = Callable[[Iterator[tuple[str, torch.Tensor]]], object]

_CONNECT_SECONDS = 30.0
_BUCKET_BYTES = 256 << 20
_ERROR_CHARACTERS = 4000


class _Rank:
    """The connection to one rank of the trainer."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.offer: Message | None = None
        self.digest, self.catalog = "", list[Part]()

    def hear(self) -> None:
        for message in heard(self.peer):
            self.offer = message if message["kind"] == "offer" else None

    def remote(self, offer: Message, number: int) -> Remote:
        return self.peer.remote(Descriptor(offer["descriptors"][number]))

    def fetch_catalog(self, engine: Engine, offer: Message) -> None:
        if offer["digest"] != self.digest:
            remote = self.remote(offer, 0)
            data = bytearray(remote.nbytes)
            with engine.register(data) as region:
                remote.read(region).wait()
            self.digest, self.catalog = offer["digest"], read_catalog(data)


class _Match(NamedTuple):
    key: object
    offered: Offered
    reads: Reads
    rest: list[Held]
    """As meta tensors."""


class Receiver:
    """One rank of a server, connected to the `address` of each Sender of the trainer.

    `name` is what the trainer's reports call it. `settings` go to the Engine.
    """

    def __init__(
        self, addresses: str | bytes | Sequence[str | bytes], *, name: str = "", **settings: Any
    ) -> None:
        listed = [addresses] if isinstance(addresses, str | bytes) else addresses
        # A store of torch.distributed gives bytes.
        texts = [each.decode() if isinstance(each, bytes) else each for each in listed]
        if not texts:
            raise InputError("give the address of at least one Sender")
        self.version: Version | None = None
        """What the tensors hold, all of it. None before the first, and while they are a mixture."""
        self.engine = Engine(**{"depth": DEPTH, **settings})
        self._addresses, self._name = list(dict.fromkeys(texts)), str(name)
        self._ranks: dict[str, _Rank] = {}
        self._registrar = Registrar(self.engine, read_only=False)
        self._match: _Match | None = None
        self._turn = threading.Lock()
        try:
            self.engine.fileno()
            self._connect()
        except BaseException:
            self.engine.close()
            raise

    def receive(
        self,
        state: State,
        *,
        subset: bool = False,
        rest: Loader | None = None,
        device: torch.device | str = "cpu",
        timeout: float | None = None,
    ) -> Version:
        """Fills these tensors with the version that the trainer is sending, and returns that.

        Names that only the trainer has are an error, unless `subset` is set. Or `rest` gets them
        as one iterator of (name, tensor), with new tensors on `device` that it may keep.

        `timeout` limits only the wait for the trainer's call, and its TimedOutError leaves all as
        it was. So does a MismatchError. However the call ends, no byte lands afterwards.
        """
        deadline, held = deadline_in(timeout), held_in(state, is_source=False)
        with self._turn, self._registrar.using(held) as memory:
            self._connect()
            offers = self._take_offers(deadline)
            if offers is not None:
                with self._answering(offers):
                    match = self._check(offers, state, memory.parts, subset, rest is not None)

                    @functools.cache
                    def remotes(sender: int, region: int) -> Remote:
                        rank, offer = offers[sender]
                        return rank.remote(offer, 1 + region)

                    self.version = None
                    match.reads.run(self.engine, remotes, held, memory)
                    if rest:
                        self._load(rest, match, remotes, device)
                    version: Version = offers[0][1]["version"]
                    self.version = version
                    return version
        raise TimedOutError(f"the trainer has sent no version within {timeout} s")

    def release(self) -> None:
        """Lets go of tensors that were filled twice running, as before they are offloaded."""
        with self._turn:
            self._registrar.release()

    def close(self) -> None:
        self.engine.close()
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _connect(self) -> None:
        lost = [address for address in self._addresses if address not in self._ranks]
        tokens = [self.engine.start_connect(address, _CONNECT_SECONDS) for address in lost]
        # No rank may count on this server before it has reached them all.
        for address, peer in zip(lost, [token.wait().peer for token in tokens], strict=True):
            assert peer
            say(peer, "hello", name=self._name).wait()
            self._ranks[address] = _Rank(peer)

    def _take_offers(self, deadline: float) -> list[tuple[_Rank, Message]] | None:
        """One of each rank. A lost rank raises once, and the next call connects to it again."""
        ranks = [self._ranks[address] for address in self._addresses]
        while True:
            while self.engine.next_event():
                pass
            self._hear()
            offers = [(rank, rank.offer) for rank in ranks if rank.offer]
            if len(offers) == len(ranks):
                for rank in ranks:
                    rank.offer = None
                return offers
            if (left := deadline - time.monotonic()) <= 0:
                return None
            await_news(self.engine, min(left, 1.0))

    def _hear(self) -> None:
        faults = []
        for address, rank in list(self._ranks.items()):
            try:
                rank.hear()
            except Error as fault:
                faults.append(fault)
                del self._ranks[address]
                rank.peer.close()
        if faults:
            # The other ranks would wait for this server until their time is up.
            offers = [(rank, rank.offer) for rank in self._ranks.values() if rank.offer]
            with self._answering(offers):
                raise faults[0]

    @contextlib.contextmanager
    def _answering(self, offers: list[tuple[_Rank, Message]]) -> Iterator[None]:
        def answer(error: str | None, is_mismatch: bool) -> None:
            for rank, offer in offers:
                rank.offer = None
                # A rank that is lost now takes nothing from what has arrived.
                with contextlib.suppress(Error):
                    say(
                        rank.peer, "answer", round=offer["round"], error=error, mismatch=is_mismatch
                    )

        try:
            yield
        except BaseException as error:
            text = str(error) if isinstance(error, Error) else repr(error)
            answer(text[:_ERROR_CHARACTERS], isinstance(error, MismatchError))
            raise
        answer(None, False)

    def _check(
        self,
        offers: list[tuple[_Rank, Message]],
        state: State,
        parts: list[Part],
        subset: bool,
        takes_rest: bool,
    ) -> _Match:
        if len(versions := {repr(offer["version"]) for _, offer in offers}) > 1:
            raise MismatchError(f"the trainer's ranks send versions {', '.join(sorted(versions))}")
        key = [offer["digest"] for _, offer in offers], list(state), parts, subset, takes_rest
        if self._match and self._match.key == key:
            return self._match
        for rank, offer in offers:
            rank.fetch_catalog(self.engine, offer)
        offered = Offered([rank.catalog for rank, _ in offers], offers[0][1]["place"])
        others = offered.others(state.keys(), with_tied=takes_rest)
        moves = offered.moves(parts, () if subset or takes_rest else others)
        rest = [_whole(offered.by_name[name][0][1]) for name in others if takes_rest]
        # Only to check them: each is given a region of its own, so that none overlaps another.
        offered.moves([part_of(each)._replace(region=at) for at, each in enumerate(rest)])
        self._match = _Match(key, offered, Reads(moves), rest)
        return self._match

    def _load(self, rest: Loader, match: _Match, remotes: Remotes, device: object) -> None:
        left, is_whole = list(reversed(match.rest)), False

        def arrivals() -> Generator[tuple[str, torch.Tensor]]:
            nonlocal is_whole
            while left:
                held, nbytes = list[Held](), 0
                while left and nbytes < _BUCKET_BYTES:
                    each = left.pop()
                    held.append(each._replace(tensor=torch.empty_like(each.tensor, device=device)))
                    nbytes += each.tensor.nbytes
                with contextlib.closing(Memory(self.engine, held, read_only=False)) as memory:
                    Reads(match.offered.moves(memory.parts)).run(self.engine, remotes, held, memory)
                yield from ((each.name, each.tensor) for each in held)
            is_whole = True

        with contextlib.closing(arrivals()) as tensors:
            rest(tensors)
            # It may have stopped at the last one, without asking for another.
            if next(tensors, None) or not is_whole:
                raise InputError("`rest` has returned before it took every tensor")


def _whole(part: Part) -> Held:
    if not isinstance(dtype := getattr(torch, part.dtype, None), torch.dtype):
        raise MismatchError(f"{part.name} is {part.dtype}, which this server's PyTorch lacks")
    tensor = torch.empty(part.shape, dtype=dtype, device="meta")
    return Held(part.name, tensor, part.shape, (0,) * len(part.shape))
