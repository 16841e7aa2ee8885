"""A rank's buffers as few regions, and addresses as offsets into them. Any thread may use it."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .. import Address, Engine, InputError, Region

Numbers = NDArray[np.uint64]


@dataclass
class Copies:
    """Copies between pairs of buffers. Each has two addresses, and one or more rows of its own.

    A row has an offset from either address, and a length.
    """

    sources: Numbers
    targets: Numbers
    counts: NDArray[np.int64]
    rows: Numbers

    @classmethod
    def of(cls, copies: Sequence[tuple[int, int, Numbers]]) -> Copies:
        sources, targets, rows = zip(*copies, strict=True)
        counts = np.array([len(each) for each in rows])
        return cls(
            np.array(sources, np.uint64), np.array(targets, np.uint64), counts, np.concatenate(rows)
        )

    @classmethod
    def of_pieces(
        cls, sources: Sequence[int], targets: Sequence[int], lengths: Sequence[int]
    ) -> Copies:
        rows = np.zeros((len(lengths), 3), np.uint64)
        rows[:, 2], counts = lengths, np.ones(len(rows), np.int64)
        return cls(np.array(sources, np.uint64), np.array(targets, np.uint64), counts, rows)

    def spans(self) -> list[tuple[Numbers, Numbers]]:
        """At the source and then at the target: each copy's address, and how far it reaches."""
        if self.rows.max() >= 1 << 63:
            raise InputError("a page number is negative")
        firsts = np.cumsum(self.counts) - self.counts
        return [
            (addresses, np.maximum.reduceat(self.rows[:, end] + self.rows[:, 2], firsts))
            for end, addresses in enumerate([self.sources, self.targets])
        ]

    def moved(self, chosen: NDArray[np.bool_], sources: Numbers, targets: Numbers) -> Numbers:
        """The rows of the chosen copies, with these offsets in the place of their addresses."""
        rows = np.repeat(np.column_stack([sources, targets, 0 * sources]), self.counts, axis=0)
        rows += self.rows
        return rows if chosen.all() else rows[np.repeat(chosen, self.counts)]


class Segments:
    """The (address, length) of each segment of a region. Buffers that overlap become one."""

    def __init__(self, buffers: Iterable[Sequence[int]]) -> None:
        self.spans: list[tuple[int, int]] = []
        for address, nbytes in sorted(map(tuple, buffers)):
            if self.spans and address < sum(self.spans[-1]):
                start, length = self.spans.pop()
                address, nbytes = start, max(length, address + nbytes - start)
            self.spans.append((address, nbytes))
        self._starts, self._lengths = np.array(self.spans, np.uint64).T
        self._offsets = np.cumsum(self._lengths) - self._lengths

    def locate(self, addresses: Numbers, lengths: Numbers) -> tuple[NDArray[np.bool_], Numbers]:
        """Which pieces lie within one segment, and the offsets of those in the region."""
        found = np.searchsorted(self._starts, addresses, "right") - 1
        within, size = addresses - self._starts[found], self._lengths[found]
        fits = (found >= 0) & (within <= size) & (lengths <= size - within)
        return fits, self._offsets[found] + within


class Memory:
    """Buffers that are registered together make one region on the host and one on the GPU."""

    def __init__(self, engine: Engine) -> None:
        self.regions: list[tuple[Region, Segments]] = []
        self._engine, self._lock = engine, threading.RLock()
        self._buffers: dict[Region, list[tuple[int, int]]] = {}

    def register(self, buffers: Iterable[tuple[int, int]]) -> None:
        """SGLang keeps the buffers allocated until it has unregistered them."""
        places = defaultdict(list)
        for address, nbytes in buffers:
            with self._engine.register(Address(address, 1)) as first_byte:
                places[first_byte.gpu].append((address, nbytes))
        for together in places.values():
            segments = Segments(together)
            region = self._engine.register([Address(*span) for span in segments.spans])
            if region.nic_refusal:
                log = logging.getLogger("spinlane")
                log.warning("the cache takes the slower packed path: %s", region.nic_refusal)
            with self._lock:
                self._buffers[region] = together
                self.regions = [*self.regions, (region, segments)]

    def unregister(self, addresses: Iterable[int]) -> None:
        """Returns once nothing touches these buffers. Grants of their regions end."""
        gone = set(addresses)
        with self._lock:
            for region, buffers in list(self._buffers.items()):
                kept = [buffer for buffer in buffers if buffer[0] not in gone]
                if kept != buffers:
                    self.regions = [pair for pair in self.regions if pair[0] is not region]
                    region.close()
                    del self._buffers[region]
                    self.register(kept)
