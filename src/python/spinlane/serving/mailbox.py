"""The queues between a server's threads, its node's thread and its peers.

Any thread may call `later`. The rest belongs to the node's thread.
"""

from __future__ import annotations

import json
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .._errors import BusyError, Error
from .._native import Peer, Token
from .report import Report

log = logging.getLogger("spinlane")

Message = dict[str, Any]


class Mailbox:
    def __init__(self) -> None:
        self.reports: deque[Report] = deque(maxlen=1 << 16)
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._calls: deque[Callable[[], object]] = deque()
        self._unsent: deque[tuple[Peer, bytes]] = deque()
        self._sending: list[tuple[Peer, Token]] = []

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._wake)

    def fileno(self) -> int:
        return self._wake

    def later(self, call: Callable[[], object]) -> None:
        """Has the node's thread make the call. Calls are made in order."""
        self._calls.append(call)
        os.eventfd_write(self._wake, 1)

    def make_calls(self) -> None:
        # Reading resets the counter, and fails if that is 0.
        os.eventfd_write(self._wake, 1)
        os.eventfd_read(self._wake)
        while self._calls:
            self._calls.popleft()()

    def send(self, peer: Peer, message: Message) -> None:
        """The message arrives, after those before it, or else the peer is lost."""
        self._unsent.append((peer, json.dumps(message, separators=(",", ":")).encode()))

    def flush(self) -> None:
        while self._unsent:
            peer, data = self._unsent[0]
            try:
                self._sending.append((peer, peer.send(data)))
            except BusyError:
                break
            except Error as error:
                drop(peer, error)
            self._unsent.popleft()
        sending, self._sending = self._sending, []
        for peer, token in sending:
            try:
                if token.done():
                    token.wait()
                else:
                    self._sending.append((peer, token))
            except Error as error:
                drop(peer, error)


def drop(peer: Peer, cause: Exception) -> None:
    """Closes a connection that has lost a message, so that both ends give its transfers up."""
    if peer.fault is None:
        log.warning("closing the connection to %s: %r", peer.name, cause)
        # Closing lingers.
        threading.Thread(target=peer.close, name="spinlane-close", daemon=True).start()
