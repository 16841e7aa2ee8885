"""The small types of mooncake.engine."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class TransferOpcode(IntEnum):
    Read = 0
    Write = 1


@dataclass
class TransferNotify:
    """What a peer finds in get_notifies once the bytes of its transfer are there."""

    name: str | bytes = ""
    msg: str | bytes = ""


def pack(notify: TransferNotify) -> bytes:
    name, msg = (
        text.encode(errors="surrogateescape") if isinstance(text, str) else text
        for text in (notify.name, notify.msg)
    )
    return len(name).to_bytes(4) + name + msg


def unpack(packed: bytes) -> TransferNotify:
    end = 4 + int.from_bytes(packed[:4])
    name, msg = (part.decode(errors="surrogateescape") for part in (packed[4:end], packed[end:]))
    return TransferNotify(name, msg)
