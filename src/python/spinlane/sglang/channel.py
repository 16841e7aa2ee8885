"""The messages between a decode rank and a prefill rank, over their authenticated connection.

Any thread may connect and send, and neither blocks. The thread that receives does all the work.
"""

from __future__ import annotations

import json
import select
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping

from .. import Engine, Error, InputError, Peer, PeerFault, Token
from ..serving.layout import differences
from ..serving.mailbox import Mailbox, Message, drop, log

_CONNECT_SECONDS = 10.0

Facts = Mapping[str, str]


class Channel:
    """It takes the place of a ZeroMQ socket. What is sent waits for the two ends to fit."""

    def __init__(self, channels: Channels, name: str, facts: Facts) -> None:
        self.name, self.facts = name, facts
        self.peer: Peer | None = None
        self.is_ready = False
        self.failure: str | None = None
        self.unsent: list[Message] = []
        self._channels = channels

    def send_multipart(self, frames: Iterable[bytes], **fields: object) -> None:
        """The message arrives, after those before it, or else the channel fails."""
        encoded = [b64encode(frame).decode() for frame in frames]
        self._channels.send(self, {"frames": encoded, **fields})


class Channels:
    """One rank's channels. Each of `facts` that both ends of one state must be the same.

    `name` is what prefill will know this rank by, if it is a decode rank.
    """

    def __init__(
        self, engine: Engine, name: str, facts: Facts, on_failure: Callable[[Channel], None]
    ) -> None:
        self._engine, self._name, self._facts, self._on_failure = engine, name, facts, on_failure
        self._mailbox, self._lock = Mailbox(), threading.Lock()
        self._named: dict[str, Channel] = {}
        self._connecting: dict[Channel, Token] = {}
        self._of_peer: dict[Peer, Channel | None] = {}
        self._news = select.poll()
        self._news.register(engine, select.POLLIN)
        self._news.register(self._mailbox, select.POLLIN)

    def connect(self, address: str, facts: Facts) -> Channel:
        """Decode's channel to a prefill rank, of which it also expects these facts."""
        facts = {**self._facts, **facts}
        with self._lock:
            if address not in self._named:
                token = self._engine.start_connect(address, _CONNECT_SECONDS)
                self._named[address] = Channel(self, address, facts)
                self._connecting[self._named[address]] = token
            if self._named[address].facts != facts:
                raise InputError(f"{address} is named as two different ranks")
            return self._named[address]

    def named(self, name: str) -> Channel | None:
        return self._named.get(name)

    def send(self, channel: Channel, message: Message) -> None:
        # Only the messages of one thread arrive in order.
        self._mailbox.later(lambda: self._send(channel, message))

    def receive(self, timeout: float) -> Iterator[tuple[Peer, list[bytes], Message]]:
        """Waits for news, and gives the frames and the fields of each message that has come."""
        self._news.poll(timeout * 1000)
        while self._engine.next_event():
            pass
        self._mailbox.make_calls()
        with self._lock:
            ended = [channel for channel, token in self._connecting.items() if token.done()]
        for channel in ended:
            self._greet(channel)
        for peer in self._engine.peers():
            self._of_peer.setdefault(peer)
        for peer in list(self._of_peer):
            # What a lost peer said last still counts.
            fault = peer.fault
            yield from self._hear(peer)
            if fault and (lost := self._of_peer.pop(peer)):
                self._fail(lost, f"{lost.name} is lost: {fault}")
        self._mailbox.flush()

    def _send(self, channel: Channel, message: Message) -> None:
        if channel.is_ready and channel.peer:
            self._mailbox.send(channel.peer, message)
        elif not channel.failure:
            channel.unsent.append(message)

    def _greet(self, channel: Channel) -> None:
        with self._lock:
            token = self._connecting.pop(channel)
        try:
            peer = channel.peer = token.wait().peer
        except Error as error:
            return self._fail(channel, f"{error}. Prefill must run on spinlane too")
        assert peer is not None
        if earlier := self._of_peer.get(peer):
            self._fail(earlier, f"{earlier.name} and {channel.name} are one rank")
        self._of_peer[peer] = channel
        self._mailbox.send(peer, {"hello": channel.facts, "name": self._name})

    def _hear(self, peer: Peer) -> Iterator[tuple[Peer, list[bytes], Message]]:
        try:
            while (data := peer.try_receive_bytes()) is not None:
                message, channel = json.loads(data), self._of_peer[peer]
                if "hello" in message:
                    self._mailbox.send(peer, {"welcome": self._facts})
                    channel = self._of_peer[peer] = Channel(self, message["name"], self._facts)
                    channel.peer, self._named[channel.name] = peer, channel
                    self._open(channel, differences(self._facts, message["hello"]))
                elif channel and "welcome" in message:
                    self._open(channel, differences(message["welcome"], channel.facts))
                elif channel and channel.is_ready:
                    yield peer, [b64decode(frame) for frame in message["frames"]], message
        except PeerFault:
            pass
        except (Error, ValueError, LookupError, TypeError, AttributeError) as error:
            drop(peer, error)

    def _open(self, channel: Channel, misfit: str) -> None:
        if misfit:
            return self._fail(channel, f"{channel.name} does not fit this server: {misfit}")
        assert channel.peer is not None
        log.info("spinlane: connected to %s over %s", channel.name, channel.peer.transport)
        channel.is_ready, unsent, channel.unsent = True, channel.unsent, []
        for message in unsent:
            self._send(channel, message)

    def _fail(self, channel: Channel, cause: str) -> None:
        if channel.failure:
            return
        with self._lock:
            if self._named.get(channel.name) is channel:
                del self._named[channel.name]
        channel.failure, channel.is_ready, channel.unsent = cause, False, []
        if channel.peer and self._of_peer.get(channel.peer) is channel:
            self._of_peer[channel.peer] = None
        self._on_failure(channel)
