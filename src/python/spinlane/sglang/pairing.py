"""Prefill's record of which halves of a request have come. Hold its lock for any use.

SGLang tells decode nothing of a half that never comes, or that has ended before decode asked.
Decode then holds its pages for five minutes, and prefill its entries for ever.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import OrderedDict


class Pairing:
    """Decode's half may wait `seconds`. An end is remembered for `longest` seconds."""

    def __init__(self, seconds: float, longest: float) -> None:
        self.lock = threading.RLock()
        self.seconds, self._longest = seconds, longest
        # SGLang drops some senders without a word.
        self._senders = weakref.WeakValueDictionary[int, object]()
        self._deadlines: dict[int, float] = {}
        # When, why, and whether prefill's half had come.
        self._ended = OrderedDict[int, tuple[float, str, bool]]()
        self._next_look = 0.0

    def open(self, room: int, sender: object) -> str | None:
        """Prefill's half has come. If that is too late, it says why."""
        self._senders[room] = sender
        self._deadlines.pop(room, None)
        _, cause, had_come = self._ended.pop(room, (0, None, True))
        return None if had_come else cause

    def close(self, room: int, sender: object, cause: str | None) -> None:
        if self._senders.get(room) is sender:
            del self._senders[room]
            if cause:
                self._ended[room] = time.monotonic(), cause, True

    def ask(self, room: int) -> str | None:
        """Decode's half has come. If that is too late, it says why."""
        if room in self._ended:
            return self._ended[room][1]
        if room not in self._senders:
            self._deadlines.setdefault(room, time.monotonic() + self.seconds)
        return None

    def be_patient(self, room: int) -> None:
        """Decode itself will send prefill's half, but has a queue for that."""
        if room in self._deadlines:
            self._deadlines[room] = time.monotonic() + self._longest

    def overdue(self) -> list[tuple[int, str]]:
        """The rooms that have just run out of time, each with its cause."""
        if (now := time.monotonic()) < self._next_look:
            return []
        self._next_look = now + 0.25
        while self._ended and now > next(iter(self._ended.values()))[0] + self._longest:
            self._ended.popitem(last=False)
        rooms = [room for room, deadline in self._deadlines.items() if now > deadline]
        cause = f"the request's prefill half did not come within {self.seconds:g} s"
        for room in rooms:
            del self._deadlines[room]
            self._ended[room] = now, cause, False
        return [(room, cause) for room in rooms]
