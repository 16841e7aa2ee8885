"""What a rank shows in SGLang's /metrics and in its log. Any thread may report."""

from __future__ import annotations

import collections
import logging
import threading
import time

from prometheus_client import Counter, Histogram

from .. import Completion, Peer

log = logging.getLogger("spinlane")

_LOG_SECONDS = 10.0
_RANK = ["model_name", "engine_type", "dp_rank", "pp_rank", "tp_rank"]
_BUCKETS = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]

_BYTES = Counter("sglang:spinlane_bytes", "Bytes written to decode.", [*_RANK, "path"])
_WRITES = Histogram(
    "sglang:spinlane_write_seconds", "Time of a write.", [*_RANK, "path"], buckets=_BUCKETS
)
_FAILURES = Counter(
    "sglang:spinlane_failures", "Writes and connections that failed.", [*_RANK, "kind"]
)
_REVOCATIONS = Histogram(
    "sglang:spinlane_revocation_seconds",
    "Time to revoke a request's grants, by the outcome of its transfer.",
    [*_RANK, "outcome"],
    buckets=_BUCKETS,
)


class Figures:
    def __init__(self, *rank: object) -> None:
        """`rank` has a value for each of the labels in _RANK."""
        self._rank = rank
        self._recent: dict[str, float] = collections.defaultdict(float)
        self._lock = threading.Lock()
        self._next_log = 0.0

    def wrote(self, peer: Peer, completion: Completion) -> None:
        path = f"{peer.transport}/{completion.path}"
        _BYTES.labels(*self._rank, path).inc(completion.nbytes)
        _WRITES.labels(*self._rank, path).observe(completion.duration)
        self._add(f"MB written by {path}", completion.nbytes / 1e6)
        self._add("ms in writes", completion.duration * 1e3)

    def revoked(self, outcome: str, seconds: float) -> None:
        _REVOCATIONS.labels(*self._rank, outcome).observe(seconds)
        self._add(f"revocations after {outcome}", 1)
        self._add("ms in revocations", seconds * 1e3)

    def failed(self, kind: str, text: str) -> None:
        _FAILURES.labels(*self._rank, kind).inc()
        self._add(f"failed {kind}s", 1)
        log.warning("spinlane: %s", text)

    def log_if_due(self) -> None:
        if not self._recent or time.monotonic() < self._next_log:
            return
        self._next_log = time.monotonic() + _LOG_SECONDS
        with self._lock:
            figures = [f"{name}: {round(sum, 2):.12g}" for name, sum in self._recent.items()]
            self._recent.clear()
        log.info("spinlane: %s", ", ".join(figures))

    def _add(self, name: str, amount: float) -> None:
        with self._lock:
            self._recent[name] += amount
