"""The connector's figures, in vLLM's log and in its /metrics. Each rank counts for itself."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ..serving import Report

_BUCKETS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2, 5)]


@dataclass
class Stats(KVConnectorStats):
    """`data` has the fields of each report, so that it can travel between processes."""

    @classmethod
    def of(cls, reports: list[Report]) -> Stats:
        stats = cls()
        stats.data["reports"] = [asdict(report) for report in reports]
        return stats

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data.get("reports")

    def aggregate(self, other: Stats) -> Stats:
        # Each logger accumulates the same payload, so it must stay as it is.
        stats = Stats()
        stats.data["reports"] = [*self.data.get("reports", ()), *other.data.get("reports", ())]
        return stats

    def reduce(self) -> dict[str, int | float]:
        reports = [Report(**fields) for fields in self.data.get("reports", ())]
        figures: dict[str, int | float] = {**Counter(f"{r.side}s {r.outcome}" for r in reports)}
        for path, nbytes in sum((Counter(r.nbytes) for r in reports), Counter[str]()).items():
            figures[f"MiB by {path}"] = round(nbytes / 2**20, 2)
        if seconds := [r.seconds for r in reports if r.seconds is not None]:
            figures["median transfer (ms)"] = round(statistics.median(seconds) * 1e3, 2)
        if seconds := [r.revocation_seconds for r in reports if r.revocation_seconds is not None]:
            figures["revocations"] = len(seconds)
            figures["longest revocation (ms)"] = round(max(seconds) * 1e3, 2)
        return figures


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def metric(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            names = [*self._labelnames, *labels]
            return kind(f"vllm:spinlane_{name}", documentation=text, labelnames=names, **options)

        counter, histogram = self._counter_cls, self._histogram_cls
        self._transfers = metric(counter, "transfers", "Transfers that ended.", "side", "outcome")
        self._bytes = metric(counter, "bytes", "Bytes of KV cache moved.", "side", "path")
        text = "From decode's grant, or prefill's first write, until the cache is there."
        self._seconds = metric(histogram, "transfer_seconds", text, "side", buckets=_BUCKETS)
        text = "From the end of a load until no byte of it can land."
        self._revoked = metric(histogram, "revocation_seconds", text, "outcome", buckets=_BUCKETS)
        for engine in self.per_engine_labelvalues.values():
            for side in ("load", "send"):
                for outcome in ("done", "aborted", "failed"):
                    self._transfers.labels(*engine, side, outcome)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for report in (Report(**fields) for fields in transfer_stats_data.get("reports", ())):
            self._transfers.labels(*engine, report.side, report.outcome).inc()
            for path, nbytes in report.nbytes.items():
                self._bytes.labels(*engine, report.side, path).inc(nbytes)
            if report.seconds is not None:
                self._seconds.labels(*engine, report.side).observe(report.seconds)
            if report.revocation_seconds is not None:
                self._revoked.labels(*engine, report.outcome).observe(report.revocation_seconds)
