"""What a trainer's rank and a server say to each other, as JSON.

    server: hello(name)       once
    trainer: offer(round, version, place, digest, descriptors)
    server: answer(round, error, mismatch)    or    trainer: expired(round)

The first descriptor is that of the catalog, which lists the parts. A server reads it only if its
digest is new, so that a message is short whatever the model.
"""

from __future__ import annotations

import json
import math
import select
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import InputError, PeerError, PeerFault
from .._native import Engine, Peer, Token
from .memory import Part

Message = dict[str, Any]
Version = int | str

DEPTH = 8192
"""Two messages to each of as many peers as an engine has by default, with room to spare."""

_PROTOCOL = "spinlane.weights 1"


def say(peer: Peer, kind: str, **fields: object) -> Token:
    return peer.send(json.dumps({"protocol": _PROTOCOL, "kind": kind, **fields}).encode())


def heard(peer: Peer) -> Iterator[Message]:
    """The messages that have come. Behind the last of a lost peer, it raises the cause."""
    fault = peer.fault
    try:
        while (data := peer.try_receive_bytes()) is not None:
            message = json.loads(data)
            if message["protocol"] != _PROTOCOL:
                raise ValueError(message["protocol"])
            yield message
    except PeerFault as error:
        fault = fault or error
    except (ValueError, LookupError, TypeError) as error:
        raise PeerError(f"{peer.name} does not speak {_PROTOCOL}") from error
    if fault:
        raise fault


def await_news(engine: Engine, seconds: float) -> None:
    news = select.poll()
    news.register(engine, select.POLLIN)
    news.poll(max(seconds, 0) * 1000)


def write_catalog(parts: Sequence[Part]) -> bytes:
    return json.dumps(parts, separators=(",", ":")).encode()


def read_catalog(data: bytearray) -> list[Part]:
    rows: list[Any] = [
        [tuple(f) if isinstance(f, list) else f for f in r] for r in json.loads(data)
    ]
    return [Part(*row) for row in rows]


def deadline_in(seconds: float | None) -> float:
    if seconds is not None and not seconds >= 0:
        raise InputError(f"{seconds} seconds is no timeout")
    return math.inf if seconds is None else time.monotonic() + seconds
