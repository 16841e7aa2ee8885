"""What the scheduler's half of the connector and the workers' halves tell each other."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

Tables = list[list[int]]
Claims = dict[str, object]


@dataclass(frozen=True)
class Source:
    """Where a request says that its cache is."""

    transfer: str
    url: str
    engine_id: str


@dataclass
class Step(KVConnectorMetadata):
    """By request id. Workers take the fields in this order."""

    expected: dict[str, Source | str] = field(default_factory=dict)
    """Decode has a new request. A text says what is wrong with its kv_transfer_params."""
    started: dict[str, tuple[Tables, Claims]] = field(default_factory=dict)
    """It has blocks to load into. Each worker reports it once, however it ends."""
    aborted: set[str] = field(default_factory=set)

    offered: dict[str, tuple[str, Claims]] = field(default_factory=dict)
    """Prefill has a new request, with this transfer id."""
    lent: dict[str, Tables] = field(default_factory=dict)
    """The step computes some of its prompt. These blocks are final after it, and are pinned."""
    loan: int | None = None
    """The number by which each worker gives them back."""
    finished: dict[str, Tables] = field(default_factory=dict)
    """vLLM holds all of its blocks until each worker has reported it."""
    withdrawn: dict[str, str] = field(default_factory=dict)
    """It has ended with no cache to send, for this cause."""


@dataclass
class Returned(KVConnectorWorkerMetadata):
    """For each loan, how many workers have finished reading its blocks."""

    loans: Counter[int]

    def aggregate(self, other: Returned) -> Returned:
        return Returned(self.loans + other.loans)


@dataclass
class Listening(KVConnectorHandshakeMetadata):
    address: str
